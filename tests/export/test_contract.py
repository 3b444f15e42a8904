"""model.onnx keeps the graph contract for a host that has only ONNX Runtime and NumPy."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.bundles import tiny_bundle
from tests.tiny import reference_nll

ADAPTIVE = {"pre_norm": True, "cutoffs": (10, 30), "div_val": 2, "zero_start": True}
FORMS = [{}, {"memory": "hidden"}, ADAPTIVE]


class Host:
    def __init__(self, folder, batch):
        providers = ["CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=providers)
        inputs = json.loads((folder / "manifest.json").read_text())["graph"]["inputs"]
        self.state = {x["name"]: np.zeros([batch, *x["shape"][1:]], x["dtype"]) for x in inputs[2:]}

    def step(self, tokens, lengths):
        feed = {"tokens": tokens, "lengths": np.array(lengths)[:, None], **self.state}
        log_probs, *new = self.session.run(["log_probs", *(f"new_{n}" for n in self.state)], feed)
        self.state = dict(zip(self.state, new, strict=True))
        return log_probs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 4])
def test_ragged_rows_match_the_reference(form, batch):
    bundle, checkpoint = tiny_bundle(**form)
    host, random = Host(bundle.folder, batch), np.random.default_rng(batch)
    tokens = random.integers(50, size=(batch, 200))
    expected, at = reference_nll(checkpoint.model(), tokens, 6), np.zeros(batch, int)
    for width in [1, 8, 2, 7, 4, 8] * 4:
        lengths = random.integers(width // 2, width + 1, batch)
        segment = np.full((batch, width), -7)  # padding may hold anything
        for row, length in enumerate(lengths):
            segment[row, :length] = tokens[row, at[row] : at[row] + length]
        log_probs = host.step(segment, lengths)
        for row, length in enumerate(lengths):
            places = np.arange(at[row], at[row] + length)
            losses = -log_probs[row, np.arange(length), tokens[row, places + 1]]
            np.testing.assert_allclose(losses, expected[row, places], atol=1e-4)
        at += lengths
    np.testing.assert_array_equal(host.state["seen"][:, 0], at)
    assert at.min() > 3 * bundle.contract.capacity


@pytest.mark.parametrize("form", FORMS)
def test_a_row_of_length_0_keeps_its_state(form):
    host = Host(tiny_bundle(**form)[0].folder, 2)
    host.step(np.ones((2, 5), np.int64), [5, 5])
    before = host.state
    assert np.isfinite(host.step(np.full((2, 3), 9), [0, 3])).all()
    for name, old in before.items():
        np.testing.assert_array_equal(host.state[name][0], old[0])
        assert not np.array_equal(host.state[name][1], old[1])


@pytest.mark.parametrize("tokens", [[[50]], [[-1]], [[1] * 9]])
def test_the_runtime_reports_a_bad_id_or_too_long_a_segment(tokens):
    with pytest.raises(Exception, match="out of data bounds"):
        Host(tiny_bundle()[0].folder, 1).step(np.array(tokens), [len(tokens[0])])


@pytest.mark.parametrize(
    "form", [*FORMS, *({"precision": name} for name in ("fp16", "bf16", "int8", "int4"))]
)
def test_the_graphs_are_standard_onnx(form):
    bundle, _ = tiny_bundle(**form)
    for path in bundle.folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        if path.name == "model.onnx":
            assert {node.domain for node in onnx.load(path).graph.node} == {""}
    model = onnx.load(bundle.folder / "model.onnx", load_external_data=False)
    opset = 21 if form.get("precision") == "int4" else 18
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    contract = bundle.contract
    for values, specs in (
        (model.graph.input, contract.inputs),
        (model.graph.output, contract.outputs),
    ):
        shapes = [
            [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values
        ]
        assert [value.name for value in values] == [spec.name for spec in specs]
        assert shapes == [list(spec.shape) for spec in specs]


def test_only_the_ring_write_touches_a_whole_memory():
    bundle, _ = tiny_bundle()
    graph = onnx.load(bundle.folder / "model.onnx", load_external_data=False).graph
    names = set(bundle.contract.memory_names)
    assert {node.op_type for node in graph.node if names & set(node.input)} == {
        "ScatterND",
        "Shape",
    }


def test_states_pair_up_when_sorted():
    contract = tiny_bundle(n_layers=11)[0].contract
    inputs, outputs = (
        sorted(s.name for s in specs) for specs in (contract.states, contract.outputs[1:])
    )
    assert outputs == [f"new_{name}" for name in inputs]
    assert inputs[:11] == [f"mem_k_{layer:02}" for layer in range(11)]


def test_a_bundle_can_be_moved(tmp_path):
    bundle, _ = tiny_bundle()
    moved = shutil.copytree(bundle.folder, tmp_path / "elsewhere")
    assert all(str(bundle.folder).encode() not in path.read_bytes() for path in moved.iterdir())
    first, second = (Host(f, 1).step(np.array([[1, 2]]), [2]) for f in (bundle.folder, moved))
    np.testing.assert_array_equal(first, second)


def test_tied_weights_are_stored_once():
    tied, untied = (tiny_bundle(vocab_size=2000, tie_weights=t)[0] for t in (True, False))
    saved = (untied.folder / "weights.bin").stat().st_size - (
        tied.folder / "weights.bin"
    ).stat().st_size
    assert saved == pytest.approx(2000 * 32 * 4, abs=8192)
