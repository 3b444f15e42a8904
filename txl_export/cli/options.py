"""Options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from txl_export import limits

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path, readable=False)
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
MEMORY_PRECISIONS = ("fp32", "fp16", "bf16", "int8")
BACKENDS_HELP = (
    "fused, onnxruntime, onnxruntime-whole, eager, and for a GPU fused-cuda, onnxruntime-cuda, "
    "onnxruntime-tensorrt, tensorrt or eager-cuda"
)


def combined(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


class CommaList(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    def __init__(self, item: Any, name: str) -> None:
        self._item, self.name = item, f"{name},..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Sequence[Any]:
        items = value.split(",") if isinstance(value, str) else value
        return [self._item.convert(str(item).strip(), param, ctx) for item in items]


class Bounded(click.ParamType):  # type: ignore[type-arg]
    """An integer that is checked before anything is imported or loaded, under its flag's name."""

    name = "n"

    def __init__(self, low: int, high: int) -> None:
        self._low, self._high = low, high

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        flag = param.opts[-1] if param else "the value"
        return limits.check_range(flag, click.INT.convert(value, param, ctx), self._low, self._high)


MEM_LEN = Bounded(0, limits.MAX_MEM_LEN)
SEGMENT_LEN = Bounded(1, limits.MAX_SEGMENT_LEN)
BATCH = Bounded(1, limits.MAX_BATCH)
THREADS = Bounded(1, limits.MAX_THREADS)


def _parse_settings(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, object]:
    import json

    settings = {}
    for setting in values:
        key, equals, value = setting.partition("=")
        if not equals:
            raise click.BadParameter(f"{setting!r} is not KEY=VALUE.")
        try:
            settings[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except (ValueError, RecursionError):
            settings[key] = value
    return settings


bundle_argument = click.argument("bundle", type=PATH)
output_folder = click.option(
    "-o", "--output", required=True, type=PATH, help="The folder to write."
)
force_option = click.option("--force", is_flag=True, help="Replace this command's earlier output.")
engine_option = click.option("--engine", type=PATH, help="A TensorRT engine, or its folder.")
source_option = click.option(
    "--checkpoint",
    metavar="PATH",
    help="Where the bundle's checkpoint is now, for the eager reference.",
)
machine_options = combined(
    engine_option,
    click.option("--threads", type=THREADS, help="CPU threads.  [default: one for each core]"),
    source_option,
)
backend_options = combined(
    click.option("--backend", metavar="NAME", help=f"One of {BACKENDS_HELP}."),
    machine_options,
    click.option(
        "--memory-precision",
        type=click.Choice(MEMORY_PRECISIONS),
        help="The type of the fused backend's memory.  [default: by the bundle's precision]",
    ),
)
against_option = click.option(
    "--against",
    type=PATH,
    metavar="FILE.npz",
    help="What your own code gave: ids, nll and segment_len, or inputs and outputs for a model with "
    "no vocabulary head. A miss exits 1, and names the settings that would match.",
)
segment_option = click.option(
    "--segment-len", type=SEGMENT_LEN, help="Tokens in each step.  [default: the bundle's]"
)
raw_option = click.option(
    "--raw/--tokenized",
    default=None,
    help="Take all text as ordinary, or as already split into tokens.  [default: tell them apart]",
)
checkpoint_options = combined(
    click.option("--vocab", type=PATH, help="The vocabulary, if it isn't beside the checkpoint."),
    click.option(
        "--corpus",
        metavar="NAME",
        help="How text becomes tokens: wt103, ptb, lm1b, enwik8, text8, characters, tokens, events or commu.",
    ),
    click.option(
        "--ids-only",
        "with_tokenizer",
        is_flag=True,
        callback=lambda ctx, param, given: not given,
        help="Read no vocabulary; the bundle takes ids only.",
    ),
    click.option("--map", "name_map", type=PATH, help="A JSON map of a fork's tensor names."),
    click.option("--config", type=PATH, help="A JSON config, for a bare state dict."),
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_settings,
        help="One config value, such as activation=gelu; repeatable.",
    ),
)


def valued(flag: str, default: Any, text: str) -> Decorator:
    """Returns an option that takes its type from its default, and shows that default."""
    return click.option(flag, default=default, show_default=True, help=text)
