"""The public API and the command line as plain data.

To record an addition: python -m tests.compatibility.surface
"""

import dataclasses
import inspect
import json
from pathlib import Path

import click

import txl_export
from txl_export.cli import cli

RECORD = Path(__file__).with_name("surface.json")
MADE_BY_USERS = {
    "Agent",
    "BuildProfile",
    "Bundle",
    "Checkpoint",
    "Controls",
    "Memory",
    "Model",
    "ModelConfig",
    "Predictor",
    "Sampler",
    "ServerLimits",
    "TransformerXL",
}
# Shared between the package's own modules, and left out of the docs.
INTERNAL = {
    "BenchReport.describe_machine", "BenchReport.shared_settings", "BenchReport.tables", "BuildProfile.shapes",
    "Bundle.is_bundle", "Bundle.seal", "Distribution.of", "Distribution.sample", "Backend.pool",
    "Prediction.next_token_later", "Stream.prepare", "Stream.writer",
    "Backend.on_gpu", "BenchReport.conclusions", "BenchReport.records", "BuildProfile.streams",
    "Checkpoint.check", "ModelConfig.has_softmax", "ModelConfig.input_layers", "ModelConfig.output_layers",
    "TransformerXL.type_bias_of",
}  # fmt: skip


def parameters(function):
    """One entry for each promise: a name, its position if it has one, and its default."""
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        place = "keyword" if p.kind == p.KEYWORD_ONLY else f"position {position}"
        plain = isinstance(p.default, bool | int | float | str | tuple | None)
        default = "required" if p.default is p.empty else repr(p.default) if plain else "optional"
        yield f"{p.name}, {place}, {default}"


def api():
    for name in txl_export.__all__:
        value = getattr(txl_export, name)
        if inspect.isfunction(value):
            yield name, list(parameters(value))
            continue
        yield name, list(parameters(value)) if name in MADE_BY_USERS else []
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else []
        for member in sorted({*vars(value), *(field.name for field in fields)}):
            if not member.startswith("_") and f"{name}.{member}" not in INTERNAL:
                attribute = getattr(value, member, None)
                is_method = inspect.isroutine(attribute) and callable(attribute)
                yield f"{name}.{member}", list(parameters(attribute)) if is_method else []


def commands():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        entries = []
        for position, p in enumerate(cli.get_command(context, name).params):
            flags = (
                [*p.opts, *p.secondary_opts]
                if isinstance(p, click.Option)
                else [f"argument {position}"]
            )
            entries += [f"{flag}, {'required' if p.required else 'optional'}" for flag in flags]
            entries += [f"{flags[-1]}={choice}" for choice in getattr(p.type, "choices", [])]
        yield f"txl-export {name}", entries


def surface():
    return dict([*api(), *commands()])


def broken_promises(recorded, current):
    for name, entries in recorded.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        yield from (f"{name} lost: {entry}" for entry in entries if entry not in current[name])
        added = (entry for entry in current[name] if entry not in entries)
        yield from (f"{name} now needs: {entry}" for entry in added if entry.endswith("required"))


if __name__ == "__main__":
    if RECORD.exists() and (
        broken := list(broken_promises(json.loads(RECORD.read_text()), surface()))
    ):
        raise SystemExit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(entries)}" for name, entries in surface().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
