"""Says what a checkpoint, a bundle or an engine is."""

import os
from pathlib import Path
from typing import Any

from txl_export.bundle import Bundle, Contract, files
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.tensorrt import manifest as engine


def inspect_path(source: Location, **loading: Any) -> dict[str, Any]:
    """`loading` goes to `load_checkpoint`. A bundle's or an engine's files are checked too."""
    path = Path(source)
    own_file = path.name in (files.MANIFEST, files.MODEL, files.BODY, files.WEIGHTS)
    folder = path.parent if own_file else path
    if _looks_like_bundle(folder):
        _refuse_options(path, loading)
        bundle = Bundle(folder)
        bundle.verify()
        return bundle.describe()
    named_as_engine = path.name == engine.MANIFEST or path.suffix == ".engine"
    if named_as_engine or _holds(path, engine.MANIFEST) or _holds(path, engine.PLAN):
        _refuse_options(path, loading)
        return engine.Engine(path).to_dict()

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
        **({"guessed": list(checkpoint.guessed)} if checkpoint.guessed else {}),
        "parameters": config.n_parameters,
        "vocabulary": checkpoint.tokenizer.kind if checkpoint.tokenizer else None,
        "config": config.to_dict(),
        **({"task": checkpoint.task} if checkpoint.task else {}),
        "notes": list(checkpoint.notes),
        # What a default export would have. Without a memory length it has no shape yet.
        **({} if checkpoint.lengths == "unknown" else graph),
    }


def _looks_like_bundle(folder: Path) -> bool:
    """Even with files lost. Other tools write a manifest.json too, so that alone proves nothing."""
    if not _holds(folder, files.MANIFEST):
        return _holds(folder, files.BODY)
    ours = files.BODY, files.WEIGHTS, files.FUSED
    return any(_holds(folder, name) for name in ours) or Bundle.is_bundle(folder)


def _holds(folder: Path, name: str) -> bool:
    return os.path.lexists(folder / name)


def _refuse_options(path: Path, loading: dict[str, Any]) -> None:
    if not loading.get("with_tokenizer", True) or any(
        value for name, value in loading.items() if name != "with_tokenizer"
    ):
        raise InputError(
            f"{path} is not a checkpoint; leave out --vocab, --corpus, --config, --map, --set and --ids-only"
        )
