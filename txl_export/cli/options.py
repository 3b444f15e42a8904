"""The flags that several commands share, and the checks on them that come before any work."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import click

import txl_export as txl
from txl_export import limits
from txl_export.errors import InputError

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path, readable=False)
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
MEMORY_PRECISIONS = PRECISIONS[:4]
BACKENDS_HELP = (
    "fused, onnxruntime, onnxruntime-whole, eager, and for a GPU fused-cuda, onnxruntime-cuda, "
    "onnxruntime-tensorrt, tensorrt or eager-cuda"
)
# A checkpoint is read together with these neighbours. Results may be kept among them.
_CHECKPOINT_FILES = "*.safetensors *.pt *.pth *.ckpt* *.pkl *.index *.data-*-of-* *.json *.model "
_CHECKPOINT_FILES += "pytorch_model* checkpoint *vocab.* cache.* merges.txt"


def flag(names: str, kind: Any, text: str, default: Any = None, **more: Any) -> Decorator:
    """Returns an option. Its `kind` is a click type, a tuple of choices, or the name of some text.

    `default` only says in the help what happens without the option.
    """
    key = "metavar" if isinstance(kind, str) else "is_flag" if kind is bool else "type"
    more[key] = click.Choice(kind) if isinstance(kind, tuple) else kind is bool or kind
    text += "" if default is None else f"  [default: {default}]"
    return click.option(*names.split(), help=text, **more)


def valued(names: str, default: Any, text: str, **more: Any) -> Decorator:
    """Returns an option that takes its type from its default, and shows that default."""
    return click.option(*names.split(), default=default, show_default=True, help=text, **more)


def combined(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, outer: outer(inner), decorators[::-1], command)


class CommaList(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    def __init__(self, item: Any, name: str = "n") -> None:
        self._item, self.name = click.Choice(item) if type(item) is tuple else item, f"{name},..."

    def convert(self, value: Any, param: Any, ctx: Any) -> list[Any]:
        return [self._item.convert(item.strip(), param, ctx) for item in value.split(",")]


class Bounded(click.ParamType):  # type: ignore[type-arg]
    """An integer that is checked before anything is imported or loaded, under its flag's name."""

    def __init__(self, low: int, high: int) -> None:
        self._range, self.name = (low, high), "n"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        number = click.INT.convert(value, param, ctx)
        return limits.check_range(param.opts[-1], number, *self._range)


