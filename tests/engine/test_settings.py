"""Profiles, the choice of builder, and the timing cache's place. None of it builds."""

import json
from types import SimpleNamespace

import pytest

from tests.gpu.models import bundle_of
from tests.tiny import tiny_config
from txl_export import InputError, UnavailableError
from txl_export.backends.cuda import compiler
from txl_export.backends.cuda.attention import why_no_attention
from txl_export.bundle import Contract
from txl_export.tensorrt import target
from txl_export.tensorrt.manifest import Shapes
from txl_export.tensorrt.profiles import BuildProfile, load_profile, profile_names
from txl_export.tensorrt.target import Target, choose_attentions, choose_target
from txl_export.workflows import build

CONTRACT = Contract(tiny_config(), 8)
SAVED = {"description": "Für Jetson", "opt_batch": 2, "max_batch": 4, "one_token_profile": False}


def test_every_shipped_profile_loads():
    batches = {name: load_profile(name).shapes(CONTRACT)[0].max_batch for name in profile_names()}
    assert batches == {"datacenter": 64, "default": 8, "jetson": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_profile_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "my profile.json"
    path.write_text(json.dumps(SAVED, indent=2, ensure_ascii=False), encoding, newline=newline)
    assert load_profile(path) == BuildProfile(**SAVED)
    assert load_profile(path).shapes(CONTRACT) == [Shapes(2, 4, 6, 8)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"max_bach": 4}', "unknown key 'max_bach'; use only description, opt_batch, max_batch"),
        ('{"opt_batch": 9}', "over max_batch of 8"),
        ('{"max_batch": "4"}', "max_batch is"),
        ('{"max_batch": null}', "max_batch is"),
        ('{"max_batch": true}', "max_batch is"),
        ('{"optimization_level": 6}', "optimization_level is"),
        ('{"one_token_profile": "no"}', "give true or false"),
        ("[]", "not a JSON object"),
        ("", "not valid JSON"),
    ],
)
def test_a_bad_profile_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.json.*{cause}"):
        load_profile(tmp_path / "bad.json")


def test_an_unknown_profile_lists_the_known_ones():
    with pytest.raises(InputError, match="one of datacenter, default, jetson"):
        load_profile("laptop")


@pytest.mark.parametrize(
    ("flags", "batches"),
    [({"max_batch": 4}, (4, 4)), ({"opt_batch": 100}, (100, 100)), ({"opt_batch": None}, (32, 64))],
)
def test_one_batch_flag_moves_the_other_size_out_of_its_way(flags, batches):
    profile = load_profile("datacenter", **flags)
    assert (profile.opt_batch, profile.max_batch) == batches


def test_a_tensor_too_large_for_tensorrt_gives_the_batch_that_fits():
    contract = Contract(tiny_config(vocab_size=267_735), 128)
    with pytest.raises(InputError, match=r"log_probs would pass .* --max-batch 62 or less"):
        load_profile("datacenter").shapes(contract)


@pytest.fixture
def machine(monkeypatch):
    def describe(gpu_sm, *modules):
        gpu = gpu_sm and SimpleNamespace(name="A GPU", sm=gpu_sm, cuda_version=(13, 0))
        monkeypatch.setattr(target, "find_gpu", lambda: gpu)
        monkeypatch.setattr(target, "installed_libraries", lambda: modules)
        monkeypatch.setattr(target, "installed", lambda module: module in modules)
        monkeypatch.setattr(compiler, "installed", lambda module: module in modules)

    return describe


@pytest.mark.parametrize(
    ("gpu_sm", "libraries", "sm", "chosen"),
    [
        (86, ["tensorrt", "tensorrt_rtx"], None, Target("tensorrt", 86, "A GPU")),
        (86, ["tensorrt_rtx"], 86, Target("tensorrt_rtx", 86, "A GPU")),
        (86, ["tensorrt", "tensorrt_rtx"], 89, Target("tensorrt_rtx", 89, None)),
        (None, ["tensorrt", "tensorrt_rtx"], None, Target("tensorrt_rtx", None, None)),
    ],
)
def test_tensorrt_builds_for_this_gpu_and_rtx_for_any_other(machine, gpu_sm, libraries, sm, chosen):
    machine(gpu_sm, "polygraphy", *libraries)
    assert choose_target(None, sm) == chosen


@pytest.mark.parametrize(("gpu_sm", "package"), [(86, "'tensorrt<11'"), (None, "tensorrt-rtx")])
def test_a_missing_builder_names_the_packages(machine, gpu_sm, package):
    machine(gpu_sm)
    assert not target.builder_installed()
    with pytest.raises(UnavailableError, match=f"run: pip install {package}$"):
        choose_target(None, None)


@pytest.mark.parametrize("sm", [87, 90, 100])
def test_a_chip_that_rtx_lacks_is_left_to_tensorrt(machine, sm):
    machine(sm, "polygraphy", "tensorrt_rtx")
    with pytest.raises(UnavailableError, match="needs TensorRT; run"):
        choose_target(None, None)
    with pytest.raises(InputError, match="give --library tensorrt"):
        choose_target("rtx", None)
    machine(None, "polygraphy", "tensorrt_rtx")
    with pytest.raises(InputError, match=f"doesn't build for SM {sm}.*on that GPU"):
        choose_target(None, sm)


def test_a_profile_for_another_chip_does_not_build_for_this_one(machine, tmp_path):
    machine(86, "polygraphy", "tensorrt", "tensorrt_rtx")
    with pytest.raises(InputError, match="doesn't build for SM 87"):
        build.build_engine(bundle_of(), tmp_path, profile="jetson")


def test_heads_that_the_kernel_cannot_take_leave_auto_native_and_refuse_the_plugin():
    turing = Target("tensorrt", 75, "T4")
    assert choose_attentions("auto", "fp16", turing, why_no_attention(80, 75))[0] == ["native"]
    with pytest.raises(
        InputError, match="up to 64 wide on this chip, not 80; give --attention native"
    ):
        choose_attentions("plugin", "fp16", turing, why_no_attention(80, 75))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
def test_rtx_has_only_fp16_on_turing(precision):
    with pytest.raises(InputError, match="export with --precision fp16"):
        choose_attentions("auto", precision, Target("tensorrt_rtx", 75, None), None)


def test_without_triton_auto_is_native_and_plugin_is_refused(machine):
    machine(86, "tensorrt", "polygraphy")
    here = choose_target(None, None)
    note = "Attention is native: compiling our kernels needs Triton."
    assert choose_attentions("auto", "fp32", here, why_no_attention(64, 86)) == (["native"], [note])
    with pytest.raises(UnavailableError, match="pip install triton"):
        choose_attentions("plugin", "fp32", here, why_no_attention(64, 86))


def test_each_version_and_gpu_has_its_own_timing_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "require", lambda *_: SimpleNamespace(__version__="10.3.0"))
    here = Target("tensorrt", 87, "Orin (nvgpu)/0")
    default = tmp_path / "cache" / "txl-export" / "10.3.0-Orin-nvgpu-0.timing"
    assert build._timing_cache(here, None) == default
    assert (
        build._timing_cache(here, tmp_path / "new" / "my.timing") == tmp_path / "new" / "my.timing"
    )
    (tmp_path / "folder.timing").mkdir()
    with pytest.raises(InputError, match="can't write the timing cache"):
        build._timing_cache(here, tmp_path / "folder.timing")
