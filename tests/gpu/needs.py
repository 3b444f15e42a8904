"""Marks that skip a test, with the reason, where the machine lacks what it needs."""

import pytest
import torch

from txl_export.backends.cuda.driver import find_gpu
from txl_export.bundle.operator import OLDEST_SM
from txl_export.optional import installed
from txl_export.tensorrt.libraries import installed_libraries

_gpu = find_gpu()


def _unless(present, what):
    return pytest.mark.skipif(not present, reason=f"needs {what}")


driver = _unless(_gpu, "an NVIDIA GPU and cuda-bindings")
torch_cuda = _unless(torch.cuda.is_available(), "an NVIDIA GPU and PyTorch with CUDA")
builder = _unless(installed_libraries() and installed("polygraphy"), "TensorRT and Polygraphy")
tensorrt = _unless(installed("tensorrt"), "TensorRT itself")

_sm = _gpu.sm if _gpu else torch.cuda.is_available() and 10 * torch.cuda.get_device_capability()[0]
kernel = _unless(_sm >= OLDEST_SM and installed("triton"), "an Ampere or later GPU, and Triton")
