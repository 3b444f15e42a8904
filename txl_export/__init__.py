"""Deploy Transformer-XL. Each name loads its libraries on first use, so importing this is quick.

Command                    Function
export                     export_bundle
fuse                       fuse_model
parity                     check_parity, plot_parity; compare_models
bench                      run_benchmark, plot_bench; benchmark_models
score, suggest, generate   load; then Model.score, Model.score_documents, and a Stream's methods
run                        run_files, with a Predictor; Agent
serve                      serve, with ServerLimits
build, plugin              build_engine, with a BuildProfile; compile_plugin_library
package                    package_repository
inspect, doctor            inspect_path, diagnose

A TxlError is an InputError, a CheckError, or an UnavailableError for what the machine lacks.
"""

import importlib
from typing import Any

from txl_export.version import VERSION

__version__ = VERSION

# Type checkers read __init__.pyi instead. No library does this for us, because the package also
# runs as a bare copy: inside a Triton server, and on a GPU machine with only torch.
_MODULES = {
    "backends": "Backend Distribution Prediction",
    "bench": "BenchReport plot_bench run_benchmark",
    "bench.graphs": "GraphBenchReport benchmark_models",
    "bundle": "Bundle Memory",
    "checkpoints": "Checkpoint load_checkpoint save_checkpoint",
    "errors": "CheckError InputError TxlError UnavailableError",
    "fuse": "FuseReport ModelComparison compare_models fuse_model",
    "model": "ModelConfig",
    "model.reference": "TransformerXL",
    "parity": "ParityReport Table check_parity plot_parity",
    "serving.http": "ServerLimits serve",
    "serving.repository": "package_repository",
    "streams": "Completion Controls Model Ranking Sampler Score Stream Suggestion Token load score_files",
    "tasks": "Agent Decision Predictor Result RunSummary TableComparison compare_on_table run_files",
    "tensorrt.plugin": "compile_plugin_library",
    "tensorrt.profiles": "BuildProfile",
    "text": "TextFile",
    "workflows.build": "BuildResult build_engine",
    "workflows.doctor": "diagnose",
    "workflows.export": "ExportResult export_bundle",
    "workflows.inspect": "inspect_path",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
