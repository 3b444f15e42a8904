"""The scripts behind `make gpu-check`, as far as a CPU can take them."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import ROOT, Step, gaps_of, run_steps, steps
from tests.gpu.models import cases
from txl_export.cli import cli
from txl_export.workflows.doctor import Capability, Diagnosis

CAPABILITIES = {need for step in steps() for need in step.needs if need.startswith(("ba", "bu"))}


def machine(*working):
    capabilities = [
        Capability(name, name in working, "it is absent", "install it")
        for name in {"export", *CAPABILITIES}
    ]
    return Diagnosis({"python": "3"}, None, {"torch": "2", "tensorrt": None}, capabilities)


def test_without_a_gpu_the_report_says_why_nothing_ran(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "diagnose", lambda: machine("export"))
    assert gpu_check.main(["-o", str(tmp_path / "report.md")]) == 3
    report = (tmp_path / "report.md").read_text()
    assert report.count("| skipped: it is absent; install it |") == len(steps())


def test_torch_and_triton_are_enough_to_check_and_time_the_kernel_and_fused_cuda(monkeypatch):
    monkeypatch.setattr(gpu_check, "installed", lambda module: module in ("torch", "triton"))
    monkeypatch.setattr(gpu_check, "_run", lambda step, work: gpu_check.Outcome(step, "passed", ""))
    outcomes = run_steps(steps(), gaps_of(machine("backend eager-cuda", "backend fused-cuda")))
    ran = [outcome.step.command for outcome in outcomes if outcome.verdict == "passed"]
    assert ran == ["benchmarks.kernel_check", "benchmarks.kernel_speed", "benchmarks.fused_cuda"]
    assert ran == [step.command for step in gpu_check.quick_steps()]


_QUICK_MACHINE = """
import sys
from tests.simulator import SimulatedGpu
absent = "click google ml_dtypes onnx onnx_ir onnxruntime polygraphy rich safetensors tokenizers webencodings"
sys.modules.update(dict.fromkeys(absent.split()))
from benchmarks import fused_cuda, gpu_check, kernel_check, kernel_speed
from txl_export.backends.cuda.device import Device
from tests.gpu.attention_cases import CAUSAL, Case

kernel_speed.microseconds = lambda attend: 1.0
with SimulatedGpu(multiprocessors=4):
    assert kernel_check.main([Case(CAUSAL.spec, 2, [2], [400])]) == 0
    results = kernel_speed.measure(Device(), Case(CAUSAL.spec, 8, [8], [400]), "cpu", repeats=1)
    assert tuple(results) == kernel_speed.RIVALS
    assert all(0 < error < 5e-3 for _, error in results.values()), results
    sizes = {"d_model": 32, "n_heads": 2, "d_head": 16, "d_inner": 64, "n_layers": 1}
    lengths = {"segment_len": 8, "mem_len": 10, "clamp_len": 7, "same_length": True}
    config = fused_cuda.ModelConfig(vocab_size=50, cutoffs=(20,), **sizes, **lengths)
    for precision in sys.argv[1:]:
        error, misses = fused_cuda.check(config, precision, seeds=1)
        assert (0 < error < fused_cuda.TOLERANCES[precision], misses) == (True, 0), (error, misses)
    backend = fused_cuda.backend_of(fused_cuda.TransformerXL(config), precision)
    assert [body for _, body in fused_cuda.milliseconds(backend, 1, 1).values()] == [0.25] * 4
"""


def test_those_scripts_run_on_the_simulator_and_import_nothing_else():
    precisions = cases(["fp32"], ["fp16", "bf16", "int8", "int4"])
    environment = os.environ | {"TXL_LIBRARY": "absent"}
    command = [sys.executable, "-c", _QUICK_MACHINE, *precisions]
    assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def test_a_failure_is_reported_and_costs_only_the_steps_that_need_it(monkeypatch, tmp_path):
    planned = [
        Step("Broken", "json.tool {work}/absent", ()),
        Step("Dependent", "calendar 2019 1", ("Broken",)),
        Step("Apart", "calendar 2019 1", ("json",)),
    ]
    monkeypatch.setattr(gpu_check, "diagnose", machine)
    monkeypatch.setattr(gpu_check, "steps", lambda: planned)
    assert gpu_check.main(["-o", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert (
        '| Broken | FAILED |\n| Dependent | skipped: "Broken" failed |\n| Apart | passed' in report
    )
    assert "Exit status" in report
    assert "January 2019" in report


@pytest.mark.parametrize(("body", "status"), [("pytest.skip()", 1), ("pass", 0)])
def test_tests_that_all_skip_do_not_pass(monkeypatch, tmp_path, body, status):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): {body}")
    (step,) = (step for step in steps() if step.title == "GPU tests")
    moved = Step(step.title, step.command.replace("tests/gpu/check_real_gpu.py", str(tmp_path)), ())
    monkeypatch.setattr(gpu_check, "diagnose", machine)
    monkeypatch.setattr(gpu_check, "steps", lambda: [moved])
    assert gpu_check.main(["-o", str(tmp_path / "report.md")]) == status


def test_work_on_the_cpu_alone_does_not_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "diagnose", machine)
    monkeypatch.setattr(gpu_check, "steps", lambda: [Step("Export", "calendar", (), on_gpu=False)])
    assert gpu_check.main(["-o", str(tmp_path / "report.md"), "--sanitize"]) == 3
    assert "| fused-cuda, sanitized | skipped" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("step", [s for s in steps() if s.command.startswith("txl_export ")])
def test_the_command_line_takes_each_steps_options(step):
    _, name, *arguments = step.command.split()
    with cli.get_command(None, name).make_context(name, arguments) as context:
        assert not context.args
