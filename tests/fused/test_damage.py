"""The library trusts nothing in fused.bin, even where the manifest vouches for it."""

import shutil
import struct

import numpy as np
import pytest

from tests.bundles import tiny_bundle
from tests.fused.running import fused_states, pieces_for, shaped
from txl_export import Bundle, InputError, UnavailableError, load
from txl_export.backends.cpu import FusedBackend

ENTRY = 96
FIELDS = {
    "kind": (68, "<I"),
    "rows": (72, "<I"),
    "columns": (76, "<I"),
    "offset": (80, "<Q"),
    "bytes": (88, "<Q"),
}


@pytest.fixture
def rewrite(tmp_path):
    """Gives a bundle whose fused.bin is other bytes, and is not checked against the manifest."""

    def with_bytes(bundle, data):
        (tmp_path / "fused.bin").unlink(missing_ok=True)  # an earlier one may still be mapped
        (tmp_path / "fused.bin").write_bytes(data)
        changed = Bundle(bundle.folder)
        changed.path = tmp_path.joinpath
        return changed

    return with_bytes


@pytest.mark.parametrize(
    ("shape", "precision"), [("odd", "int8"), ("agent", "int4"), ("xlnet", "fp16")]
)
def test_any_wrong_number_is_refused_or_stays_in_bounds(shape, precision, rewrite):
    """A stray read crashes this test, or fails it under the sanitizers."""
    bundle = shaped(shape, precision)[0]
    data = bundle.path("fused.bin").read_bytes()
    pieces, refused, tried = pieces_for(bundle.contract, [6, 1]), 0, 0
    for entry in range(struct.unpack_from("<Q", data, 16)[0], len(data), ENTRY):
        if data[entry:].startswith(b"layer_1"):
            continue
        is_integer = struct.unpack_from("<I", data, entry + 68)[0] == 17
        for at, form in [FIELDS["offset"]] if is_integer else FIELDS.values():
            (old,) = struct.unpack_from(form, data, entry + at)
            limit = 256 ** struct.calcsize(form)
            for new in (
                {old - 1, old + 1, 0, 2 * old + 64, limit - 64}
                if is_integer
                else {old + 1, old + len(data) // 64 * 64}
            ):
                changed, tried = bytearray(data), tried + 1
                struct.pack_into(form, changed, entry + at, new % limit)
                try:
                    fused_states(rewrite(bundle, changed), pieces)
                except InputError:
                    refused += 1
    assert refused > tried / 2


@pytest.mark.parametrize("kept", [0, 7, 23, 24, 5000, -1])
def test_a_truncated_file(kept, rewrite):
    bundle = shaped("paper")[0]
    with pytest.raises(InputError, match=r"truncated or altered.*export the bundle again"):
        FusedBackend(rewrite(bundle, bundle.path("fused.bin").read_bytes()[:kept]), 1)


def test_a_later_version(rewrite):
    bundle = shaped("paper")[0]
    data = bundle.path("fused.bin").read_bytes()
    with pytest.raises(InputError, match=r"format version 2.*upgrade"):
        FusedBackend(rewrite(bundle, data[:8] + b"\2" + data[9:]), 1)


def test_another_models_file(rewrite):
    with pytest.raises(InputError, match="another model"):
        FusedBackend(
            rewrite(shaped("paper")[0], shaped("odd")[0].path("fused.bin").read_bytes()), 1
        )


def test_an_altered_weight_is_noticed_by_its_checksum(tmp_path):
    folder = shutil.copytree(shaped("paper")[0].folder, tmp_path / "bundle")
    np.memmap(folder / "fused.bin", np.uint8)[3000] ^= 1
    with pytest.raises(InputError, match=r"fused.bin was altered"):
        load(folder)


def test_hidden_memories_are_refused_by_name_and_run_elsewhere():
    bundle = tiny_bundle(memory="hidden")[0]
    with pytest.raises(InputError, match="--memory hidden"):
        load(bundle, "fused")
    assert load(bundle).backend.name == "onnxruntime"


def test_unknown_choices():
    bundle = shaped("paper")[0]
    with pytest.raises(InputError, match="fp32, fp16, bf16 or int8"):
        load(bundle, memory_precision="int4")
    with pytest.raises(InputError, match="--backend fused"):
        load(bundle, "onnxruntime", memory_precision="int8")
    with pytest.raises(UnavailableError, match="no instruction set 'mmx'"):
        FusedBackend(bundle, 1, None, "mmx")
