"""The txl-export command. Each subcommand imports its libraries only when it runs."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from txl_export.cli.output import note
from txl_export.errors import InputError, TxlError, UnavailableError
from txl_export.version import VERSION

COMMANDS = (
    "demo",
    "export",
    "parity",
    "bench",
    "score",
    "generate",
    "build",
    "package",
    "inspect",
    "doctor",
)
_EXPORT_LIBRARIES = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"txl_export.cli.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            note("Interrupted.")
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            _drop_output()
            ctx.exit(_PIPE_CLOSED)
        except click.UsageError as error:
            command = f"txl-export {ctx.invoked_subcommand or ''}".strip()
            failure: TxlError = InputError(f"{error.format_message()} See: {command} --help")
        except ModuleNotFoundError as error:
            if error.name not in _EXPORT_LIBRARIES:
                raise
            failure = UnavailableError(
                f"this command needs {error.name}, which a slim install lacks; "
                "run it where the full package is installed"
            )
        except MemoryError:
            failure = InputError(
                "this needs more memory than is free; use fewer streams or shorter lengths"
            )
        except OSError as error:
            _drop_output()
            failure = InputError(
                f"{error.filename or 'input or output'}: {error.strerror}; check the path and the disk"
            )
        except TxlError as error:
            failure = error
        note(f"Error: {failure}")
        raise SystemExit(failure.exit_status)


def _drop_output() -> None:
    """Python would try again to flush what can't be written, and complain as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="txl-export")
def cli() -> None:
    """Export Transformer-XL to ONNX and TensorRT, check its parity and measure its latency.

    Exit status: 0 success, 1 a check failed, 2 bad input, 3 this machine lacks something.
    """


def main() -> None:
    # Leave by way of the clean-up code, as for Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    cli(prog_name="txl-export")
