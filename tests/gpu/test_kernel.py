"""The kernel on a GPU: through Triton's launcher, and through the plugin's."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.kernel_cases import assert_matches_formula, random_case
from benchmarks.kernel_check import PRECISIONS, SEEDS, check_case
from tests.gpu import needs
from txl_export.backends.cuda import driver as cuda
from txl_export.backends.cuda.kernels.compiler import compile_program
from txl_export.backends.cuda.kernels.schedule import Schedule
from txl_export.backends.cuda.launcher import Launcher
from txl_export.bundle.operator import ALIASES

pytestmark = [pytest.mark.gpu, needs.torch_cuda, needs.kernel]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_shapes_match_float64(seed, precision):
    check_case(seed, precision)


@needs.driver
@pytest.mark.parametrize("seed", range(10))
def test_the_plugins_launcher_matches_float64_from_a_cuda_graph(seed):
    shape, operands, _ = random_case(seed, PRECISIONS[seed % 3])
    sm = cuda.require_gpu().sm
    launcher = Launcher(compile_program(shape, sm))

    def attend(x):
        attended, stream = torch.empty_like(x["query"]), cuda.Stream()
        workspace = cuda.DeviceBuffer(Schedule.of(shape).workspace_bytes)
        tensors = x | {"attended": attended} | {new: x[old] for new, old in ALIASES.items()}
        pointers = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        torch.cuda.synchronize()
        # Capture fails on any allocation or wait.
        launch = stream.capture(
            lambda: launcher.enqueue(
                pointers, *attended.shape[:2], len(x["key_ring"]), workspace.pointer, stream.handle
            )
        )
        launch()
        stream.wait()
        return attended

    assert_matches_formula(shape, {name: x.cuda() for name, x in operands.items()}, attend)
