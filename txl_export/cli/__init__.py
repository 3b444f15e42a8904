"""The txl-export command. Each subcommand imports its libraries only when it runs."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from txl_export.cli.output import note
from txl_export.errors import InputError, TxlError, UnavailableError
from txl_export.version import VERSION

_NAMES = "demo export fuse parity bench score suggest generate run serve build plugin"
COMMANDS = (*_NAMES.split(), "package", "inspect", "doctor")
_MODULES = {"suggest": "generate", "package": "serve"}  # the others have a module of their name
_EXPORT_LIBRARIES = ("torch", "onnx", "onnx_ir", "safetensors")
# ONNX Runtime and PyTorch have no exception class for it.
_OUT_OF_MEMORY = re.compile(r"std::bad_alloc|Failed to allocate memory|can't allocate memory")
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = f"txl_export.cli.{_MODULES.get(cmd_name, cmd_name)}"
        return getattr(importlib.import_module(module), cmd_name) if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line_errors(ctx):
            return super().invoke(ctx)


@contextmanager
def _one_line_errors(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted.")
        ctx.exit(_INTERRUPTED)
    except BrokenPipeError:
        _drop_output()
        ctx.exit(_PIPE_CLOSED)
    except Exception as error:
        if (failure := _for_the_user(error, ctx)) is None:
            raise
        _drop_output()
        note(f"Error: {failure}")
        raise SystemExit(failure.exit_status) from None


def _for_the_user(error: Exception, ctx: click.Context) -> TxlError | None:
    """Returns None for a bug, which keeps its traceback, and for what click itself shows."""
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return None
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return InputError("this needs more memory than is free; use fewer or shorter streams")
    if isinstance(error, TxlError):
        return error
    if isinstance(error, click.UsageError):
        command = f"txl-export {ctx.invoked_subcommand or ''}".strip()
        message = " ".join(error.format_message().split())
        stop = "" if message.endswith((".", "?", "?)")) else "."
        return InputError(f"{message}{stop} See: {command} --help")
    if isinstance(error, ModuleNotFoundError) and error.name in _EXPORT_LIBRARIES:
        problem = f"this command needs {error.name}, which a slim install lacks"
        return UnavailableError(f"{problem}; run it where the full package is installed")
    if isinstance(error, OSError):
        place = error.filename or "input or output"
        return InputError(f"{place}: {error.strerror or error}; check the path and the disk")
    return None


def _drop_output() -> None:
    """Python would try again to flush what can't be written, and complain as it exits."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings=_SETTINGS)
@click.version_option(VERSION, prog_name="txl-export")
def cli() -> None:
    """Export Transformer-XL to ONNX and TensorRT, check its parity and measure its latency.

    Exit status: 0 success, 1 a check failed, 2 bad input, 3 this machine lacks something.
    """
