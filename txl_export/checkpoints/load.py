"""From whatever the user names to a checkpoint, and from a checkpoint to our own format."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import nn

from txl_export import resources
from txl_export.checkpoints import adapters, locate
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents, contents_of, open_contents
from txl_export.checkpoints.families import load_family, native
from txl_export.checkpoints.formats import read_checked_json
from txl_export.checkpoints.name_map import NameMap
from txl_export.checkpoints.presets import preset_config, preset_names, random_checkpoint
from txl_export.checkpoints.settings import LoadOptions, overrides_from
from txl_export.checkpoints.vocabulary import choose_tokenizer
from txl_export.errors import InputError
from txl_export.model import ModelConfig
from txl_export.storage import Location
from txl_export.text.corpora import check_corpus


def load_checkpoint(
    source: Location | nn.Module,
    *,
    vocab: Location | None = None,
    config: Location | None = None,
    overrides: Mapping[str, object] | None = None,
    corpus: str | None = None,
    with_tokenizer: bool = True,
    name_map: Location | Mapping[str, Any] | None = None,
    check: Callable[[ModelConfig], object] | None = None,
) -> Checkpoint:
    """Loads a file, folder, TensorFlow prefix, live module, hub id, preset or "demo".

    `config` is a JSON file of settings and `overrides` are single ones, under this project's names
    or upstream's. `name_map` gives a fork's tensor names, as a JSON file or a dict. `corpus` names
    the convention of a vocabulary that doesn't record its own. Without `with_tokenizer`, no
    vocabulary is read. `check` may refuse the config before any weight is read.
    """
    if not isinstance(source, str | os.PathLike | nn.Module):
        raise InputError(
            f"a checkpoint can't be a {type(source).__name__}; give a path or a module"
        )
    if not with_tokenizer and (vocab or corpus):
        raise InputError("--ids-only reads no vocabulary; leave out --vocab and --corpus")
    try:
        if name_map is not None and not isinstance(name_map, Mapping):
            name_map = read_checked_json(Path(name_map))
        names = NameMap.from_dict(name_map or {})
        options = LoadOptions(
            None if config is None else read_checked_json(Path(config)),
            overrides_from(names.settings) | overrides_from(overrides or {}),
            None if vocab is None else Path(vocab),
            None if corpus is None else check_corpus(corpus),
            with_tokenizer,
            check,
        )
        name, contents = _open(source, options)
        if contents is None:
            checkpoint = _load_preset(name, options, names)
        else:
            if not contents.modules and not contents.extras and names == NameMap():
                recorded = contents.config if options.config is None else options.config
                locate.refuse_other_model_type(recorded, contents.path)
            checkpoint = load_family(contents, options, names)
    except OSError as error:
        raise InputError(
            f"can't read {error.filename or source}: {error.strerror or error}; "
            "check the path and its permissions"
        ) from error
    has_head = checkpoint.has_head and checkpoint.config.predicts_tokens
    # A later commit on the hub must not stand in for these weights when they are loaded again.
    is_fetched = contents and contents.folder.parent.name == "snapshots" and locate.is_hub_id(name)
    commit = {"revision": contents.folder.name} if contents and is_fetched else {}
    given = {
        "config": config and str(Path(config).resolve()),
        "overrides": dict(overrides or {}) | commit,
        "name_map": dict(name_map or {}),
    }
    return replace(
        checkpoint,
        source=name,
        notes=tuple(options.notes),
        has_head=has_head and names.outputs is None,
        options={key: value for key, value in given.items() if value},
    )


def save_checkpoint(
    checkpoint: Checkpoint | nn.Module,
    folder: Location,
    *,
    force: bool = False,
    half: bool = False,
) -> None:
    """Writes a folder that `load_checkpoint` reads. `half` stores the weights as fp16."""
    loaded = load_checkpoint(checkpoint) if isinstance(checkpoint, nn.Module) else checkpoint
    native.save(loaded, Path(folder), force=force, half=half)


def _open(source: Location | nn.Module, options: LoadOptions) -> tuple[str, Contents | None]:
    """Returns what to call it, and its contents unless it is a preset. A path wins over a name."""
    if isinstance(source, nn.Module):
        contents = contents_of(source)
        return str(contents.path), contents
    name = os.fspath(source)
    if not name or "\0" in name:
        raise InputError(f"{name!r} can't name a checkpoint; give a path, a hub id or a preset")
    # Links are left alone: in the hub's cache, they lead away from a file's neighbours.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (never raises)
    names = ["demo", *preset_names()]
    is_output = name in names and _holds_only_output(path)
    if weights := None if is_output else locate.locate_weights(path):
        name = str(path)
    elif name in preset_names():
        return name, None
    elif name == "demo" or locate.is_hub_id(name):
        revision, demo = options.overrides.get("revision"), resources.DEMO_CHECKPOINT
        folder = demo if name == "demo" else locate.fetch(name, revision, options.notes)
        weights = locate.locate_weights(folder)
    if weights is None:
        close = get_close_matches(name, names, n=1, cutoff=0.7)
        remedy = f"give a path, a hub id, or one of {', '.join(names)}"
        remedy = f"did you mean {close[0]}?" if close else remedy
        raise InputError(f"{name} doesn't exist; {remedy}")
    contents, is_adapter = open_contents(weights), weights.name in locate.ADAPTER_WEIGHTS
    return name, adapters.merged(contents, options) if is_adapter else contents


def _holds_only_output(path: Path) -> bool:
    """As after `export base -o base`, or `-o base/fp16`."""
    if not path.is_dir() or (path / "model").exists():
        return False
    return (path / "manifest.json").exists() or all(entry.is_dir() for entry in path.iterdir())


def _load_preset(name: str, options: LoadOptions, names: NameMap) -> Checkpoint:
    if names.parts:
        raise InputError(f"{name} is a preset, which has no tensors to name; leave out --map")
    config = preset_config(name, options.settings)
    if options.check:
        options.check(config)
    checkpoint = random_checkpoint(config)
    tokenizer = choose_tokenizer(options, config.vocab_size, None) or checkpoint.tokenizer
    return replace(checkpoint, tokenizer=tokenizer if options.with_tokenizer else None)
