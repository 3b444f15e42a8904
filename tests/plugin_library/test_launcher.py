"""All of the C++ plugin but its TensorRT shell, on a stand-in driver and under the sanitizers."""

import dataclasses

import pytest

from tests.plugin_library.hosts import HERE, SANITIZERS, compiled, play, program, python_calls
from txl_export.backends.cuda.driver import find_gpu
from txl_export.backends.cuda.kernels.binary import MAGIC
from txl_export.resources import PLUGIN_SOURCE


@pytest.fixture(scope="module")
def host():
    core = (PLUGIN_SOURCE / f"{name}.cc" for name in ("program", "driver", "launcher"))
    return compiled("host", *SANITIZERS, HERE / "host.cc", *core)


@pytest.mark.parametrize("multiprocessors", [8, 84, 132, 300])
def test_it_makes_the_python_launchers_calls_and_loads_once_for_all_layers(host, multiprocessors):
    ended = play(host, multiprocessors=multiprocessors)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.splitlines() == python_calls(multiprocessors)
    assert all(word in ended.stdout for word in ("copy", "merge_splits", " 50000 "))


def test_a_cubin_that_fits_is_preferred(host):
    assert play(host, CUBIN_FITS="1").stdout.splitlines()[:3] == ["load cubin"] * 3


def test_a_failed_launch_is_named(host):
    assert "failed with CUDA_ERROR_LAUNCH_FAILED" in play(host, LAUNCH_FAILS="1").stderr


@pytest.mark.skipif(find_gpu() is not None, reason="this machine has a driver")
def test_a_missing_driver_is_named(host):
    assert "no NVIDIA driver" in play(host, LD_LIBRARY_PATH="").stderr


def test_a_damaged_program_is_refused_before_the_driver_sees_it(host):
    whole, kernels = program().pack(), program().kernels
    no_tiles = dataclasses.replace(program().schedule, narrow_keys=0)
    cases = [(whole[:size], "cut short") for size in (0, 7, 20, 90, 150, 5000, len(whole) - 1)]
    cases += [
        (whole.replace(MAGIC, b"TXLPROG9"), "another format"),
        (whole.replace(b"n_slots", b"n_slats"), "doesn't know"),
        (whole.replace(b"int32", b"int64"), "unknown type"),
        (dataclasses.replace(program(), schedule=no_tiles).pack(), "out of range"),
        (dataclasses.replace(program(), kernels={"wide": kernels["wide"]}).pack(), "not all there"),
    ]
    for packed, cause in cases:
        ended = play(host, packed)
        assert (ended.returncode, ended.stdout, cause in ended.stderr) == (2, "", True), cause
