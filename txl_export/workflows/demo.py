"""Takes the small trained model that ships with the package through every stage."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import txl_export as txl
from txl_export.progress import StageProgress, no_stages
from txl_export.resources import DEMO_CHECKPOINT
from txl_export.storage import Location
from txl_export.tensorrt.target import builder_installed

_PROMPT = "Prince Andrew looked at"


def run_demo(
    output: Location | None = None,
    *,
    force: bool = False,
    progress: StageProgress = no_stages,
    on_result: Callable[[str, Any], None] = lambda name, result: None,
) -> dict[str, Any]:
    """Exports the demo model, checks the backend that then generates, times it, and builds engines.

    It returns what `demo --json` prints, and `on_result` gets each step's result as it ends. The
    bundle and the engines are kept only if there is an `output` folder.
    """
    report: dict[str, Any] = {}
    writing: Any = {"force": force, "progress": progress}

    def ended(name: str, result: Any) -> Any:
        report[name] = result if isinstance(result, dict) else result.to_dict()
        on_result(name, result)
        return result

    with tempfile.TemporaryDirectory(prefix="txl-demo-") as temporary:
        folder = Path(output or temporary)
        exported = ended("export", txl.export_bundle(DEMO_CHECKPOINT, folder / "bundle", **writing))
        model, checking = txl.load(bundle := exported.bundle), partial(progress, "Comparing")
        parity = ended("parity", txl.check_parity(bundle, model.backend, progress=checking))
        text = "".join(model.generate(_PROMPT, 70, txl.Sampler(temperature=0.7, seed=0)))
        ended("generate", {"prompt": _PROMPT, "text": text})
        bench = ended("bench", txl.run_benchmark(bundle, progress=progress))
        report |= {"passed": parity.passed and bench.passed, "notes": [*bench.notes]}
        report["notes"] += map(str, bench.problems)
        if not builder_installed():
            report["notes"].append('Building an engine needs the "tensorrt" or "rtx" extra.')
            return report
        ended("build", txl.build_engine(bundle, folder / "engine", **writing))
        try:
            writing["attention"] = "plugin"
            ended("build_plugin", txl.build_engine(bundle, folder / "engine-plugin", **writing))
        except txl.UnavailableError as error:
            report["notes"].append(f"No engine was built with the plugin: {error}")
    return report
