"""Real compilations, for chips that aren't here."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.kernel_cases import geometry_of
from benchmarks.kernel_resources import PRESET_OF_HEAD, SHARED_LIMITS, preset, resources_of
from txl_export.backends.cuda.kernels import binary
from txl_export.backends.cuda.kernels.compiler import compile_kernel

# Every head size on every chip, in alternating precisions and kernels, and the commonest case in
# full. benchmarks/kernel_resources.py compiles all combinations.
KINDS = list(itertools.product(("fp16", "bf16"), ("wide", "narrow")))
CASES = sorted(
    {
        (head, sm, *KINDS[(i + j) % len(KINDS)])
        for i, head in enumerate(PRESET_OF_HEAD)
        for j, sm in enumerate(SHARED_LIMITS)
    }
    | {(64, sm, "fp16", variant) for sm in SHARED_LIMITS for variant in ("wide", "narrow")}
)


@pytest.fixture(scope="module")
def kernels():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield {
            (head, sm, precision, variant): pool.submit(
                compile_kernel, geometry_of(preset(PRESET_OF_HEAD[head]), precision), variant, sm
            )
            for head, sm, precision, variant in CASES
        }
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("head", "sm", "precision", "variant"), CASES)
def test_it_uses_tensor_cores_and_fits_the_chip(kernels, head, sm, precision, variant):
    kernel = kernels[head, sm, precision, variant].result()
    used = resources_of(kernel)
    assert f".target sm_{sm}" in kernel.ptx
    assert used.tensor_cores
    assert used.spilled_bytes == 0
    assert 0 < used.shared_bytes <= SHARED_LIMITS[sm]


def test_aligned_heads_are_copied_in_vectors_while_the_last_tile_computes(kernels):
    ptx = kernels[64, 80, "fp16", "wide"].result().ptx
    assert ptx.count("cp.async.cg.shared.global") >= 20


def test_a_kernel_survives_packing_and_names_no_folder(kernels):
    kernel = kernels[64, 80, "fp16", "wide"].result()
    assert binary.unpack(binary.pack({"wide": kernel})) == {"wide": kernel}
    assert "txl_export" not in kernel.ptx
    assert b"txl_export" not in kernel.cubin
