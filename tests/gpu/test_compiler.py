"""Compiled kernels fit their chips, and load on the oldest driver of each install."""

import itertools
import re
import struct
from dataclasses import replace

import pytest

from benchmarks.kernel_resources import kernels_of, preset, resources_of
from tests.gpu.attention_cases import CAUSAL, CHIPS, TWO_WAY
from tests.gpu.models import EVERY_CASE
from txl_export.backends.cuda.attention import Program
from txl_export.backends.cuda.compiler import Tile, compile_kernel
from txl_export.backends.cuda.weights import linear_spec
from txl_export.errors import InputError

# From NVIDIA's release notes: the newest PTX that each CUDA release's driver compiles. A cubin's
# ELF header has ABI version 7 up to CUDA 12.7; 8 came with Blackwell, in 12.8.
DRIVERS = {(12, 0): ((8, 0), 7), (12, 6): ((8, 5), 7), (12, 8): ((8, 7), 8), (13, 0): ((9, 0), 8)}
OLDEST_DRIVERS = {
    "the cu12 extras": {sm: (12, 0) if sm < 100 else (12, 8) for sm in CHIPS if sm != 110},
    "JetPack 6.1": {87: (12, 6)},
    "the CUDA 13 extras": dict.fromkeys(CHIPS, (13, 0)),
}


@pytest.mark.parametrize("install", OLDEST_DRIVERS)
def test_both_images_load_on_the_oldest_driver_of_each_install(install):
    for sm, driver in OLDEST_DRIVERS[install].items():
        kernel, (newest_ptx, newest_abi) = Program.compile(TWO_WAY.spec, sm).narrow, DRIVERS[driver]
        version, target = re.search(r"\.version (\S+)\s+\.target sm_(\w+)", kernel.ptx).groups()
        assert tuple(map(int, version.split("."))) <= newest_ptx
        assert int(target) <= sm  # with no suffix, which would bind it to one chip
        abi, flags = struct.unpack_from("<8xB39xI", kernel.cubin)
        assert abi <= newest_abi
        assembled_for = flags & 0xFF if abi == 7 else flags >> 8 & 0xFF
        assert assembled_for == {103: 100, 110: 100, 121: 120}.get(sm, sm)


@pytest.mark.parametrize("sm", CHIPS)
def test_attention_spills_nothing_and_uses_tensor_cores_from_ampere_on(sm):
    program = Program.compile(TWO_WAY.spec, sm)
    for used in map(resources_of, (program.wide, program.narrow)):
        assert (used.spilled_bytes, used.tensor_cores) == (0, sm >= 80)


_PRESETS = ("wt103-base", "wt103-standard", "wt103-large", "enwik8-large", "lm1b-large")
_EVERY = itertools.product(_PRESETS, ("fp32", "fp16", "bf16", "int8", "int4"))


if EVERY_CASE:

    @pytest.mark.parametrize(("name", "precision"), list(_EVERY))
    def test_no_kernel_of_a_published_model_spills(name, precision):
        for sm in CHIPS:
            for spec in kernels_of(preset(name), precision, sm):
                assert resources_of(compile_kernel(spec, sm)).spilled_bytes == 0, (spec, sm)


def test_a_tile_that_spills_is_passed_over():
    spec = linear_spec(64, "float32", "float32", "float32", ())
    large, small = Tile(64, 64, 16, warps=1), Tile(16, 16, 16)
    alone, chosen = (
        compile_kernel(replace(spec, tiles=tiles), 80) for tiles in ((large,), (large, small))
    )
    assert resources_of(alone).spilled_bytes > 0
    assert (chosen.rows, resources_of(chosen).spilled_bytes) == (16, 0)


def test_aligned_heads_are_copied_in_vectors_while_the_last_tile_computes():
    assert Program.compile(CAUSAL.spec, 80).wide.ptx.count("cp.async.cg.shared.global") >= 20


def test_a_program_survives_packing_and_names_no_folder():
    packed = Program.compile(CAUSAL.spec, 80).pack()
    assert Program.unpack(packed) == Program.compile(CAUSAL.spec, 80)
    assert b"txl_export" not in packed
    assert b"/tmp" not in packed
    for damaged in (packed[:-1], packed[1:]):
        with pytest.raises(InputError, match="build it again"):
            Program.unpack(damaged)
