from txl_export.backends.tensorrt.whole import TensorRtBackend

__all__ = ["TensorRtBackend"]
