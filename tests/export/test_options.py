"""Each option of the layer, in the graphs, against the reference model."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch

from tests.bundles import scratch_folder
from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint
from txl_export.backends.eager import EagerBackend
from txl_export.backends.ort.session import open_session
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.manifest import Source
from txl_export.export.weights import write_model
from txl_export.streams.registry import open_backend

FREE = {"same_length": False}
ALONE = [
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"attention_bias": True},
    {"attention_relu": True},
    {"attention_relu": True, "attention_bias": True, "pre_norm": True},
    {"feed_forward_relu": True},
    {"gated": True},
    {"final_norm": True},
    {"scale_embeddings": False},
    {"token_types": True},
    {"bidirectional": True, **FREE},
    {"bidirectional": True, "clamp_len": -1, "mem_len": 0, **FREE},
    {"bidirectional": True, "zero_start": True, "pre_norm": True, **FREE},
    {"vocab_size": 0},
    AGENT | {"input_widths": (32,), "input_activations": ("gelu",)},
]
KINDS = {"fork": FORK, "xlnet": XLNET, "agent": AGENT}
# The root mean square error, for values of about 1.
ERRORS = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2, "int8": 0.1, "int4": 0.6}


def exported(changes, max_segment_len=8, **form):
    """Only the graphs, with nothing checked yet."""
    model, folder = tiny_checkpoint(segment_len=1, **changes).model(), scratch_folder()
    form |= {"max_segment_len": max_segment_len, "output": "hidden"}
    contract = dataclasses.replace(Contract.default(model.config), **form)
    write_model(model, contract, "", folder, "onnx")
    return Bundle.seal(folder, contract, Source("txl-export", "tiny", "", "given")), model


@torch.no_grad()
def error_of(backend, model, steps=14):
    """Streams step in changing groups, with ragged lengths, and padding that holds anything."""
    config, random, errors = model.config, np.random.default_rng(0), []
    slots, memories = [backend.pool.take() for _ in range(4)], [None] * 4
    for step in range(steps):
        streams = random.permutation(4)[: random.integers(3, 5)]
        shape = len(streams), random.integers(1, backend.contract.max_segment_len + 1)
        lengths = np.maximum(shape[1] - random.integers(3, size=shape[0]), 0)
        segment = random.integers(50, size=shape)
        if not config.vocab_size:
            segment = random.standard_normal((*shape, config.input_width), np.float32)
        types = random.integers(3, size=shape) if config.token_types and step % 4 != 3 else None
        prediction = backend.pool.step([slots[i] for i in streams], segment, lengths, None, types)
        for row in np.flatnonzero(lengths):
            here, stream = np.s_[row : row + 1, : lengths[row]], streams[row]
            given = None if types is None else torch.tensor(types[here])
            values, memories[stream] = model(torch.tensor(segment[here]), memories[stream], given)
            errors.append((prediction.hidden()[here] - values.numpy()).ravel())
    return np.sqrt(np.mean(np.concatenate(errors) ** 2))


@pytest.mark.parametrize("changes", ALONE, ids=lambda changes: "-".join(changes)[:50])
def test_an_option_matches_the_reference(changes):
    bundle, model = exported(changes)
    for name in ("onnxruntime", "onnxruntime-whole"):
        assert error_of(open_backend(bundle, name), model) < ERRORS["fp32"]


@pytest.mark.parametrize("option", ["attention_relu", "feed_forward_relu", "scale_embeddings"])
def test_a_switch_changes_the_function(option):
    bundle, _ = exported({option: True})
    other = tiny_checkpoint(**{option: False}).model()
    assert error_of(open_backend(bundle, "onnxruntime"), other) > 0.1


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("memory", ["kv", "hidden"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_precision_and_memory_form(kind, memory, precision):
    bundle, model = exported(KINDS[kind], memory=memory, precision=precision)
    for path in bundle.folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    for name in ["onnxruntime"] + ["onnxruntime-whole"] * (precision != "bf16"):
        assert error_of(open_backend(bundle, name), model) < ERRORS[precision]


@pytest.mark.parametrize("kind", KINDS)
def test_the_eager_backend_runs_them(kind):
    model = tiny_checkpoint(**KINDS[kind]).model()
    backend = EagerBackend(model, Contract.default(model.config), threads=1)
    assert error_of(backend, model) < ERRORS["fp32"]


@pytest.mark.parametrize("kind", ["xlnet", "agent"])
def test_segments_of_one_token(kind):
    bundle, model = exported(KINDS[kind], max_segment_len=1)
    assert error_of(open_backend(bundle, "onnxruntime"), model, steps=60) < ERRORS["fp32"]


@pytest.mark.parametrize("mem_len", [0, 10])
@pytest.mark.parametrize("changes", [{}, {"bidirectional": False}, {"clamp_len": 2}], ids=str)
@pytest.mark.parametrize(
    ("memory", "precision"), [("kv", "fp32"), ("hidden", "fp32"), ("kv", "fp16")]
)
@torch.no_grad()
def test_a_tokenizers_batch_may_be_padded_on_either_side(mem_len, changes, memory, precision):
    names = "input_ids", "attention_mask", "token_type_ids"
    config = XLNET | {"mem_len": mem_len} | changes
    bundle, model = exported(config, memory=memory, precision=precision, tokenizer_inputs=names)
    session, random = open_session(bundle.path("model.onnx"), 1), np.random.default_rng(0)
    assert (tuple(x.name for x in session.get_inputs()) == names) == (mem_len == 0)
    ids, types = random.integers(50, size=(4, 7)), random.integers(3, size=(4, 7))
    mask = np.array([[1] * 7, [0] * 3 + [1] * 4, [1] * 5 + [0] * 2, [0] * 6 + [1]])
    state = {spec.name: np.zeros(spec.sized(4), spec.dtype) for spec in bundle.contract.states}
    hidden, *_ = session.run(None, dict(zip(names, (ids, mask, types), strict=True)) | state)
    for row, real in enumerate(mask == 1):
        alone, _ = model(
            torch.tensor(ids[row, real])[None], None, torch.tensor(types[row, real])[None]
        )
        np.testing.assert_allclose(hidden[row, real], alone[0], atol=ERRORS[precision])
    assert error_of(open_backend(bundle, "onnxruntime-whole"), model) < ERRORS[precision]
    too_long = dict.fromkeys(names, np.ones((4, bundle.contract.max_segment_len + 1), np.int64))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, too_long | state)