def _parse_settings(ctx: Any, param: Any, values: Sequence[str]) -> Mapping[str, object]:
    settings = {}
    for key, equals, value in (setting.partition("=") for setting in values):
        if not equals:
            raise click.BadParameter(f"{key!r} is not KEY=VALUE.")
        settings[key] = value
        with suppress(ValueError, RecursionError):
            settings[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
    return settings


MEM_LEN, SEGMENT_LEN = Bounded(0, limits.MAX_MEM_LEN), Bounded(1, limits.MAX_SEGMENT_LEN)
BATCH, THREADS = Bounded(1, limits.MAX_BATCH), Bounded(1, limits.MAX_THREADS)
_CORPORA = "wt103, ptb, lm1b, enwik8, text8, characters, tokens, events or commu"
_NEGATED = {"callback": lambda ctx, param, given: not given}
_SET = {"multiple": True, "callback": _parse_settings}

bundle_argument = click.argument("bundle", type=PATH)
output_folder = flag("-o --output", PATH, "The folder to write.", required=True)
force_option = flag("--force", bool, "Replace this command's earlier output.")
engine_option = flag("--engine", PATH, "A TensorRT engine, or its folder.")
source_option = flag("--checkpoint", "PATH", "Where the bundle's checkpoint is now, for eager.")
segment_option = flag("--segment-len", SEGMENT_LEN, "Tokens in each step.", "the bundle's")
bytes_option = flag("--bytes exact", bool, "Read a file as bytes, not text.")
raw_option = click.option(
    "--raw/--tokenized",
    default=None,
    help="Take all text as ordinary, or as already split into tokens.  [default: tell them apart]",
)
against_option = flag(
    "--against",
    PATH,
    "An .npz file of what your own code gave: ids, nll and segment_len, or inputs and outputs for a "
    "model with no vocabulary head. A miss exits 1, and names the settings that would match.",
)
backend_options = combined(
    flag("--backend", "NAME", f"One of {BACKENDS_HELP}."),
    engine_option,
    flag("--threads", THREADS, "CPU threads.", "one for each core"),
    source_option,
    flag("--memory-precision", MEMORY_PRECISIONS, "The fused backend's memory.", "by precision"),
)
stream_options = combined(
    flag("--load-state", PATH, "Carry on from a saved stream."),
    segment_option,
    raw_option,
    backend_options,
)
checkpoint_options = combined(
    flag("--vocab", PATH, "The vocabulary, if it isn't beside the checkpoint."),
    flag("--corpus", "NAME", f"How text becomes tokens: {_CORPORA}."),
    flag("--ids-only with_tokenizer", bool, "Read no vocabulary, and take only ids.", **_NEGATED),
    flag("--map name_map", PATH, "A JSON map of a fork's tensor names."),
    flag("--config", PATH, "A JSON config, for a bare state dict."),
    flag("--set overrides", "KEY=VALUE", "A setting, such as activation=gelu. Repeatable.", **_SET),
)


def take(flags: dict[str, Any], names: str) -> dict[str, Any]:
    """Removes these flags, and returns them as keyword arguments."""
    return {name: flags.pop(name) for name in names.split()}


def load_model(bundle: txl.Bundle | Path, flags: dict[str, Any]) -> txl.Model:
    names = "backend engine threads checkpoint memory_precision segment_len"
    return txl.load(bundle, **take(flags, names))


def open_stream(model: txl.Model, load_state: Path | None, raw: bool | None) -> txl.Stream:
    refuse(load_state and raw is not None, "A saved stream keeps its own --raw or --tokenized.")
    model.check_language_model()
    return model.restore(load_state) if load_state else model.stream(raw=raw)


def refuse(condition: object, message: str) -> None:
    if condition:
        raise click.UsageError(message)


def check_destinations(
    outputs: Mapping[str, Path | None], bundle: txl.Bundle, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Makes sure that each flag's file can be written, and replaces nothing that is in use.

    The running command's --checkpoint and --engine count as inputs without being listed.
    """
    from txl_export.storage.atomic import check_writable, identity

    if not (wanted := {name: path for name, path in outputs.items() if path}):
        return
    taken = {identity(path): role for path, role in _read(bundle, inputs) if "\0" not in str(path)}
    for name, path in wanted.items():
        if role := taken.get(identity(path)):
            raise InputError(f"{name} would replace {path}, which is {role}; name another file")
        check_writable(path)
        taken[identity(path)] = f"given to {name} too"


def _read(bundle: txl.Bundle, inputs: Iterable[str | Path | None]) -> Iterator[tuple[Path, str]]:
    from txl_export.bundle import files
    from txl_export.tensorrt import manifest as engine

    given, source = click.get_current_context().params, bundle.manifest.source
    for checkpoint in filter(None, (source.location, given.get("checkpoint"))):
        yield from ((path, "a file of the checkpoint") for path in _checkpoint_files(checkpoint))
    if config := source.options.get("config"):
        yield Path(config), "the checkpoint's --config"
    if given.get("engine"):
        built = engine.Engine(given["engine"])
        for path in (built.folder / engine.MANIFEST, *built.files.values()):
            yield path, "a file of the engine"
    for name in (files.MANIFEST, *bundle.manifest.files):
        yield bundle.folder / name, "a file of the bundle"
    yield from ((Path(path), "an input") for path in inputs if path)


def _checkpoint_files(location: str | Path) -> Iterator[Path]:
    with suppress(OSError, ValueError):  # it may be gone, or be a hub id
        path = Path(location).expanduser()
        if path.is_file():
            yield path
        if path.exists() or Path(f"{path}.index").exists():
            folder = path if path.is_dir() else path.parent
            yield from (file for names in _CHECKPOINT_FILES.split() for file in folder.glob(names))
