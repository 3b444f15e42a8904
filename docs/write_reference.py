"""Writes reference.md from the commands' help and the public names: python docs/write_reference.py"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import click

import txl_export
from txl_export.cli import cli

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = (
    "This page lists every command, flag and public Python name. "
    "[`write_reference.py`](write_reference.py) generates it from the code."
)


def reference() -> str:
    names = [part for name in txl_export.__all__ for part in _public_name(name)]
    parts = ["# Reference", INTRODUCTION, "## Commands", *_commands(), "## Python", *names]
    return "\n\n".join(filter(None, parts)) + "\n"


def _commands() -> Iterator[str]:
    root = click.Context(cli, info_name="txl-export", terminal_width=100)
    for name in cli.list_commands(root):
        command = cli.get_command(root, name)
        assert command is not None
        text = command.get_help(click.Context(command, root, name, terminal_width=100))
        text = re.sub(r"\n +(-h, )?--help .*", "", text)  # every command has it
        yield from (f"### txl-export {name}", f"```text\n{text}\n```")


def _public_name(name: str) -> Iterator[str]:
    value = getattr(txl_export, name)
    yield f"### {name}"
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"```text\n{_call(name, value)}\n```"
    yield _docstring(value)
    if inspect.isclass(value):
        yield "\n".join(f"- `{call}`: {text}" for call, text in _members(value))


def _members(owner: type) -> Iterator[tuple[str, str]]:
    """Those with no docstring are for the package's own use."""
    for name, member in vars(owner).items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if name.startswith("_") or not (
            is_method or isinstance(member, property | cached_property)
        ):
            continue
        if text := " ".join(_docstring(getattr(owner, name)).split()):
            yield _call(name, getattr(owner, name)) if is_method else name, text


def _call(name: str, function: Any) -> str:
    """Returns its signature without types, which the docstring and an editor give."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default))
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    plain = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return name + str(plain).replace("=Ellipsis", "=...")


def _shown(default: Any) -> Any:
    is_object = repr(default).startswith("<") and default is not inspect.Parameter.empty
    return ... if is_object else default


def _docstring(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass or a named tuple without one is given its signature.
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
