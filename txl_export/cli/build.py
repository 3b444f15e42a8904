"""txl-export build"""

from __future__ import annotations

from typing import Any

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.options import PATH, flag, valued

_ATTENTION = (
    "Our fused plugin, or TensorRT's own operators. With the target GPU here, auto builds both and "
    "keeps the faster that passes parity; without it, auto is native."
)
_SM = "the profile's, or this GPU's, or RTX GPUs from Ampere on"
_PROFILE = "The sizes to build for: default, datacenter, jetson, or a JSON file."
_LIBRARY = "TensorRT for this GPU, else TensorRT-RTX"
_PLUGIN = (
    "Build with the C++ plugin that `txl-export plugin` compiles, for programs without Python."
)
_IN_PLACE = (
    "Whether the whole engine's plugin updates its memories where they lie. trtexec and Polygraphy "
    "run such an engine only from TensorRT 10.15."
)
_PARTS = "body is what --engine runs; whole is one engine for other programs."
_CACHE = "A .timing file for TensorRT's kernel timings, which later builds reuse."


@click.command()
@options.bundle_argument
@options.output_folder
@valued("--attention", "auto", _ATTENTION, type=click.Choice(["auto", "plugin", "native"]))
@flag("--sm", int, "The target's compute capability, such as 86.", _SM)
@valued("--profile", "default", _PROFILE, metavar="NAME|FILE")
@flag("--max-batch", int, "The most streams in one step.")
@flag("--max-streams", int, "The most streams open at once, with the plugin.")
@flag("--opt-batch", int, "The batch size to tune for.")
@flag("--opt-length", int, "The usual length, to tune for.", "the bundle's, or the sample's")
@flag("--min-length", int, "An ONNX file's shortest input.", "1/8 of the usual")
@flag("--max-length", int, "An ONNX file's longest input.", "4 times the usual")
@flag("--workspace-mib", int, "The scratch memory that a layer may use.")
@flag("--optimization-level", int, "From 0, the quickest build, to 5.")
@flag("--library", ("tensorrt", "rtx"), "The builder.", _LIBRARY)
@flag("--plugin-library", PATH, _PLUGIN)
@valued("--in-place/--no-in-place", True, _IN_PLACE)
@valued("--parts", "all", _PARTS, type=click.Choice(["all", "body", "whole"]))
@flag("--timing-cache", PATH, _CACHE, "in ~/.cache/txl-export")
@options.force_option
@output.json_option
def build(as_json: bool, **flags: Any) -> None:
    """Build a TensorRT engine from a bundle, or from an ONNX file that `fuse` wrote."""
    with output.stages() as progress:
        result = txl.build_engine(progress=progress, **flags)
    if as_json:
        return output.print_json(result.to_dict())
    return show_build(result)


def show_build(result: txl.BuildResult) -> None:
    from txl_export.tensorrt.libraries import TITLES
    from txl_export.tensorrt.trtexec import trtexec_command, why_no_trtexec

    engine, manifest = result.engine, result.engine.manifest
    shapes = manifest.profiles[0]
    files = (f"{path} ({output.size(path.stat().st_size)})" for path in engine.files.values())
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
    output.print_fields(f"Built an engine in {result.seconds:.1f} s", fields)
    if result.trials:
        rows = [(t.attention, t.passed, t.p50_ms and f"{t.p50_ms:.3f}") for t in result.trials]
        output.print_table("Candidates", ["attention", "passed", "p50 ms"], rows)
    output.print_notes(result.notes)
