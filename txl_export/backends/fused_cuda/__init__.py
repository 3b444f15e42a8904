"""`fused-cuda`: the whole step in PyTorch and our kernels, under a CUDA graph, with no TensorRT."""

from txl_export.optional import require

require("torch", "the fused-cuda backend")
require("triton", "the fused-cuda backend")

from txl_export.backends.fused_cuda.backend import FusedCudaBackend  # noqa: E402

__all__ = ["FusedCudaBackend"]
