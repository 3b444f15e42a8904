"""txl-export inspect"""

from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.output import json_option, note, print_fields, print_json, size

_LENGTHS = ("segment_len", "mem_len", "clamp_len", "same_length")
_CONVENTIONS = (
    "pre_norm",
    "norm_eps",
    "untied_biases",
    "reversed_clusters",
    "inclusive_window",
    "zero_start",
)


@click.command()
@click.argument("path")
@options.checkpoint_options
@json_option
def inspect(path: str, as_json: bool, **loading: Any) -> None:
    """Describe a checkpoint, a bundle or an engine."""
    from txl_export.model import ModelConfig
    from txl_export.workflows.inspect import inspect_path

    facts = inspect_path(path, **loading)
    if as_json:
        print_json(facts)
        return
    config, notes = facts.pop("config", {}), facts.pop("notes", [])
    tensors = {name: facts.pop(name, []) for name in ("inputs", "outputs")}
    facts.pop("tokenizer_inputs", None)  # they are among the inputs
    title = f"{facts.pop('kind').capitalize()} {facts.pop('path')}"
    print_fields(
        title, {name.replace("_", " "): _shown(name, value) for name, value in facts.items()}
    )
    if config:
        lengths = {name: config.pop(name) for name in _LENGTHS}
        conventions = {name: config.pop(name) for name in _CONVENTIONS}
        chosen = ModelConfig.from_dict(config | lengths | conventions).options()
        differences = {name: _shown(name, config.pop(name)) for name in chosen}
        print_fields("Sizes", {name: _shown(name, value) for name, value in config.items()})
        print_fields("Conventions", conventions)
        if differences:
            print_fields("Options", differences)
        if facts.get("lengths_origin") != "unknown":
            print_fields("Lengths", lengths)
    for name, specs in tensors.items():
        if specs:
            print_fields(name.capitalize(), _tensor_lines(specs))
    for text in notes:
        note(f"Note: {text}")


def _shown(name: str, value: Any) -> Any:
    if name == "vocabulary" and value is None:
        return "none"
    if name.endswith("bytes"):
        return size(value)
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        if any(isinstance(item, dict) for item in value):
            return "; ".join(_shown(name, item) for item in value)
        return ", ".join(map(str, value)) or "none"
    return f"{value:,}" if type(value) is int else value


def _tensor_lines(specs: list[dict[str, Any]]) -> dict[str, str]:
    """The memories all have one shape, so they share a line."""
    memories = [spec for spec in specs if "mem_" in spec["name"]]
    named = {spec["name"]: spec for spec in specs if spec not in memories}
    if memories:
        named[f"{memories[0]['name']} ... {memories[-1]['name']}"] = memories[0]
    return {
        name: f"{spec['dtype']} [{', '.join(map(str, spec['shape']))}]"
        for name, spec in named.items()
    }
