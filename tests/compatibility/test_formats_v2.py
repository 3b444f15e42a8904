"""Files as release 2 first stored them. They are never written again: every release must open them.

The folders in v2/fused hold only what the fused backend reads. The recorded results are the
reference model's, except that those of reduced precisions are the portable kernels' own.
"""

import ctypes
import json
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from txl_export import (
    Agent,
    Bundle,
    Model,
    Predictor,
    check_parity,
    export_bundle,
    load,
)
from txl_export.backends.cpu.backend import FusedBackend
from txl_export.backends.cpu.binding import instruction_sets, library_path

HERE = Path(__file__).parent
V2, CHECKPOINT = HERE / "v2", HERE / "v2_checkpoint" / "checkpoint"
EXPECTED = json.loads((V2 / "expected.json").read_text())
WHOLE, FUSED = EXPECTED["bundle"], EXPECTED["fused"]
BACKENDS = ["fused", "onnxruntime", "onnxruntime-whole"]
# Each instruction set may round a value of these formats the other way.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 1e-2, "int8": 5e-3, "int4": 5e-3}


def test_the_files_have_the_versions_that_they_stand_for():
    for path in V2 / "bundle" / "manifest.json", V2 / "engine.json", CHECKPOINT / "config.json":
        assert json.loads(path.read_text())["version"] == 2
    assert {path.read_bytes()[:12] for path in V2.rglob("fused.bin")} == {b"TXLFUSED\1\0\0\0"}
    assert (V2 / "c_stream.state").read_bytes()[:12] == b"TXLSTATE\1\0\0\0"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reference", ["recorded", "eager"])
def test_the_bundle(backend, reference):
    Bundle(V2 / "bundle").verify()
    model = load(V2 / "bundle", backend)
    text = WHOLE["text_before_saving"] + WHOLE["text_after_saving"]
    np.testing.assert_allclose(model.score(text).per_token, WHOLE["nll"], atol=1e-4)
    assert model.bundle.manifest.task == {"labels": ["a", "b"]}
    checkpoint = CHECKPOINT if reference == "eager" else None
    assert check_parity(model.bundle, model.backend, checkpoint, reference=reference).passed


@pytest.mark.parametrize("exported_again", [False, True])
def test_the_state_that_the_fused_backend_saved(exported_again, tmp_path):
    bundle = export_bundle(CHECKPOINT, tmp_path).bundle if exported_again else V2 / "bundle"
    for backend in BACKENDS:
        stream = load(bundle, backend).restore(V2 / "stream.state")
        assert stream.tokens_seen == WHOLE["tokens_seen"]
        losses = stream.score(WHOLE["text_after_saving"], flush=True)
        np.testing.assert_allclose(losses, WHOLE["nll"][WHOLE["tokens_seen"] - 1 :], atol=1e-4)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_layout_of_the_packed_weights(precision):
    """The model has two strips of columns, two int4 blocks, and a table that is quantized."""
    bundle = Bundle(V2 / "fused" / precision)
    for name in instruction_sets():
        model = Model(bundle, FusedBackend(bundle, 1, instruction_set=name))
        losses, recorded = model.stream().score(FUSED["ids"]), FUSED["nll"][precision]
        np.testing.assert_allclose(losses, recorded, atol=TOLERANCES[precision], err_msg=name)


def test_the_stream_that_the_c_interface_saved():
    library, model, stream = ctypes.CDLL(str(library_path())), c_void_p(), c_void_p()
    saved, seen = (V2 / "c_stream.state").read_bytes(), FUSED["ids_before_saving"]
    rest = FUSED["ids"][seen:]
    ids, losses = (ctypes.c_int64 * len(rest))(*rest), (ctypes.c_float * len(rest))()
    assert library.txl_open(bytes(V2 / "fused" / "fp32"), None, byref(model)) == 0
    assert library.txl_stream_restore(model, saved, c_size_t(len(saved)), byref(stream)) == 0
    assert library.txl_score(stream, ids, c_size_t(len(rest)), losses) == 0
    library.txl_stream_free(stream)
    library.txl_close(model)
    np.testing.assert_allclose(losses, FUSED["nll"]["fp32"][seen - 1 :], atol=1e-4)


def test_the_classifier():
    expected, predictor = EXPECTED["classifier"], Predictor(load(V2 / "fused" / "classifier"))
    assert predictor(expected["document"]).labels["label"] == expected["label"]
    outputs = predictor(expected["document"], "none").outputs
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-4)


def test_the_agent():
    """The outputs were stored when an agent showed its network each reward at once."""
    expected, model = EXPECTED["agent"], load(V2 / "fused" / "agent", segment_len=1)
    rewards = [0, 0, *expected["rewards"][1:]]
    inputs = np.column_stack([expected["observations"], rewards[:-1], rewards[1:]])
    outputs = model.stream().hidden_states(inputs)
    np.testing.assert_allclose(outputs, expected["logits_and_value"], atol=1e-4)
    first = Agent(model).act(expected["observations"][:1])
    np.testing.assert_allclose([*first.logits[0], first.values[0]], outputs[0], atol=1e-4)
