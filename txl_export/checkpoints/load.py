"""From whatever the user names to a checkpoint."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from txl_export import resources
from txl_export.checkpoints import hub, places
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents, open_contents, read_checked_json
from txl_export.checkpoints.families import FAMILIES
from txl_export.checkpoints.foreign import refuse_other_model_type
from txl_export.checkpoints.live import contents_of
from txl_export.checkpoints.locate import locate_weights
from txl_export.checkpoints.name_map import NameMap
from txl_export.checkpoints.presets import preset_config, preset_names, random_checkpoint
from txl_export.checkpoints.settings import Options, overrides_from
from txl_export.checkpoints.vocabulary import choose_tokenizer
from txl_export.errors import InputError
from txl_export.model import ModelConfig
from txl_export.text.corpora import check_corpus

UNKNOWN_LENGTHS_HINT = (
    "this checkpoint doesn't record its memory length; give --mem-len (the paper's large models "
    "use --same-length with --mem-len 1600 --clamp-len 1000 for wt103, --mem-len 3800 "
    "--clamp-len 1000 for enwik8 and text8, and --mem-len 128 for lm1b)"
)


def load_checkpoint(
    source: str | os.PathLike[str] | nn.Module,
    *,
    vocab: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    corpus: str | None = None,
    with_tokenizer: bool = True,
    name_map: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    check: Callable[[ModelConfig], object] | None = None,
) -> Checkpoint:
    """Load a file, folder, TensorFlow prefix, live module, hub id, preset or "demo".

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
        options = Options(
            None if config is None else read_checked_json(Path(config)),
            overrides_from(names.settings) | overrides_from(overrides or {}),
            None if vocab is None else Path(vocab),
            None if corpus is None else check_corpus(corpus),
            with_tokenizer,
        )
        name, contents = _open(source)
        if contents is None:
            checkpoint = _load_preset(name, options, names, check)
        else:
            contents = dataclasses.replace(contents, name_map=names, check=check)
            checkpoint = _load_contents(contents, options)
    except OSError as error:
        raise InputError(
            f"can't read {error.filename or source}: {error.strerror or error}; "
            "check the path and its permissions"
        ) from error
    given = {
        "config": config and str(Path(config).resolve()),
        "overrides": dict(overrides or {}),
        "name_map": dict(name_map or {}),
    }
    return dataclasses.replace(
        checkpoint,
        source=name,
        notes=(*checkpoint.notes, *options.notes),
        has_head=checkpoint.has_head
        and checkpoint.config.predicts_tokens
        and names.outputs is None,
        options={key: value for key, value in given.items() if value},
    )


def _open(source: str | os.PathLike[str] | nn.Module) -> tuple[str, Contents | None]:
    """What to call it, and its contents unless it is a preset. A path wins over a name."""
    if isinstance(source, nn.Module):
        contents = contents_of(source)
        return str(contents.path), contents
    name = os.fspath(source)
    if not name or "\0" in name:
        raise InputError(f"{name!r} can't name a checkpoint; give a path, a hub id or a preset")
    # Links are left alone: in the hub's cache, they lead away from a file's neighbours.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (never raises)
    names = ["demo", *preset_names()]
    if not (name in names and _holds_only_output(path)) and (weights := _locate(path)):
        return str(path), open_contents(weights)
    if name in preset_names():
        return name, None
    if name == "demo" or hub.is_hub_id(name):
        folder = resources.DEMO_CHECKPOINT if name == "demo" else hub.fetch(name)
        if weights := _locate(folder):
            return name, open_contents(weights)
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
    remedy = (
        f"did you mean {close[0]}?"
        if close
        else f"give a path, a hub id, or one of {', '.join(names)}"
    )
    raise InputError(f"{name} doesn't exist; {remedy}")


def _locate(path: Path) -> Path | None:
    for family in FAMILIES:
        if hasattr(family, "locate") and (weights := family.locate(path)):
            return weights
    return locate_weights(path)


def _holds_only_output(path: Path) -> bool:
    """As after `export base -o base`, or `-o base/fp16`."""
    if not path.is_dir() or (path / "model").exists():
        return False
    return (path / "manifest.json").exists() or all(entry.is_dir() for entry in path.iterdir())


def _load_preset(
    name: str, options: Options, names: NameMap, check: Callable[[ModelConfig], object] | None
) -> Checkpoint:
    if names.parts:
        raise InputError(f"{name} is a preset, which has no tensors to name; leave out --map")
    config = preset_config(name, options.settings)
    if check:
        check(config)
    checkpoint = random_checkpoint(config)
    tokenizer = choose_tokenizer(config, options, None) or checkpoint.tokenizer
    return dataclasses.replace(checkpoint, tokenizer=tokenizer if options.with_tokenizer else None)


def _load_contents(whole: Contents, options: Options) -> Checkpoint:
    if not whole.modules and not whole.extras and whole.name_map == NameMap():
        recorded = whole.config if options.config is None else options.config
        refuse_other_model_type(recorded, whole.path)
    family, contents, notes = places.find_model(whole, options.settings.get("weights_key"))
    checkpoint = family.load(contents, options)
    options.notes.extend([*notes, *places.unused_notes(contents)])
    return checkpoint
