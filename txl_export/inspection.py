"""Says what a checkpoint, a bundle or an engine is."""

import os
from pathlib import Path
from typing import Any

from txl_export.bundle import Bundle, Contract, files


def inspect_path(source: str | os.PathLike[str], **loading: Any) -> dict[str, Any]:
    """`loading` goes to `load_checkpoint`. A bundle's or an engine's files are checked too."""
    path = Path(source)
    folder = path.parent if path.name in (files.MANIFEST, files.MODEL) else path
    if any(os.path.lexists(folder / name) for name in (files.MANIFEST, files.BODY)):
        bundle = Bundle(path)
        bundle.verify()
        return bundle.describe()
    if path.name.endswith((".engine", ".engine.json")) or any(path.glob("*.engine")):
        from txl_export.bundle.engine import Engine

        return {"kind": "engine", "path": str(path), **Engine(path).to_dict()}

    from txl_export.checkpoints import load_checkpoint

    checkpoint = load_checkpoint(source, **loading)
    config = checkpoint.config
    graph = Contract.default(config).to_dict()
    return {
        "kind": "checkpoint",
        "path": checkpoint.source,
        "family": checkpoint.family,
        "random_weights": checkpoint.random_weights,
        "lengths_origin": checkpoint.lengths,
        "parameters": sum(tensor.numel() for tensor in checkpoint.weights.values()),
        "vocabulary": checkpoint.tokenizer.kind if checkpoint.tokenizer else None,
        "config": config.to_dict(),
        "notes": list(checkpoint.notes),
        # What a default export would have. Without a memory length it has no shape yet.
        **({} if checkpoint.lengths == "unknown" else graph),
    }
