"""C programs on the library: the example here, and the kernels on other CPUs under QEMU."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.bundles import demo_bundle, scratch_folder
from tests.cli.running import ENVIRONMENT
from tests.fused.running import (
    ROUNDING,
    SHAPES,
    fused_states,
    long_stream,
    relative_error,
    shaped,
    truth,
)
from tests.install.prerequisites import missing
from txl_export import Sampler, load
from txl_export.backends.cpu import compiler

ROOT = Path(__file__).parents[2]
ARM = f"aarch64-linux-gnu.{compiler.OLDEST_GLIBC}"
ARM_SYSTEM = Path("/usr/aarch64-linux-gnu")
STRICT = ["-Wall", "-Wextra", "-Werror"]


@functools.cache
def program(source, target=None):
    folder, library = scratch_folder(), compiler.LIBRARY
    if target:
        library = compiler.compile_library(
            folder / library.name, target, flags=["-O2", "-g0", "-Werror"]
        )
    command = [
        *compiler.ZIG,
        "cc",
        "-target",
        target or compiler.host_target(),
        "-std=c99",
        "-O2",
        *STRICT,
    ]
    paths = [
        f"-I{compiler.HEADER.parent}",
        library,
        f"-Wl,-rpath,{library.parent}",
        "-o",
        folder / "program",
    ]
    subprocess.run([*command, ROOT / source, *paths], check=True)
    return folder / "program"


def example(*arguments):
    command = [program("examples/c/generate.c"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_example_gives_what_python_gives(precision):
    model, prompt = load(demo_bundle(precision)), "Prince Andrew looked at the stranger. " * 3
    report, texts = example(model.bundle.folder, prompt, 60).stdout.split("\n", 1)
    assert float(report.split()[0]) == pytest.approx(model.score(prompt).nll, abs=1e-5)
    assert texts == 2 * ("".join(model.generate(prompt, 60, Sampler(temperature=0))) + "\n")


def test_the_example_reports_an_error(tmp_path):
    ended = example(tmp_path, "text", 1)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert "fused.bin: No such file" in ended.stderr
    assert "ids are the bytes" in example(shaped("odd")[0].folder, "text", 1).stderr


def test_the_manuals_commands_build_and_run_it(tmp_path):
    if not shutil.which("cc"):
        missing("there is no C compiler named cc")
    (script,) = re.findall(r"```sh\n(TXL=.*?)```", (ROOT / "docs/cpu.md").read_text(), re.DOTALL)
    shutil.copytree(demo_bundle("int8").folder, tmp_path / "out/device")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=ENVIRONMENT | path)
    assert b"nats a token" in output


def emulated(cpu, *arguments, steps=b""):
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        pytest.skip("other CPUs are emulated from Linux on x86-64")
    if not (shutil.which("qemu-aarch64") and ARM_SYSTEM.exists()):
        missing("QEMU is absent; install Debian's qemu-user and libc6-arm64-cross")
    if cpu.startswith("cortex"):
        command = [
            "qemu-aarch64",
            "-L",
            ARM_SYSTEM,
            "-cpu",
            cpu,
            program("tests/fused/driver.c", ARM),
        ]
    else:
        command = ["qemu-x86_64", "-cpu", cpu, program("tests/fused/driver.c")]
    return subprocess.run(
        [*command, *arguments], input=steps, capture_output=True, check=True, timeout=300
    )


def states_on(cpu, instruction_set, shape, precision, memory, threads=1):
    """Hidden states, once the losses that follow from them are checked."""
    bundle, checkpoint = shaped(shape, precision)
    pieces, contract = long_stream(bundle.contract), bundle.contract
    targets = [
        np.arange(len(inputs)) * 97 % max(1, contract.config.vocab_size) for inputs, _ in pieces
    ]
    steps = b"".join(
        np.asarray(part).tobytes()
        for (inputs, types), wanted in zip(pieces, targets, strict=True)
        for part in (len(inputs), inputs, 0 * wanted if types is None else types, wanted)
    )
    arguments = bundle.folder, instruction_set, memory, str(threads)
    results, states = np.frombuffer(emulated(cpu, *arguments, steps=steps).stdout, np.float32), []
    for wanted in targets:
        hidden, results = np.split(results, [len(wanted) * contract.hidden_width])
        states.append(hidden.reshape(len(wanted), -1))
        if contract.output == "log_probs":
            losses, results = np.split(results, [len(wanted)])
            exact = checkpoint.model().softmax.nll(torch.tensor(states[-1]), torch.tensor(wanted))
            np.testing.assert_allclose(losses, exact, atol=1e-4 if precision == "fp32" else 0.1)
    assert not len(results)
    return np.concatenate(states)


CPUS = {
    "cortex-a53": ["neon", "portable"],
    "cortex-a76": ["neon_dot", "neon", "portable"],
    "Haswell": ["avx2", "portable"],
    "qemu64": ["portable"],
}


@pytest.mark.parametrize("cpu", CPUS)
def test_each_cpu_is_offered_only_what_it_can_run(cpu):
    offered = [
        line for line in emulated(cpu).stderr.decode().split("\n") if line and "qemu" not in line
    ]
    assert offered == CPUS[cpu]
    got = states_on(cpu, offered[0], "odd", "int4", "int8", threads=5)
    bundle = shaped("odd", "int4")[0]
    twin = fused_states(bundle, long_stream(bundle.contract), 1, "int8", "portable")
    assert relative_error(got, twin) < ROUNDING["int8"]


@pytest.mark.parametrize("shape", SHAPES)
def test_arm_follows_the_reference(shape):
    for memory in ROUNDING if shape in ("odd", "xlnet") else ["fp32"]:
        got = states_on("cortex-a53", "neon", shape, "fp32", memory)
        assert relative_error(got, truth(shape)) < ROUNDING[memory], memory


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_arm_follows_the_portable_twin(cpu, precision):
    bundle = shaped("odd", precision)[0]
    twin = fused_states(bundle, long_stream(bundle.contract), 1, "fp32", "portable")
    got = states_on(cpu, CPUS[cpu][0], "odd", precision, "fp32")
    assert relative_error(got, twin) < ROUNDING.get(precision, ROUNDING["int8"])
    assert np.median(np.abs(got - twin).max(axis=1)) / twin.std() < 1e-3
