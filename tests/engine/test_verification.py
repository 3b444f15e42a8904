"""What `build` does where the GPU is present: real parity runs, on the simulator."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.cli.running import refusal, run
from tests.engine.engines import built, copy_of, needs_rtx
from tests.engine.runtime import gpu_with_tensorrt
from txl_export import UnavailableError, build_engine
from txl_export.tensorrt.builder import run_build
from txl_export.tensorrt.manifest import Engine
from txl_export.workflows import build

pytestmark = needs_rtx


@pytest.fixture
def machine(monkeypatch):
    """A child process wouldn't see the simulator, so trials run here, on engines built earlier."""
    engines = {kind: built(kind)[1].engine for kind in ("native", "plugin")}
    machine = SimpleNamespace(
        bundle=built()[0], ms={"native": 2.0, "plugin": 1.0}, wrong=(), aborts=(), targets=[]
    )

    def run_here(library, function, job, progress):
        if function is not run_build:
            return function(job, progress)
        if job.attention in machine.aborts:
            raise UnavailableError("TensorRT's process ended on SIGABRT")
        machine.targets.append(job.target)
        return copy_of(engines[job.attention], job.folder)

    def tamper(engine, results):
        if engine.attention in machine.wrong:
            results.get("new_mem_v_01", np.empty(0))[...] *= 1.01

    def time_backends(backends, **sizes):
        assert (sizes["batch"], sizes["segment_len"]) == (1, 6)
        return [SimpleNamespace(p50_ms=machine.ms[backends[0].engine.attention])]

    monkeypatch.setattr(build, "run_isolated", run_here)
    monkeypatch.setattr("txl_export.tasks.timing.time_backends", time_backends)
    with gpu_with_tensorrt() as gpu:
        gpu.tamper = tamper
        yield machine


@pytest.mark.parametrize("faster", ["native", "plugin"])
def test_auto_keeps_the_faster_engine(machine, tmp_path, faster):
    machine.ms[faster] = 0.5
    result = build_engine(machine.bundle, tmp_path, library="rtx")
    engine = result.engine
    assert [(t.attention, t.passed) for t in result.trials] == [("native", True), ("plugin", True)]
    assert {(target.sm, target.gpu) for target in machine.targets} == {(86, "Simulated GPU")}
    assert (engine.attention, engine.verified) == (faster, True)
    assert engine.manifest.verification.startswith("on Simulated GPU: passed")
    assert engine.file.read_bytes() == built(faster)[1].engine.file.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        [*engine.files, "engine.json"]
    )


@pytest.mark.parametrize(
    ("fault", "reason"), [("wrong", "layer 1's memory"), ("aborts", "SIGABRT")]
)
def test_auto_drops_a_faster_engine_that_fails_and_says_why(machine, tmp_path, fault, reason):
    setattr(machine, fault, ["plugin"])
    result = run("build", machine.bundle.folder, "-o", tmp_path, "--library", "rtx")
    assert Engine(tmp_path).attention == "native"
    assert "Candidates" in result.stdout
    assert "Plugin attention was dropped" in result.stderr
    assert reason in result.stderr


@pytest.mark.parametrize("attention", ["auto", "plugin", "native"])
def test_an_engine_that_fails_parity_is_never_written(machine, tmp_path, attention):
    machine.wrong = ["native", "plugin"]
    command = "build", machine.bundle.folder, "-o", tmp_path / "engine", "--library", "rtx"
    assert "no engine passed" in refusal(*command, "--attention", attention, status=1)
    assert not list(tmp_path.iterdir())


def test_an_engine_for_another_chip_is_not_verified_on_this_one(machine, tmp_path):
    result = build_engine(machine.bundle, tmp_path, sm=120)
    assert [(target.sm, target.gpu) for target in machine.targets] == [(120, None)]
    assert not result.trials
    assert not result.engine.verified
