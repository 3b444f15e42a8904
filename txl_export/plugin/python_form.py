"""`register(tensorrt)` lets TensorRT load engines that have the Python form of the plugin."""

from txl_export.backends.tensorrt.python_form import register

__all__ = ["register"]
