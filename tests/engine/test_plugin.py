"""Both forms of the plugin run the kernels that a really built engine carries, on the simulator."""

import itertools
from dataclasses import replace

import pytest

from benchmarks.kernel_cases import Case, run
from tests.engine.engines import built, needs_rtx
from tests.engine.hosts import cpp_plugin
from tests.engine.runtime import programs_in, python_plugin, trt
from tests.gpu.attention_cases import CAUSAL, OUTRIGHT, WAYS, check, shortened
from tests.gpu.models import cases
from tests.simulator import SimulatedGpu
from txl_export.backends.cuda.attention import MAGIC, Program
from txl_export.backends.cuda.device import Device
from txl_export.bundle.operator import AttentionSpec
from txl_export.tensorrt import plugin
from txl_export.tensorrt.libraries import RTX_CHIPS

pytestmark = needs_rtx
FORMS = {"python": python_plugin, "c++": cpp_plugin}
either_form = pytest.mark.parametrize("form", FORMS)


def case_in(model, precision, sm):
    """Returns a whole engine's program, and a case for it whose rings wrap."""
    bundle, result = built("plugin", model, precision, sm)
    found, spec = programs_in(result.engine.file.read_bytes()), AttentionSpec.of(bundle.contract)
    assert (len(set(found)), len(found) >= bundle.contract.config.n_layers) == (1, True)
    if bundle.contract.states:
        return found[0], Case(spec, 8, [8, 3, 0], [spec.capacity - 4, 5, 77], distances=8)
    spec = replace(spec, capacity=0, mem_len=0, key_mask=True, sees_itself=True)
    return found[0], Case(spec, 40, [40, 9], distances=5)


_QUICK = [("plain", "fp32", 86), ("xlnet without memory", "fp32", 86)]
_ALL = itertools.product(("heads of 41", "xlnet", "xlnet without memory"), ["fp16"], RTX_CHIPS)
_EVERY = [(m, p, sm) for m, p, sm in _ALL if sm > 75 or "xlnet" not in m]  # its head is in fp32


@either_form
@pytest.mark.parametrize(("model", "precision", "sm"), cases(_QUICK, _EVERY))
def test_an_engines_own_bytes_match_the_formula(form, model, precision, sm):
    packed, case = case_in(model, precision, sm)
    for multiprocessors in WAYS.values():
        gpu = check(case, sm, multiprocessors, Program.unpack(packed), FORMS[form](packed))
        assert (len(gpu.launches), gpu.waits) == (1, len(case.spec.outputs))  # to fetch each output


@pytest.mark.parametrize(
    ("case", "multiprocessors", "in_place"),
    [(shortened(CAUSAL, 20), 1, False), (shortened(CAUSAL, 1), 20, True), (OUTRIGHT, 200, True)],
)
def test_both_forms_make_the_same_launches_and_load_once_for_all_layers(
    case, multiprocessors, in_place
):
    packed = Program.compile(case.spec, 80).pack()
    python, cpp = (
        check(case, 80, multiprocessors, enqueue=form(packed), in_place=in_place)
        for form in FORMS.values()
    )
    assert python.launches == cpp.launches
    assert python.bytes == cpp.bytes
    assert (cpp.images, cpp.calls["cuModuleUnload"]) == (["cubin", "ptx"] * 2, 2)


@either_form
def test_a_kernel_with_much_shared_memory_asks_for_it(form):
    program = Program.compile(CAUSAL.spec, 80)
    program = replace(program, narrow=replace(program.narrow, shared_bytes=90_000))
    check(shortened(CAUSAL, 1), 80, program=program, enqueue=FORMS[form](program.pack()))


def test_only_the_rings_are_aliased():
    packed = trt.PluginField(
        "program", case_in("plain", "fp32", 86)[0], trt.PluginFieldType.UNKNOWN
    )
    layer = plugin.register(trt).create_plugin("", trt.PluginFieldCollection([packed]), None)
    assert [layer.get_aliased_input(index) for index in range(3)] == [-1, 5, 6]


def test_the_library_names_a_failed_launch_and_refuses_a_damaged_program():
    program, operands = Program.compile(CAUSAL.spec, 80), shortened(CAUSAL, 1).operands()
    packed = program.pack()
    faults = [(packed[:size], "cut short") for size in (0, 7, 20, 90, 150, 5000, len(packed) - 1)]
    faults += [
        (packed.replace(MAGIC.encode(), b"txl attention 9"), "another format"),
        (packed.replace(b"n_slots", b"n_slats"), "doesn't know"),
        (replace(program, narrow=replace(program.narrow, columns=0)).pack(), "out of range"),
        (packed, "launching the kernel failed with CUDA_ERROR_LAUNCH_FAILED"),
    ]
    with SimulatedGpu() as gpu:
        gpu.failures["cuLaunchKernel"] = "LAUNCH_FAILED"
        for damaged, cause in faults:
            with pytest.raises(RuntimeError, match=cause):
                run(Device(), program, operands, cpp_plugin(damaged))
