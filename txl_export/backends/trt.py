from txl_export.backends.tensorrt.backend import TensorRtBackend

__all__ = ["TensorRtBackend"]
