import pytest

pytest.importorskip("triton", reason="Triton is not installed")
pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")

from tests.simulator import SimulatedGpu


@pytest.fixture
def gpu():
    """It has multiprocessors enough for the narrow products, and too few to split keys."""
    with SimulatedGpu(multiprocessors=4) as gpu:
        yield gpu
