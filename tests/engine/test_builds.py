"""Real TensorRT-RTX builds, which need no GPU."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.running import refusal, run
from tests.engine import children
from tests.engine.engines import built, copy_of, needs_rtx
from tests.gpu.models import bundle_of
from txl_export import BuildProfile, CheckError, InputError, UnavailableError, build_engine
from txl_export.bundle.manifest import write_sealed
from txl_export.tensorrt.manifest import FORMAT, Engine, Shapes
from txl_export.workflows import build

pytestmark = needs_rtx
ONE_PROFILE = BuildProfile(one_token_profile=False)


def test_a_native_engine_says_what_it_takes_and_that_it_is_not_verified():
    bundle, result = built()
    engine = Engine(result.engine.file)
    manifest = engine.manifest
    assert sorted(path.name for path in engine.folder.iterdir()) == [
        "body.engine",
        "engine.json",
        "kernels.bin",
        "model.engine",
    ]
    assert (manifest.attention, manifest.plugin_layers, manifest.sm) == ("native", 0, 86)
    assert manifest.profiles == [Shapes(1, 8, 6, 8), Shapes(1, 8, 1, 1)]
    assert not manifest.verified
    assert not manifest.needs_python
    assert manifest.verification.startswith("not verified")
    assert manifest.verification.endswith(f"parity {bundle.folder} --engine {engine.folder}")
    plan = engine.file.read_bytes()
    assert all(spec.name.encode() in plan for spec in engine.inputs + engine.outputs)
    assert b"RelativeAttention" not in plan


def test_a_body_alone_has_no_whole_engine_to_give(tmp_path):
    engine = build_engine(bundle_of("vectors"), tmp_path, parts="body", profile=ONE_PROFILE).engine
    assert (list(engine.files), engine.inputs) == (["body.engine", "kernels.bin"], [])
    with pytest.raises(InputError, match="--parts whole"):
        engine.whole_file()


def test_auto_without_a_gpu_builds_native_and_prints_the_command_that_verifies_it(tmp_path):
    bundle, output = bundle_of(), tmp_path / "my engine é"
    result = run("build", bundle.folder, "-o", output, "--max-batch", 1, "--parts", "whole")
    assert "not verified" in result.stdout
    assert f"txl-export parity {bundle.folder} --engine '{output}'" in result.stdout
    assert "Attention is native: choosing the plugin takes a timing" in result.stderr
    assert "batches up to 2, which parity needs" in result.stderr
    assert (Engine(output).manifest.sm, Engine(output).max_batch) == (None, 2)


def test_json_counts_the_plugin_layers_and_force_replaces_an_engine(tmp_path):
    bundle, old = built()
    copy_of(old.engine, tmp_path)
    arguments = "build", bundle.folder, "-o", tmp_path, "--attention", "plugin", "--sm", 86
    assert "give --force" in refusal(*arguments)
    document = json.loads(run(*arguments, "--force", "--json", "--parts", "whole").stdout)
    assert (document["plugin_layers"], document["verified"]) == (2, False)
    assert document["verify_command"] in document["verification"]
    assert Engine(tmp_path).attention == "plugin"


def test_the_plugin_is_refused_for_hidden_memories(tmp_path):
    command = "build", bundle_of("hidden memory").folder, "-o", tmp_path / "engine"
    assert "has --memory hidden; give --attention native" in refusal(
        *command, "--attention", "plugin"
    )


def test_force_spares_a_folder_with_other_files(tmp_path):
    bundle, old = built()
    copy_of(old.engine, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for folder in (tmp_path, bundle.folder):
        assert "even --force" in refusal("build", bundle.folder, "-o", folder, "--force")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_without_triton_only_the_whole_engine_is_built_and_progress_is_reported(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("txl_export.backends.cuda.compiler.installed", lambda module: False)
    stages, folder = [], str(bundle_of("plain", "fp16").folder)
    result = build_engine(
        folder, tmp_path, sm=75, profile=ONE_PROFILE, progress=lambda *stage: stages.append(stage)
    )
    assert (list(result.engine.files), result.engine.manifest.sm) == (["model.engine"], 75)
    assert result.notes == [
        "Attention is native: compiling our kernels needs Triton.",
        "Only the whole engine was built: compiling our kernels needs Triton.",
    ]
    assert stages[0] == ("native attention: parsing", 0, 1)
    assert len(stages) > 1


@pytest.mark.parametrize(
    ("model", "precision", "arguments", "status", "cause"),
    [
        ("plain", "bf16", "--sm 75", 2, "no bf16 arithmetic"),
        ("plain", "fp32", "--profile jetson", 2, "doesn't build for SM 87"),
        ("plain", "fp32", "--sm 8", 2, "sm is 8"),
        ("plain", "fp32", "--sm 73", 2, "doesn't build for SM 73; give one of 75, 80"),
        ("plain", "fp32", "--opt-length 9", 2, "over the maximum of 8"),
        ("plain", "fp32", "--timing-cache my.timing", 2, "drop --timing-cache"),
        ("plain", "fp32", "--timing-cache notes.txt", 2, "would replace notes.txt"),
        ("plain", "fp32", "--max-length 9", 2, "export it with --max-segment-len"),
        ("plain", "fp32", "--sm 75", 2, "export with --precision fp16"),
        ("plain", "fp32", "--library tensorrt", 3, "builds only for the GPU that it runs on"),
        ("hidden memory", "int8", "--sm 86", 2, "export with --memory kv"),
        ("hidden memory", "int4", "--sm 86", 2, "export with --memory kv"),
        ("xlnet", "fp16", "--sm 75", 2, "dense layers always stay in fp32"),
        ("agent", "fp16", "--sm 75", 2, "dense layers always stay in fp32"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, model, precision, arguments, status, cause):
    command = "build", bundle_of(model, precision).folder, "-o", tmp_path / "engine"
    assert cause in refusal(*command, *arguments.split(), status=status)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("child", "attention", "failure", "message"),
    [
        (children.leave_the_plugin_out, "plugin", CheckError, "made 0 plugin layers, not 2"),
        (children.mismatch_the_profile, "native", InputError, "profile doesn't fit the graph"),
        (children.abort, "native", UnavailableError, r"on SIGABRT \(out of tactics\)"),
        (children.corrupt_the_graph, "native", UnavailableError, "can't parse this graph"),
    ],
)
def test_a_build_that_goes_wrong_says_why_and_leaves_nothing(
    tmp_path, monkeypatch, child, attention, failure, message
):
    monkeypatch.setattr(build, "run_build", child)
    with pytest.raises(failure, match=message):
        build_engine(
            bundle_of(), tmp_path / "engine", attention=attention, sm=86, profile=ONE_PROFILE
        )
    assert not list(tmp_path.iterdir())


_BUILD_AND_WAIT = """
import sys
from tests.engine import children
from txl_export.workflows import build
build.run_build = children.write_half_and_wait
build.build_engine(*sys.argv[1:], force=True, progress=lambda *stage: print(flush=True))
"""


def test_a_killed_build_leaves_the_old_engine_and_no_builder(tmp_path):
    bundle, old = built()
    output = copy_of(old.engine, tmp_path / "engine").folder
    command = [sys.executable, "-c", _BUILD_AND_WAIT, bundle.folder, output]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline()
        (builder,) = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    # Where nothing reaps orphans, an ended builder stays a zombie.
    for _ in range(300):
        if not psutil.wait_procs([builder], 0.1)[1] or builder.status() == psutil.STATUS_ZOMBIE:
            break
    else:
        pytest.fail("the builder outlived its parent")
    assert Engine(output).file.read_bytes() == old.engine.file.read_bytes()


def test_tensorrts_own_path_saves_a_timing_cache_and_loads_it(tmp_path):
    """TensorRT doesn't build without a GPU, so TensorRT-RTX plays its part."""
    from txl_export.tensorrt.builder import BuildJob
    from txl_export.tensorrt.libraries import run_isolated
    from txl_export.tensorrt.target import Target

    cache, target = tmp_path / "timings", Target("tensorrt", 86, "A GPU")
    job = BuildJob(bundle_of(), tmp_path, target, "native", ONE_PROFILE, cache)
    loaded = run_isolated("tensorrt_rtx", children.build_twice_as_tensorrt, job, progress=print)
    assert loaded == [None, str(cache)]
    assert cache.stat().st_size
    assert Engine(tmp_path).manifest.library == "tensorrt"


