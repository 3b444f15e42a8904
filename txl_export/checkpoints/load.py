"""From whatever the user names to a checkpoint."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path

from txl_export import resources
from txl_export.checkpoints import hub
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import open_contents, read_checked_json
from txl_export.checkpoints.families import FAMILIES
from txl_export.checkpoints.foreign import refuse_other_model_type, refuse_xlnet_tensors
from txl_export.checkpoints.locate import locate_weights
from txl_export.checkpoints.presets import preset_config, preset_names, random_checkpoint
from txl_export.checkpoints.settings import Options, overrides_from
from txl_export.checkpoints.vocabulary import choose_tokenizer
from txl_export.errors import InputError
from txl_export.text.corpora import check_corpus

UNKNOWN_LENGTHS_HINT = (
    "this checkpoint doesn't record its memory length; give --mem-len (the paper's large models "
    "use --same-length with --mem-len 1600 --clamp-len 1000 for wt103, --mem-len 3800 "
    "--clamp-len 1000 for enwik8 and text8, and --mem-len 128 for lm1b)"
)


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    vocab: Path | None = None,
    config: Path | None = None,
    overrides: Mapping[str, object] | None = None,
    corpus: str | None = None,
    with_tokenizer: bool = True,
) -> Checkpoint:
    """Load a file, folder, TensorFlow prefix, hub id, preset or "demo". A path wins over a name.

    `config` is a JSON file of settings and `overrides` are single ones, under this project's names
    or upstream's. `corpus` names the convention of a vocabulary that doesn't record its own.
    Without `with_tokenizer`, no vocabulary is read.
    """
    name = os.fspath(source)
    if not name or "\0" in name:
        raise InputError(f"{name!r} can't name a checkpoint; give a path, a hub id or a preset")
    try:
        options = Options(
            None if config is None else read_checked_json(Path(config)),
            overrides_from(overrides or {}),
            None if vocab is None else Path(vocab),
            None if corpus is None else check_corpus(corpus),
            with_tokenizer,
        )
        # Links are left alone: in the hub's cache, they lead away from a file's neighbours.
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (never raises)
        given = {
            "config": config and str(Path(config).resolve()),
            "overrides": dict(overrides or {}),
        }
        given = {key: value for key, value in given.items() if value}
        means_the_name = name in ("demo", *preset_names()) and _holds_only_output(path)
        if not means_the_name and (checkpoint := _load_path(path, options)):
            return dataclasses.replace(checkpoint, source=str(path), options=given)
        return dataclasses.replace(_load_name(name, options), source=name, options=given)
    except OSError as error:
        raise InputError(
            f"can't read {error.filename or name}: {error.strerror or error}; "
            "check the path and its permissions"
        ) from error


def _holds_only_output(path: Path) -> bool:
    """As after `export base -o base`, or `-o base/fp16`."""
    if not path.is_dir() or (path / "model").exists():
        return False
    return (path / "manifest.json").exists() or all(entry.is_dir() for entry in path.iterdir())


def _load_name(name: str, options: Options) -> Checkpoint:
    if name in preset_names():
        checkpoint = random_checkpoint(preset_config(name, options.settings))
        tokenizer = choose_tokenizer(checkpoint.config, options, None) or checkpoint.tokenizer
        return dataclasses.replace(checkpoint, tokenizer=tokenizer)
    if name == "demo" or hub.is_hub_id(name):
        folder = resources.DEMO_CHECKPOINT if name == "demo" else hub.fetch(name)
        if found := _load_path(folder, options):
            return found
    names = ["demo", *preset_names()]
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
    remedy = (
        f"did you mean {close[0]}?"
        if close
        else f"give a path, a hub id, or one of {', '.join(names)}"
    )
    raise InputError(f"{name} doesn't exist; {remedy}")


def _load_path(path: Path, options: Options) -> Checkpoint | None:
    weights = locate_weights(path)
    if weights is None:
        return None
    contents = open_contents(weights)
    refuse_xlnet_tensors(contents.tensors, weights)
    if not contents.modules and not contents.extras:
        refuse_other_model_type(contents.config if options.config is None else options.config, path)
    for family in FAMILIES:
        if family.recognises(contents):
            return family.load(contents, options)
    example = f" (it has {min(contents.tensors)[:80]!r})" if contents.tensors else ""
    raise InputError(
        f"{weights} doesn't hold a Transformer-XL of any known family{example}; "
        "check that it is the right file"
    )
