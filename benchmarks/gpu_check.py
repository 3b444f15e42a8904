"""Runs every check and timing that this machine's GPU and libraries allow, into one report.

python -m benchmarks.gpu_check [--quick] [--sanitize] [-o REPORT.md]

Exit status: 0 if all that ran passed, 1 if anything failed, 3 if nothing could use a GPU.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from txl_export.optional import installed
from txl_export.workflows.doctor import Diagnosis, diagnose

ROOT = Path(__file__).parents[1]
WORKLOAD = "wt103-base"
_SECONDS_FOR_A_STEP = 3600
_LINES_KEPT = 150
_SANITIZER = "compute-sanitizer"
_TEST_RESULTS = "{work}/tests.xml"


@dataclass(frozen=True)
class Step:
    title: str
    command: str  # what follows `python -m`; {work} is a scratch folder
    needs: tuple[str, ...]  # the doctor's capabilities, modules, or earlier steps' titles
    on_gpu: bool = True
    under: str = ""  # a program that runs Python


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str  # "passed", "FAILED" or "skipped"
    detail: str


def quick_steps() -> list[Step]:
    """Returns those that need only torch, Triton and NumPy. PyTorch brings cuda-bindings."""
    needs = "backend fused-cuda", "torch"
    return [
        Step("Kernel against float64", "benchmarks.kernel_check", needs),
        Step(
            "Kernel against eager and SDPA",
            "benchmarks.kernel_speed",
            (*needs, "backend eager-cuda"),
        ),
        Step("fused-cuda against the reference, and its speed", "benchmarks.fused_cuda", needs),
    ]


def sanitizer_steps() -> list[Step]:
    needs, under = ("backend fused-cuda", _SANITIZER), f"{_SANITIZER} --error-exitcode 9"
    return [
        Step("Kernel, sanitized", "benchmarks.kernel_check", needs, under=under),
        Step("fused-cuda, sanitized", "benchmarks.fused_cuda --no-timing", needs, under=under),
    ]


def steps() -> list[Step]:
    export, tests = (
        f"Export {WORKLOAD} in fp16",
        f"pytest -q tests/gpu/check_real_gpu.py --junitxml {_TEST_RESULTS}",
    )
    bench = "txl_export bench {work}/bundle --batch 1,32 --steps 200 --no-cold-start"
    planned = [
        *quick_steps(),
        Step("GPU tests", tests, ("a GPU", "export", "pytest", "hypothesis")),
        Step(
            export,
            f"txl_export export {WORKLOAD} -o {{work}}/bundle --precision fp16",
            ("a GPU", "export", "click"),
            on_gpu=False,
        ),
    ]
    for kind in ("native", "plugin"):
        build, engine = f"Build with {kind} attention", f"{{work}}/{kind}"
        command = f"txl_export build {{work}}/bundle -o {engine} --attention {kind} --max-batch 32"
        planned += [
            Step(build, command, ("backend tensorrt", f"build, {kind} attention", export)),
            Step(
                f"Time {kind} attention",
                f"{bench} --engine {engine}",
                (build, "backend eager-cuda"),
            ),
        ]
    for name in ("onnxruntime-cuda", "onnxruntime-tensorrt"):
        needs = f"backend {name}", "backend eager-cuda", export
        planned.append(Step(f"Time {name}", f"{bench} --backend {name}", needs))
    return planned


def gaps_of(diagnosis: Diagnosis) -> dict[str, str | None]:
    """Returns why each capability is missing, or None where it works."""
    gaps = {c.name: None if c.works else f"{c.problem}; {c.remedy}" for c in diagnosis.capabilities}
    gaps[_SANITIZER] = (
        None
        if shutil.which(_SANITIZER)
        else f"{_SANITIZER} is not on PATH; it comes with the CUDA toolkit"
    )
    return gaps | {"a GPU": None if diagnosis.gpu else gaps["backend eager-cuda"]}


def run_steps(planned: Sequence[Step], known: Mapping[str, str | None]) -> list[Outcome]:
    """Runs each in a process of its own, so that a crash costs only that step and those that need it."""
    gaps, outcomes = dict(known), []
    with tempfile.TemporaryDirectory(prefix="txl-gpu-check-") as work:
        for step in planned:
            for module in set(step.needs) - set(gaps):
                absent = f"{module} is not installed; pip install {module}"
                gaps[module] = None if installed(module) else absent
            gap = next(filter(None, map(gaps.get, step.needs)), None)
            print(f"{step.title}: ", end="", file=sys.stderr, flush=True)
            outcome = Outcome(step, "skipped", gap) if gap else _run(step, work)
            print(outcome.verdict, file=sys.stderr)
            gaps[step.title] = f'"{step.title}" failed' if outcome.verdict == "FAILED" else gap
            outcomes.append(outcome)
    return outcomes


def _run(step: Step, work: str) -> Outcome:
    words = (word.format(work=work) for word in step.command.split())
    command = [*step.under.split(), sys.executable, "-m", *words]
    try:
        ended = subprocess.run(
            command,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_A_STEP,
        )
    except subprocess.TimeoutExpired:
        return Outcome(step, "FAILED", f"It didn't end in {_SECONDS_FOR_A_STEP} seconds.")
    lines = ended.stdout.splitlines()[-_LINES_KEPT:]
    if ended.returncode:
        return Outcome(step, "FAILED", "\n".join([*lines, f"Exit status {ended.returncode}"]))
    if _TEST_RESULTS in step.command and not _any_test_ran(_TEST_RESULTS.format(work=work)):
        return Outcome(
            step, "FAILED", "\n".join([*lines, "There is a GPU, and every test skipped."])
        )
    return Outcome(step, "passed", "\n".join(lines))


def _any_test_ran(results: str) -> bool:
    return any(case.find("skipped") is None for case in ElementTree.parse(results).iter("testcase"))


def report_of(diagnosis: Diagnosis, outcomes: Sequence[Outcome]) -> str:
    facts = diagnosis.system | (diagnosis.gpu or {}) | diagnosis.packages
    lines = ["# GPU check", "", ", ".join(f"{k} {v}" for k, v in facts.items() if v), ""]
    lines += ["| Step | Result |", "|---|---|"]
    for outcome in outcomes:
        reason = f": {outcome.detail}" if outcome.verdict == "skipped" else ""
        lines.append(f"| {outcome.step.title} | {outcome.verdict}{reason} |")
    for outcome in outcomes:
        if outcome.verdict != "skipped":
            command = " ".join(
                [
                    "$",
                    *outcome.step.under.split(),
                    "python -m",
                    outcome.step.command.format(work="WORK"),
                ]
            )
            lines += ["", f"## {outcome.step.title}", "", "```", command, outcome.detail, "```"]
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu-check.md"))
    parser.add_argument(
        "--quick", action="store_true", help="only what needs just torch, Triton and NumPy"
    )
    parser.add_argument("--sanitize", action="store_true", help=f"check under {_SANITIZER} too")
    options = parser.parse_args(arguments)
    output, planned = options.output, quick_steps() if options.quick else steps()
    try:  # now, and not after an hour of work
        output.parent.mkdir(parents=True, exist_ok=True)
        output.touch()
    except OSError as error:
        parser.error(f"can't write {output}: {error.strerror}; choose another place with -o")
    diagnosis = diagnose()
    outcomes = run_steps(planned + sanitizer_steps() * options.sanitize, gaps_of(diagnosis))
    output.write_text(report_of(diagnosis, outcomes), encoding="utf-8")
    print(f"Wrote {output}")
    if any(outcome.verdict == "FAILED" for outcome in outcomes):
        return 1
    return 0 if any(o.verdict == "passed" and o.step.on_gpu for o in outcomes) else 3


if __name__ == "__main__":
    sys.exit(main())