def test_inspect_describes_an_engine_by_its_folder_or_either_file():
    engine = built("plugin")[1].engine
    for path in (engine.folder, engine.file, engine.folder / "engine.json"):
        document = json.loads(run("inspect", path, "--json").stdout)
        assert (document["kind"], document["plugin_layers"]) == ("engine", 2)
    text = run("inspect", engine.folder).stdout
    assert "not verified" in text
    assert "mem_k_00 ... mem_v_01" in text


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.engine", lambda data: data[:-1], "truncated"),
        ("model.engine", lambda data: data[::-1], "checksum differs"),
        ("engine.json", lambda data: data[:100], "not valid JSON"),
        ("engine.json", lambda data: data.replace(b"false", b"true"), "engine.json"),
    ],
)
def test_a_damaged_engine_is_named_before_any_gpu_is_needed(tmp_path, name, damage, cause):
    bundle, result = built()
    copy_of(result.engine, tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert cause in refusal("parity", bundle.folder, "--engine", tmp_path)
    assert cause in refusal("inspect", tmp_path)


def test_an_engine_needs_its_own_bundle_and_a_gpu(tmp_path):
    bundle, result = built()
    other, engine = bundle_of("plain", "fp16"), result.engine.folder
    assert "built from another bundle" in refusal("parity", other.folder, "--engine", engine)
    assert "is not an engine" in refusal("parity", bundle.folder, "--engine", tmp_path)
    line = refusal("parity", bundle.folder, "--engine", engine, status=3)
    assert "NVIDIA driver" in line or "NO_DEVICE" in line


def test_an_engine_of_an_earlier_release_is_refused_with_the_command_that_rebuilds_it(tmp_path):
    bundle, result = built()
    copy_of(result.engine, tmp_path)
    content = json.loads((tmp_path / "engine.json").read_text())
    write_sealed(tmp_path / "engine.json", FORMAT, 2, {k: content[k] for k in ("engine", "files")})
    line = refusal("parity", bundle.folder, "--engine", tmp_path)
    assert "earlier release; build it again: txl-export build BUNDLE -o DIR --force" in line
    assert Engine.is_engine(tmp_path)  # so that --force may replace it
