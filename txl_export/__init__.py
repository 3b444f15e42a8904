"""Deploy Transformer-XL. Each name loads its libraries on first use, so importing this is quick.

Command                    Function
export                     export_bundle
parity                     check_parity, plot_parity
bench                      run_benchmark, plot_bench
score, suggest, generate   load; then Model.score, Model.score_documents, and a Stream's methods
run                        Predictor, Agent
serve                      serve, with ServerLimits
build, plugin              build_engine, with a BuildProfile; compile_plugin_library
package                    package_repository
inspect, doctor            inspect_path, diagnose

A TxlError is an InputError, a CheckError, or an UnavailableError for what the machine lacks.
"""

import importlib
from typing import TYPE_CHECKING, Any

from txl_export.errors import CheckError, InputError, TxlError, UnavailableError
from txl_export.version import VERSION

if TYPE_CHECKING:
    from txl_export.backends import Backend, Distribution, Prediction, State
    from txl_export.bench import BenchReport, plot_bench, run_benchmark
    from txl_export.bundle import Bundle, Memory
    from txl_export.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
    from txl_export.config import ModelConfig
    from txl_export.engine import BuildProfile, BuildResult, build_engine
    from txl_export.export import ExportResult, export_bundle
    from txl_export.inspection import inspect_path
    from txl_export.machine.doctor import diagnose
    from txl_export.machine.plugin_library import compile_plugin_library
    from txl_export.outputs import Agent, Decision, Predictor, Result
    from txl_export.parity import ParityReport, check_parity, plot_parity
    from txl_export.reference import TransformerXL
    from txl_export.serving.http import ServerLimits, serve
    from txl_export.serving.repository import package_repository
    from txl_export.streams import (
        Completion,
        Controls,
        Model,
        Sampler,
        Score,
        Stream,
        Suggestion,
        Token,
        load,
    )

__version__ = VERSION

_MODULES = {
    "backends": ("Backend", "Distribution", "Prediction", "State"),
    "bench": ("BenchReport", "plot_bench", "run_benchmark"),
    "bundle": ("Bundle", "Memory"),
    "checkpoints": ("Checkpoint", "load_checkpoint", "save_checkpoint"),
    "config": ("ModelConfig",),
    "machine.doctor": ("diagnose",),
    "machine.plugin_library": ("compile_plugin_library",),
    "engine": ("BuildProfile", "BuildResult", "build_engine"),
    "export": ("ExportResult", "export_bundle"),
    "inspection": ("inspect_path",),
    "outputs": ("Agent", "Decision", "Predictor", "Result"),
    "parity": ("ParityReport", "check_parity", "plot_parity"),
    "reference": ("TransformerXL",),
    "serving.repository": ("package_repository",),
    "serving.http": ("ServerLimits", "serve"),
    "streams": (
        "Completion", "Controls", "Model", "Sampler", "Score", "Stream", "Suggestion", "Token", "load",
    ),
}  # fmt: skip

__all__ = [
    "Agent", "Backend", "BenchReport", "BuildProfile", "BuildResult", "Bundle", "CheckError",
    "Checkpoint", "Completion", "Controls", "Decision", "Distribution", "ExportResult",
    "InputError", "Memory", "Model", "ModelConfig", "ParityReport", "Prediction", "Predictor",
    "Result", "Sampler", "Score", "ServerLimits", "State", "Stream", "Suggestion", "Token",
    "TransformerXL", "TxlError", "UnavailableError", "build_engine", "check_parity",
    "compile_plugin_library", "diagnose", "export_bundle", "inspect_path", "load",
    "load_checkpoint", "package_repository", "plot_bench", "plot_parity", "run_benchmark",
    "save_checkpoint", "serve",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
