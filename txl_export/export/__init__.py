"""Turns a checkpoint into a bundle. The pipeline loads on first use, so folding needs no ONNX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from txl_export.export.pipeline import ExportResult, export_bundle

__all__ = ["ExportResult", "export_bundle"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.pipeline"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
