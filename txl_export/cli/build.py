"""txl-export build"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options
from txl_export.cli.output import (
    json_option,
    note,
    print_fields,
    print_json,
    print_table,
    size,
    stages,
)

if TYPE_CHECKING:
    from txl_export.workflows.build import BuildResult


@click.command()
@options.bundle_argument
@options.output_folder
@click.option(
    "--attention",
    type=click.Choice(["auto", "plugin", "native"]),
    default="auto",
    show_default=True,
    help="Our fused plugin, or TensorRT's own operators. With the target GPU here, "
    "auto builds both and keeps the faster that passes parity; without it, auto is native.",
)
@click.option(
    "--sm",
    type=int,
    help="The target's compute capability, such as 86.  "
    "[default: the profile's, or this GPU's, or RTX GPUs from Ampere on]",
)
@click.option(
    "--profile",
    default="default",
    show_default=True,
    metavar="NAME|FILE",
    help="The sizes to build for: default, datacenter, jetson, or a JSON file.",
)
@click.option("--max-batch", type=int, help="The most streams in one step.")
@click.option("--max-streams", type=int, help="The most streams open at once, with the plugin.")
@click.option("--opt-batch", type=int, help="The batch size to tune for.")
@click.option(
    "--opt-length",
    type=int,
    help="The usual length, to tune for.  [default: the bundle's, or the sample's]",
)
@click.option(
    "--min-length", type=int, help="An ONNX file's shortest input.  [default: 1/8 of the usual]"
)
@click.option(
    "--max-length", type=int, help="An ONNX file's longest input.  [default: 4 times the usual]"
)
@click.option("--workspace-mib", type=int, help="The scratch memory that a layer may use.")
@click.option("--optimization-level", type=int, help="From 0, the quickest build, to 5.")
@click.option(
    "--library",
    type=click.Choice(["tensorrt", "rtx"]),
    help="The builder.  [default: TensorRT for this GPU, else TensorRT-RTX]",
)
@click.option(
    "--plugin-library",
    type=options.PATH,
    help="Build with this C++ plugin, which `txl-export plugin` compiles, for programs without Python.",
)
@click.option(
    "--in-place/--no-in-place",
    default=True,
    show_default=True,
    help="Whether the whole engine's plugin updates its memories where they lie. "
    "trtexec and Polygraphy run such an engine only from TensorRT 10.15.",
)
@click.option(
    "--parts",
    type=click.Choice(["all", "body", "whole"]),
    default="all",
    show_default=True,
    help="body is what --engine runs; whole is one engine for other programs.",
)
@click.option(
    "--timing-cache",
    type=options.PATH,
    help="A .timing file for TensorRT's kernel timings, which later builds reuse.  [default: in ~/.cache/txl-export]",
)
@options.force_option
@json_option
def build(bundle: Path, output: Path, as_json: bool, **choices: Any) -> None:
    """Build a TensorRT engine from a bundle, or from an ONNX file that `fuse` wrote."""
    from txl_export.workflows.build import build_engine

    with stages() as update:
        result = build_engine(bundle, output, progress=update, **choices)
    if as_json:
        print_json(result.to_dict())
    else:
        show_build(result)


def show_build(result: BuildResult) -> None:
    from txl_export.tensorrt.libraries import TITLES
    from txl_export.tensorrt.trtexec import trtexec_command, why_no_trtexec

    engine, manifest = result.engine, result.engine.manifest
    shapes = manifest.profiles[0]
    files = (f"{path} ({size(path.stat().st_size)})" for path in engine.files.values())
    plugins = f", {manifest.plugin_layers} layers" if manifest.plugin_layers else ""
    fields = {
        "files": ", ".join(files),
        "builder": f"{TITLES[manifest.library]} {manifest.library_version}",
        "target": f"SM {manifest.sm or '80, 86, 89, 120 or 121'}",
        "precision": manifest.precision,
        "attention": manifest.attention + plugins + ", needs Python" * manifest.needs_python,
        "takes": f"batches up to {engine.max_batch}, of length {shapes.min_length} to {shapes.max_length}",
        "parity": manifest.verification,
        "trtexec": trtexec_command(engine) or f"no: {why_no_trtexec(engine)}",
    }
    print_fields(f"Built an engine in {result.seconds:.1f} s", fields)
    if result.trials:
        rows = [(t.attention, t.passed, t.p50_ms and f"{t.p50_ms:.3f}") for t in result.trials]
        print_table("Candidates", ["attention", "passed", "p50 ms"], rows)
    for text in result.notes:
        note(f"Note: {text}")
