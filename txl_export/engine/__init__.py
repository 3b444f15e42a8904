"""Builds TensorRT engines from bundles. Needs a builder and onnx, but not torch."""

from txl_export.engine.build import BuildResult, build_engine
from txl_export.engine.profiles import BuildProfile
from txl_export.engine.target import builder_installed

__all__ = ["BuildProfile", "BuildResult", "build_engine", "builder_installed"]
