import pytest

from txl_export.backends.cuda import driver as cuda
from txl_export.errors import UnavailableError


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch, tmp_path):
    """These tests mean the same on a machine that has one. tests/gpu uses it."""

    def absent():
        raise UnavailableError("this machine has no NVIDIA driver; use a machine with a GPU")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if cuda.find_gpu():
        monkeypatch.setattr(cuda, "driver", absent)
        cuda.require_gpu.cache_clear()
