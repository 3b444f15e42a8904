"""txl-export build"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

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
    help="With the GPU here, auto builds both and keeps the faster that passes. Otherwise it is native.",
)
@click.option(
    "--sm",
    type=int,
    help="The target's compute capability, such as 86.  [default: this GPU, or RTX GPUs from Ampere on]",
)
@click.option(
    "--profile",
    default="default",
    show_default=True,
    metavar="NAME|FILE",
    help="default, datacenter, jetson, or a JSON file.",
)
@click.option("--max-batch", type=int, help="The most streams in one step.")
@click.option("--max-streams", type=int, help="The most streams open at once, with the plugin.")
@click.option("--opt-batch", type=int, help="The batch size to tune for.")
@click.option("--opt-length", type=int, help="The segment length to tune for.")
@click.option("--workspace-mib", type=int, help="The scratch memory that a layer may use.")
@click.option("--optimization-level", type=int, help="From 0, the quickest build, to 5.")
@click.option(
    "--library",
    type=click.Choice(["tensorrt", "rtx"]),
    help="[default: TensorRT for this GPU, else TensorRT-RTX]",
)
@click.option(
    "--aot",
    is_flag=True,
    help="Use the plugin's form that runs without Python (TensorRT 10.9 or later).",
)
@click.option(
    "--plugin-library",
    type=options.PATH,
    help="Run the plugin from this C++ library, which `txl-export plugin` compiles.",
)
@click.option(
    "--in-place/--no-in-place",
    default=True,
    show_default=True,
    help="Turn it off for trtexec and Polygraphy before TensorRT 10.15: the plugin then copies its memories.",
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
    help="TensorRT's timings.  [default: in ~/.cache/txl-export]",
)
@options.force_option
@json_option
def build(
    bundle: Path,
    output: Path,
    attention: str,
    sm: int | None,
    profile: str,
    library: str | None,
    aot: bool,
    timing_cache: Path | None,
    plugin_library: Path | None,
    in_place: bool,
    parts: str,
    force: bool,
    as_json: bool,
    **sizes: int | None,
) -> None:
    """Build a TensorRT engine from a bundle."""
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.tensorrt.profiles import load_profile
    from txl_export.tensorrt.trtexec import trtexec_command
    from txl_export.workflows.build import build_engine

    opened = Bundle(bundle)
    check_destinations({"--timing-cache": timing_cache}, opened, [profile, plugin_library])
    with stages() as update:
        result = build_engine(
            opened, output, attention=attention, sm=sm, profile=load_profile(profile, **sizes),
            library=library, aot=aot, timing_cache=timing_cache, parts=parts,
            plugin_library=plugin_library, in_place=in_place, force=force, progress=update,
        )  # fmt: skip
    if as_json:
        print_json(result.to_dict() | {"trtexec_command": trtexec_command(result.engine)})
    else:
        show_build(result)


def show_build(result: BuildResult) -> None:
    from txl_export.tensorrt.libraries import TITLES
    from txl_export.tensorrt.trtexec import trtexec_command, trtexec_gap

    engine, manifest = result.engine, result.engine.manifest
    plugins = f", {manifest.plugin_layers} layers" if manifest.plugin_layers else ""
    fields = {
        "files": ", ".join(
            f"{path} ({size(path.stat().st_size)})" for path in engine.files.values()
        ),
        "builder": f"{TITLES[manifest.library]} {manifest.library_version}",
        "target": f"SM {manifest.sm}"
        if manifest.sm
        else "RTX GPUs from Ampere on; not Orin, H100 or B200",
        "precision": manifest.precision,
        "attention": manifest.attention + plugins + ", needs Python" * manifest.needs_python,
        "takes": f"up to {engine.max_batch} streams of {manifest.profiles[0].max_length} tokens",
        "parity": manifest.verification,
        "trtexec": trtexec_command(engine) or f"no: {trtexec_gap(engine)}",
    }
    print_fields(f"Built an engine in {result.seconds:.1f} s", fields)
    if result.trials:
        rows = [(t.attention, t.passed, t.p50_ms and f"{t.p50_ms:.3f}") for t in result.trials]
        print_table("Candidates", ["attention", "passed", "p50 ms"], rows)
    for text in result.notes:
        note(f"Note: {text}")
