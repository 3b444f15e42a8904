"""The library trusts nothing in fused.bin, even where the manifest vouches for it."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.bundles import tiny_bundle
from tests.fused.running import fused_states, pieces_for, shaped
from txl_export import Bundle, InputError, UnavailableError, load
from txl_export.backends.cpu.backend import FusedBackend

OLD = Path(__file__).parents[1] / "compatibility" / "v2" / "fused" / "int4"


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


def with_each_number_wrong(data):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])

    def written(name, changes):
        text = json.dumps(header | {name: header[name] | changes}).encode()
        text += b" " * (-(8 + len(text)) % 64)
        return len(text).to_bytes(8, "little") + text + data[8 + length :]

    for name, value in header["__metadata__"].items():
        old = int(value) if value.isdigit() else 0
        for new in (
            {old - 1, old + 1, 0, 2 * old + 64, 10**17, "norm_eps"} if "layer_1" not in name else ()
        ):
            yield written("__metadata__", {name: str(new)})
    for name in [name for name in header if not name.startswith(("_", "layer_1", "padding"))]:
        offsets = header[name]["data_offsets"]
        for shift in (1, 1), (0, 64), (len(data) // 64 * 64,) * 2:
            yield written(name, {"data_offsets": np.add(offsets, shift).tolist()})
        yield from (written(name, {"dtype": dtype}) for dtype in ("U8", "F16", "I64"))
    for at in range(0, 8 + length, 61):
        yield data[:at] + b'"[{\\'[at % 4 :][:1] + data[at + 1 :]


def with_each_old_number_wrong(data):
    for entry in range(struct.unpack_from("<Q", data, 16)[0], len(data), 96):
        for at in (68, 80, 88):  # its kind, its offset or value, and its size
            (old,) = struct.unpack_from("<I", data, entry + at)
            for new in old + 1, old + len(data) // 64 * 64:
                yield data[: entry + at] + struct.pack("<I", new % 2**32) + data[entry + at + 4 :]


@pytest.mark.parametrize(
    "model", [("odd", "int8"), ("agent", "int4"), ("xlnet", "fp16"), "old"], ids=str
)
def test_any_wrong_number_is_refused_or_stays_in_bounds(model, rewrite):
    """A stray read crashes this test, or fails it under the sanitizers."""
    bundle = Bundle(OLD) if model == "old" else shaped(*model)[0]
    damage = with_each_old_number_wrong if model == "old" else with_each_number_wrong
    pieces, refused, tried = pieces_for(bundle.contract, [2, 1]), 0, 0
    for changed in damage(bundle.path("fused.bin").read_bytes()):
        tried += 1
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
    with pytest.raises(InputError, match=r"format version 3.*upgrade"):
        FusedBackend(rewrite(bundle, data.replace(b'"version":"2"', b'"version":"3"')), 1)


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
