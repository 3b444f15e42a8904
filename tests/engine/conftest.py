import pytest


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch, tmp_path):
    """These tests mean the same on a machine that has one. `make gpu-check` uses it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
