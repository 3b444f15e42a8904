"""Bundles and states that were cut short, altered or made by a later release."""

import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.checkpoints.test_bad_files import mutated
from tests.cli.running import copy_of_bundle, only_error, refusal, reseal, run
from txl_export.bundle import Bundle
from txl_export.bundle.manifest import FORMAT, FORMAT_VERSION, write_sealed
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import InputError
from txl_export.streams import load

RUN_BY = {
    "fused": ["manifest.json", "vocab.json", "fused.bin"],
    "onnxruntime": ["manifest.json", "vocab.json", "body.onnx", "cluster_0.onnx", "weights.bin"],
}
FILES = sorted({"model.onnx", "reference.safetensors"}.union(*RUN_BY.values()))


def change_a_digit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"2", len(data) // 3)] = ord("3")
    path.write_bytes(data)


DAMAGE = {
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
    "emptied": (lambda path: path.write_bytes(b""), "truncated"),
    "altered": (change_a_digit, "altered"),
    "lost": (Path.unlink, "missing"),
}


def rewrite_manifest(folder, change, version=1):
    """With a checksum that is right, as a faulty or later writer would leave it."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"], content["version"]
    change(content)
    write_sealed(folder / "manifest.json", FORMAT, version, content)


def test_these_are_all_the_files(bundle):
    assert sorted(path.name for path in bundle.iterdir()) == sorted(FILES)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(text, name, damage):
    spoil, word = DAMAGE[damage]
    spoil(copy_of_bundle("b") / name)
    if name == "manifest.json":
        word = {"truncated": "not valid JSON", "missing": "has no"}.get(word, word)
    lines = [refusal("inspect", "b"), refusal("parity", "b")]
    for backend in (backend for backend, names in RUN_BY.items() if name in names):
        lines.append(refusal("score", "b", text, "--backend", backend))
        lines.append(refusal("generate", "b", "--prompt", "The", "--backend", backend))
    assert [line for line in lines if name not in line or word not in line] == []


def test_a_newer_bundle_asks_for_an_upgrade(text):
    newer = FORMAT_VERSION + 1
    rewrite_manifest(copy_of_bundle("b"), lambda content: content.pop("graph"), version=newer)
    message = f"format version {newer}, and this release reads up to {FORMAT_VERSION}; upgrade"
    for arguments in ("inspect", "b"), ("score", "b", text):
        assert message in refusal(*arguments)


def test_no_value_in_a_manifest_causes_a_traceback():
    folder = copy_of_bundle("b")
    original = (folder / "manifest.json").read_text()
    content = json.loads(original)
    places = [(None, key) for key in ("model", "graph", "source", "files", "tolerance")]
    places += [
        (part, key) for part in ("model", "graph", "source", "files") for key in content[part]
    ]
    refused = 0
    for part, key in places:
        for value in None, "x", -1, 1e99, [[]], {"config": 1, "bytes": "x", "sha256": 0}:
            (folder / "manifest.json").write_text(original)
            rewrite_manifest(folder, lambda c: (c[part] if part else c).update({key: value}))  # noqa: B023
            try:
                bundle = Bundle(folder)
                bundle.verify()
                json.dumps(bundle.describe())
            except InputError:
                refused += 1
    assert refused > 4 * len(places)


@pytest.mark.parametrize(
    "name", ["../outside", "{here}/outside", "sub/../../outside", "..", "", "a\0"]
)
def test_a_manifest_cannot_name_a_file_outside(name, tmp_path):
    folder = copy_of_bundle("b")
    (folder / "sub").mkdir()
    shutil.copy(folder / "vocab.json", "outside")
    listed = name.format(here=tmp_path)
    rewrite_manifest(folder, lambda c: c["files"].update({listed: c["files"]["vocab.json"]}))
    for verb in "inspect", "parity":
        assert ("can't read" if "\0" in name else "leads out of b") in refusal(verb, "b")


@pytest.mark.parametrize("name", [name for name in FILES if name != "manifest.json"])
def test_a_link_cannot_lead_outside(name, tmp_path):
    path = copy_of_bundle("b") / name
    path.rename("outside")
    path.symlink_to(tmp_path / "outside")
    assert f"'{name}' leads out of b" in refusal("parity", "b")


def stray_tensor(location):
    tensor = helper.make_tensor("stray", onnx.TensorProto.UINT8, [1], b"\0", raw=True)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def constant(tensor):
    return helper.make_node("Constant", [], ["stray"], value=tensor)


HIDING_PLACES = {
    "initializer": lambda model, tensor: model.graph.initializer.append(tensor),
    "sparse": lambda model, tensor: model.graph.sparse_initializer.add(values=tensor),
    "attribute": lambda model, tensor: model.graph.node.append(constant(tensor)),
    "subgraph": lambda model, tensor: model.graph.node.append(
        helper.make_node(
            "If", [], [], then_branch=helper.make_graph([constant(tensor)], "g", [], [])
        )
    ),
    "function": lambda model, tensor: model.functions.add(node=[constant(tensor)]),
    "second entry": lambda model, tensor: model.graph.initializer[0].external_data.extend(
        tensor.external_data
    ),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize(
    ("graph", "backend"), [("body.onnx", "onnxruntime"), ("model.onnx", "onnxruntime-whole")]
)
def test_a_graph_cannot_take_data_from_outside(text, tmp_path, place, graph, backend):
    path = copy_of_bundle("b") / graph
    original = path.read_bytes()
    for location in f"../{text}", str(tmp_path / text):
        model = onnx.load_from_string(original)
        HIDING_PLACES[place](model, stray_tensor(location))
        path.write_bytes(model.SerializeToString())
        reseal(path.parent)
        line = refusal("score", "b", text, "--backend", backend)
        assert f"refers to {location!r}, which is not part of the bundle" in line


@pytest.fixture
def state(bundle):
    run(
        "generate",
        bundle,
        "--prompt",
        "The cat w1 w2",
        "--max-tokens",
        9,
        "--seed",
        0,
        "--save-state",
        "s",
    )
    return Path("s")


def test_a_state_that_is_cut_or_altered_is_refused_or_unharmed(bundle, state):
    def future():
        stream = model.restore(state)
        return stream.tokens_seen, stream.score([1, 2, 3]).tolist()

    model, data, generator = load(bundle), state.read_bytes(), random.Random(0)
    whole, refused = future(), 0
    for size in range(0, len(data), 97):
        state.write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            model.restore(state)
    for _ in range(400):
        state.write_bytes(mutated(data, generator))
        try:
            assert future() == whole  # the change fell on a time stamp, or the like
        except InputError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": "3"}, "format version 3, and this release reads up to 2; upgrade"),
        ({"format": "other"}, "does not belong to a txl-export state"),
        ({"seen": [-1]}, "count of tokens in later"),
        ({"seen": [3]}, "altered"),
        ({"recent": [50]}, "outside the vocabulary"),
        ({"flags": b'["yes"]'}, "malformed"),
    ],
)
def test_a_state_with_other_contents(bundle, state, change, words):
    entries, metadata = read_entries(state, "")
    arrays = {name: entry.read() for name, entry in entries.items()}
    for name, value in change.items():
        if name in arrays:
            arrays[name] = np.array(list(value), arrays[name].dtype)
    checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays.values()))
    write_tensors(Path("later"), arrays.items(), metadata | change | {"crc32": checksum})
    assert words in refusal("generate", bundle, "--load-state", "later")


def test_no_change_to_an_id_file_causes_a_traceback(bundle):
    np.save("ids.npy", np.arange(12, dtype=np.uint8).reshape(2, 6))
    data, generator = Path("ids.npy").read_bytes(), random.Random(0)
    for _ in range(60):
        Path("ids.npy").write_bytes(mutated(data, generator))
        result = run("score", bundle, "--ids", "ids.npy", status=None)
        assert result.exit_code == 0 or "ids.npy" in only_error(result.stderr)
