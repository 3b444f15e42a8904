"""Parity can fail: each planted fault is caught, against both kinds of reference."""

import dataclasses
import math

import numpy as np
import pytest

from tests.bundles import scratch_folder, tiny_bundle
from txl_export import InputError, check_parity, export_bundle, load
from txl_export.backends.ort.cpu import OrtBackend

REFERENCES = ["eager", "recorded"]


def check(backend, reference, **form):
    bundle, checkpoint = tiny_bundle(**form)
    return check_parity(
        bundle, backend, checkpoint if reference == "eager" else None, reference=reference
    )


def backend_of(checkpoint, precision="fp32"):
    options = {"max_segment_len": 8, "precision": precision, "target": "cpu"}
    return load(export_bundle(checkpoint, scratch_folder(), **options).bundle).backend


def tampered(at_step, tamper, **form):
    """A backend that calls `tamper(a row's tensors, those before the step)` after one of its steps."""
    backend = OrtBackend(tiny_bundle(**form)[0], 1)
    pool, honest, runs = backend.pool, backend.pool.step, []

    def step(slots, *arguments):
        before = pool.memory(slots[0])
        prediction = honest(slots, *arguments)
        runs.append(slots)
        if slots is runs[0] and runs.count(slots) == at_step + 1:
            memory = pool.memory(slots[0])
            tamper(memory.tensors, before.tensors)
            slots[0] = pool.take(memory)
        return prediction

    pool.step = step
    return backend


def forget_layer_1(tensors, before):
    tensors[2:] = before[2:]


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("memory", ["kv", "hidden"])
def test_an_honest_backend_passes(memory, reference):
    report = check(load(tiny_bundle(memory=memory)[0]).backend, reference, memory=memory)
    assert (report.passed, report.reference) == (True, reference)
    assert report.turnovers >= 3
    lengths = [segment.lengths for segment in report.segments]
    assert lengths[-1][0] < lengths[0][0]
    assert {0, 1, 8} <= {ragged for _, ragged in lengths}
    for segment in report.segments:
        assert (segment.drift.top1, len(segment.drift.memory)) == (1, 2)
        assert (segment.one_step is not None) == (reference == "eager")


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_stale_memory(precision, reference):
    report = check(tampered(2, forget_layer_1, precision=precision), reference, precision=precision)
    assert (report.failure.segment, report.failure.layer, report.failure.kind) == (2, 1, "drift")
    assert "segment 2, in layer 1's memory" in report.summary


def test_one_step_error_tells_drift_from_a_wrong_function():
    report = check(tampered(2, forget_layer_1), "eager")
    assert report.segments[3].drift.output > 0.01
    assert max(segment.one_step.output for segment in report.segments) < 1e-5


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "fault",
    [{"inclusive_window": True}, {"clamp_len": 8}],
    ids=["window off by one", "wrong clamp"],
)
def test_wrong_lengths(fault, precision, reference):
    checkpoint = tiny_bundle()[1]
    wrong = checkpoint.with_config(dataclasses.replace(checkpoint.config, **fault))
    failure = check(backend_of(wrong, precision), reference, precision=precision).failure
    # Segment 0 is too short to show either, and layer 0's memory comes before any attention.
    assert (failure.segment, failure.layer) == (1, 1)


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_swapped_layers(precision, reference):
    checkpoint = tiny_bundle()[1]
    weights = {
        f"layers.{1 - int(name[7])}{name[8:]}" if name.startswith("layers.") else name: tensor
        for name, tensor in checkpoint.weights.items()
    }
    swapped = backend_of(dataclasses.replace(checkpoint, weights=weights), precision)
    failure = check(swapped, reference, precision=precision).failure
    assert (failure.segment, failure.layer) == (0, 0)


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_nan(reference):
    report = check(tampered(1, lambda tensors, _: tensors[0].fill(np.nan)), reference)
    assert (report.failure.segment, report.failure.layer) == (1, 0)
    assert math.isnan(report.max_abs_error)
    assert "NaN" in report.summary


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_wrong_head(reference):
    checkpoint = tiny_bundle()[1]
    weights = checkpoint.weights | {
        "softmax.biases.0": checkpoint.weights["softmax.biases.0"] * 1.01
    }
    failure = check(backend_of(dataclasses.replace(checkpoint, weights=weights)), reference).failure
    assert (failure.segment, failure.layer) == (0, None)


def test_it_says_why_it_used_the_recording():
    bundle, _ = tiny_bundle()
    backend = load(bundle).backend
    assert "because the bundle's checkpoint" in check_parity(bundle, backend).reference_detail
    with pytest.raises(InputError, match="--checkpoint"):
        check_parity(bundle, backend, seed=1)
