"""txl-export demo"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from txl_export.cli import options
from txl_export.cli.bench import show_bench
from txl_export.cli.export import show_export
from txl_export.cli.output import json_option, note, print_fields, print_json, progress, stages
from txl_export.cli.parity import show_parity

_PROMPT = "Prince Andrew looked at"


@click.command()
@click.option(
    "-o", "--output", type=options.PATH, help="Keep the bundle and the engines in this folder."
)
@options.force_option
@json_option
def demo(output: Path | None, force: bool, as_json: bool) -> None:
    """Take a small trained model through export, parity, bench and build."""
    from txl_export.bench import run_benchmark
    from txl_export.errors import UnavailableError
    from txl_export.parity import check_parity
    from txl_export.resources import DEMO_CHECKPOINT
    from txl_export.streams import Sampler, load
    from txl_export.tensorrt.target import builder_installed
    from txl_export.workflows.build import build_engine
    from txl_export.workflows.export import export_bundle

    document: dict[str, Any] = {}

    def report(name: str, result: Any, show: Any) -> None:
        document[name] = result if isinstance(result, dict) else result.to_dict()
        if not as_json:
            show(result)
            click.echo()

    with ExitStack() as stack:
        folder = output or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="txl-demo-"))
        )
        with stages() as update:
            exported = export_bundle(
                DEMO_CHECKPOINT, folder / "bundle", force=force, progress=update
            )
        report("export", exported, show_export)

        model = load(exported.bundle)
        with progress("Comparing") as step:
            parity = check_parity(model.bundle, model.backend, progress=step)
        report("parity", parity, show_parity)

        text = "".join(model.generate(_PROMPT, 70, Sampler(temperature=0.7, seed=0)))
        report(
            "generate",
            {"prompt": _PROMPT, "text": text},
            lambda fields: print_fields("Generated", fields),
        )

        with stages() as update:
            timings = run_benchmark(model.bundle, progress=update)
        report("bench", timings, show_bench)
        for remark in timings.notes:
            note(f"Note: {remark}")

        if builder_installed():
            from txl_export.cli.build import show_build

            with progress("Building an engine"):
                built = build_engine(model.bundle, folder / "engine", force=force)
            report("build", built, show_build)
            try:
                with progress("Building an engine with the attention plugin"):
                    built = build_engine(
                        model.bundle, folder / "engine-plugin", attention="plugin", force=force
                    )
            except UnavailableError as error:
                note(f"No engine was built with the plugin: {error}")
            else:
                report("build_plugin", built, show_build)
        else:
            note(
                'No engine was built. For a builder, install this package with its "tensorrt" or "rtx" extra.'
            )
    if as_json:
        print_json(document)
    if not parity.passed or not timings.passed:
        raise SystemExit(1)
