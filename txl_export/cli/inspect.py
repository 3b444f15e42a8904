"""txl-export inspect"""

from itertools import takewhile
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options
from txl_export.cli.output import json_option, print_fields, print_json, print_notes, size

_LENGTHS = "segment_len mem_len clamp_len same_length"
_CONVENTIONS = "pre_norm norm_eps untied_biases reversed_clusters inclusive_window zero_start"


@click.command()
@click.argument("path")
@options.checkpoint_options
@json_option
def inspect(path: str, as_json: bool, **loading: Any) -> None:
    """Describe a checkpoint, a bundle or an engine."""
    facts = txl.inspect_path(path, **loading)
    if as_json:
        return print_json(facts)
    title, notes = f"{facts.pop('kind').capitalize()} {facts.pop('path')}", facts.pop("notes", [])
    facts.pop("tokenizer_inputs", None)  # they are among the inputs
    sections = {title: facts}
    if config := facts.pop("config", None):
        chosen = txl.ModelConfig.from_dict(config).options()
        lengths, conventions = options.take(config, _LENGTHS), options.take(config, _CONVENTIONS)
        sections["Sizes"] = dict(takewhile(lambda item: item[0] != "activation", config.items()))
        sections |= {"Conventions": conventions, "Options": chosen}
        sections["Lengths"] = {} if facts.get("lengths_origin") == "unknown" else lengths
    sections |= {name.title(): _tensors(facts.pop(name, [])) for name in ("inputs", "outputs")}
    sections[title] = {name.replace("_", " "): value for name, value in facts.items()}
    for heading in filter(sections.get, sections):
        print_fields(heading, {name: _shown(name, v) for name, v in sections[heading].items()})
    return print_notes(notes)


def _shown(name: str, value: Any) -> Any:
    if name == "vocabulary" and value is None:
        return "none"
    if name.endswith("bytes"):
        return size(value)
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        parts = [_shown(name, item) if isinstance(item, dict) else str(item) for item in value]
        return ("; " if any(", " in part for part in parts) else ", ").join(parts) or "none"
    return f"{value:,}" if type(value) is int else value


def _tensors(specs: list[dict[str, Any]]) -> dict[str, str]:
    """The memories all have one shape, so they share a line."""
    memories = [spec for spec in specs if "mem_" in spec["name"]]
    named = {spec["name"]: spec for spec in specs if spec not in memories}
    if memories:
        named[f"{memories[0]['name']} ... {memories[-1]['name']}"] = memories[0]
    return {name: f"{s['dtype']} [{', '.join(map(str, s['shape']))}]" for name, s in named.items()}
