"""The scripts behind `make gpu-check`, as far as a CPU can take them."""

import subprocess
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import ROOT, Step, gaps_of, run_steps, steps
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
    monkeypatch.setattr(gpu_check, "installed", lambda module: module == "triton")
    monkeypatch.setattr(gpu_check, "_run", lambda step, work: gpu_check.Outcome(step, "passed", ""))
    outcomes = run_steps(steps(), gaps_of(machine("backend eager-cuda", "backend fused-cuda")))
    ran = [outcome.step.command for outcome in outcomes if outcome.verdict == "passed"]
    assert ran == ["benchmarks.kernel_check", "benchmarks.kernel_speed", "benchmarks.fused_cuda"]
    assert ran == [step.command for step in gpu_check.quick_steps()]


def test_those_scripts_import_nothing_else():
    pytest.importorskip("triton", reason="Triton is not installed")
    absent = "click google onnx onnx_ir onnxruntime polygraphy pytest rich safetensors tokenizers"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "import benchmarks.gpu_check, benchmarks.kernel_check, benchmarks.kernel_speed\n"
        "import benchmarks.fused_cuda; benchmarks.gpu_check.diagnose()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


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
    (tmp_path / "test_it.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test_it(): {body}")
    (step,) = (step for step in steps() if step.title == "GPU tests")
    moved = Step(step.title, step.command.replace("tests/gpu", str(tmp_path)), ())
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


def test_the_kernel_scripts_run_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed")
    from benchmarks import kernel_check, kernel_speed
    from benchmarks.kernel_cases import small_geometry
    from tests.plugin.interpreter import interpreted

    monkeypatch.setattr(kernel_speed, "microseconds", lambda attend: 1.0)
    shape = small_geometry(mem_len=20, clamp_len=9, same_length=True)
    with interpreted():
        kernel_check.check_case(1, "fp32", "cpu")
        results = kernel_speed.measure(shape, 2, 8, 108, "cpu")
    assert tuple(results) == kernel_speed.RIVALS
    assert all(0 < error < 5e-3 for _, error in results.values())


def test_the_fused_cuda_script_runs_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed")
    from benchmarks import fused_cuda
    from tests.plugin.torch_stand_in import torch_stand_in
    from tests.tiny import tiny_checkpoint, tiny_config

    sizes = {"n_layers": 1, "n_heads": 1, "mem_len": 5}
    monkeypatch.setattr(fused_cuda, "RULES", fused_cuda.RULES[:1])
    with torch_stand_in():
        error, misses = fused_cuda.check(tiny_config(cutoffs=(20,), **sizes), "fp32", seeds=1)
        times = fused_cuda.milliseconds(
            fused_cuda.backend_of(tiny_checkpoint(**sizes).model(), "fp16"), 1, 1
        )
    assert (0 < error < 1e-4, misses) == (True, 0)
    assert [body for _, body in times.values()] == [0.25] * 4
