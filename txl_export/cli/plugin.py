"""txl-export plugin"""

import shlex
from pathlib import Path

import click

from txl_export.cli.options import PATH, flag, valued
from txl_export.cli.output import json_option, print_fields, print_json

_HEADERS = "where the compiler looks, as on JetPack"


@click.command()
@valued("-o --output", "libtxl_plugin.so", "The file to write.", type=PATH)
@flag("--include", PATH, "TensorRT's SDK, or its headers.", _HEADERS)
@json_option
def plugin(output: Path, include: Path | None, as_json: bool) -> None:
    """Compile the TensorRT plugin as a library that needs no Python.

    It takes a C++17 compiler (set CXX to choose one) and TensorRT's headers, but no GPU or CUDA
    toolkit.
    """
    from txl_export.tensorrt.plugin import compile_plugin_library

    facts = compile_plugin_library(output, include)
    if as_json:
        print_json(facts)
        return
    fields = {
        "headers": f"TensorRT {facts['tensorrt_headers']}",
        "next": f"txl-export build BUNDLE -o DIR --plugin-library {shlex.quote(str(output))}",
    }
    print_fields(f"Compiled {output}", fields)
