"""A saved parity failure, and the `polygraphy run` command that goes with it."""

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("polygraphy", reason="Polygraphy is not installed")

from polygraphy.comparator import RunResults

from tests.bundles import tiny_bundle
from tests.cli.running import run
from tests.engine.engines import built, copy_of, needs_rtx
from tests.tiny import tiny_checkpoint
from txl_export import InputError, check_parity
from txl_export.parity.polygraphy_case import save_case
from txl_export.streams.registry import open_backend


def failure_of(checkpoint, backend=None, **options):
    bundle, _ = tiny_bundle()
    return check_parity(
        bundle, backend or open_backend(bundle, "onnxruntime"), checkpoint, **options
    ).failure


def execute(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)


def test_the_command_reproduces_a_wrong_result_from_a_memory_in_use(tmp_path):
    failure = failure_of(tiny_checkpoint(inclusive_window=True))
    assert all(memory.seen for memory in failure.memories())
    ended = execute(save_case(tiny_bundle()[0], failure, tmp_path / "the case"))
    assert ended.returncode == 1
    assert "Mismatched outputs: ['log_probs']" in ended.stdout


def test_the_command_passes_a_step_that_is_right(tmp_path):
    bundle, checkpoint = tiny_bundle()
    backend = open_backend(bundle, "onnxruntime")
    errors = [s.one_step for s in check_parity(bundle, backend, checkpoint).segments]
    first = max(errors[0].output, *errors[0].memory)
    # Rounding alone misses this tolerance, at some step after the first.
    failure = failure_of(checkpoint, backend, tolerance=first)
    assert failure.segment > 0
    ended = execute(save_case(bundle, failure, tmp_path))
    assert ended.returncode == 0, ended.stdout
    (reference,) = RunResults.load(str(tmp_path / "reference.json")).values()
    lengths = [step["log_probs"].shape[1] for step in reference]
    assert lengths == failure.lengths[failure.lengths > 0].tolist()


def test_parity_saves_the_case_and_prints_the_command(tmp_path):
    folder = tiny_bundle()[0].folder
    result = run("parity", folder, "--tolerance", 1e-12, "--save-failure", tmp_path, status=1)
    command = result.stderr.partition("To run the failing step again: ")[2]
    assert shlex.split(command)[:4] == ["polygraphy", "run", str(folder / "model.onnx"), "--onnxrt"]
    assert execute(command).returncode == 0


def test_eagers_memories_are_refused_for_a_graph_of_keys_and_values(tmp_path):
    from txl_export.backends.eager import EagerBackend

    bundle, checkpoint = tiny_bundle()
    eager = EagerBackend(checkpoint.model(), bundle.contract, 1)
    with pytest.raises(InputError, match="choose another backend"):
        save_case(bundle, failure_of(tiny_checkpoint(seed=1), eager), tmp_path)


@needs_rtx
def test_a_plugin_engines_case_registers_the_plugin_and_feeds_every_input(tmp_path):
    bundle, result = built("plugin")
    command = save_case(bundle, failure_of(tiny_checkpoint(seed=1)), tmp_path, result.engine.folder)
    for feed in runpy.run_path(str(tmp_path / "load_inputs.py"))["load_data"]():
        length = int(feed["lengths"][0, 0])
        wanted = {s.name: (s.sized(1, length), np.dtype(s.dtype)) for s in result.engine.inputs}
        assert {name: (array.shape, array.dtype) for name, array in feed.items()} == wanted
    # Running it takes a GPU. Polygraphy can still say what it would do.
    script = execute(f"{command} --gen-script -").stdout
    assert script.index("load_inputs.py") < script.index("Comparator.run")
    assert str(result.engine.file) in script


@needs_rtx
def test_no_command_is_printed_for_memories_that_polygraphy_would_bind_apart(tmp_path):
    bundle, result = built("plugin")
    old = copy_of(result.engine, tmp_path / "old", library="tensorrt", library_version="10.3.0")
    with pytest.raises(InputError, match="--no-in-place"):
        save_case(bundle, failure_of(tiny_checkpoint(seed=1)), tmp_path, old)
