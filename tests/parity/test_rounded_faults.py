"""Under coarse rounding, plain parity catches each fault that matters, and passes whole bundles."""

import dataclasses
import functools
import shutil

import numpy as np
import onnx
import pytest

from tests.bundles import demo_bundle, tiny_bundle
from tests.cli.running import document, reseal
from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint
from txl_export import check_parity, export_bundle, load, load_checkpoint
from txl_export.parity.check import cpu_backends
from txl_export.parity.compare import Recording

MATRICES = ["project", "output", "expand", "contract"]
# Prose that the demo model was not trained on.
TEXT = (
    b"The old man rose from his chair and went to the window. It was already late, and the horses "
    b"had not been brought round. He thought of his son, who had written only once since the army "
    b"had crossed the river, and of what he would say to him when he came home. In the next room "
    b"the ladies were talking in low voices about the ball, and he could hear that his daughter was "
    b'laughing. "Well, what is it?" he asked, without turning his head, when the door was opened. '
    b"The servant said that an officer had come from Moscow and wished to see him at once.\n"
)


@functools.cache
def whole_perplexity(precision):
    return load(demo_bundle(precision), "onnxruntime", threads=1).score(TEXT).perplexity


def stored(folder, name):
    """A tensor's bytes in weights.bin, to write to."""
    graph = onnx.load(folder / "body.onnx", load_external_data=False).graph
    (tensor,) = (t for t in graph.initializer if t.name == name)
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    return np.memmap(folder / "weights.bin", np.uint8, "r+", place.offset, place.length)


def faults_in(folder, layer):
    """For each matrix, faults from slight to gross. Each is undone when the next is asked for."""
    for matrix in MATRICES:
        name = f"layer_{layer}/{matrix}"
        weights, scales = stored(folder, name), stored(folder, f"{name}_scales").view(np.float32)
        other, part = stored(folder, f"layer_{(layer + 1) % 4}/{matrix}"), len(weights) // 6
        changes = {
            "a sixth lost": (weights[:part], 0),
            "scaled": (scales, scales * 1.4),
            "the next layer's": (weights, other),
        }
        for fault, (target, values) in changes.items():
            before, target[:] = target.copy(), values
            reseal(folder)
            yield f"{name}: {fault}"
            target[:] = before


@pytest.mark.parametrize(("layer", "precision"), [*enumerate(["int8", "int4"] * 2)])
def test_each_fault_that_moves_perplexity_by_5_percent_is_caught(precision, layer, tmp_path):
    folder, mattered = shutil.copytree(demo_bundle(precision).folder, tmp_path / "b"), 0
    for fault in faults_in(folder, layer):
        model = load(folder, "onnxruntime", threads=1)
        if abs(model.score(TEXT).perplexity / whole_perplexity(precision) - 1) > 0.05:
            mattered += 1
            assert not check_parity(folder, model.backend, reference="recorded").passed, fault
    assert mattered >= 4


@pytest.mark.parametrize("reference", ["auto", "recorded"])
def test_a_zeroed_last_layer_fails_the_plain_command(reference, tmp_path):
    folder = shutil.copytree(demo_bundle("int8").folder, tmp_path / "b")
    for matrix in MATRICES:
        stored(folder, f"layer_3/{matrix}")[:] = 0
    reseal(folder)
    report = document("parity", folder, "--reference", reference, "--threads", 1, status=1)
    assert report["divergence"]["nats"] > 10 * report["divergence"]["limit"]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_fault_in_the_last_layer_shows_on_every_backend(precision, tmp_path):
    """No memory holds that layer's output, and its error is well within the plain tolerance."""
    checkpoint = load_checkpoint("demo")
    checkpoint.weights["layers.3.feed_forward.contract.weight"] *= 0.6
    wrong = export_bundle(checkpoint, tmp_path, precision=precision).bundle
    for name in cpu_backends(wrong):
        backend = load(wrong, name, threads=1).backend
        assert check_parity(wrong, backend, reference="recorded").passed
        report = check_parity(demo_bundle(precision), backend, reference="recorded")
        assert report.failure.kind == "divergence"


TABLES = {"d_head": 7, "vocab_size": 3000, "cutoffs": (1200,)}


@pytest.mark.parametrize(
    ("changes", "precision"),
    [
        ({}, "bf16"),
        ({}, "int4"),
        (FORK, "int8"),
        (XLNET, "int4"),
        (AGENT, "bf16"),
        (TABLES, "int8"),
    ],
)
def test_sound_bundles_of_random_weights_pass(changes, precision, tmp_path):
    checkpoint = tiny_checkpoint(**changes)
    result = export_bundle(checkpoint, tmp_path, precision=precision, max_segment_len=16)
    live = check_parity(result.bundle, checkpoint=checkpoint)
    assert all(report.passed and report.divergence for report in [live, *result.parity])


def test_a_model_with_no_vocabulary_is_held_to_its_rounded_weights_too(tmp_path):
    right, wrong = tiny_checkpoint(**XLNET), tiny_checkpoint(**XLNET)
    wrong.weights["layers.1.feed_forward.contract.weight"] *= 0.6
    bundle = export_bundle(wrong, tmp_path, precision="int4", target="cpu").bundle
    assert check_parity(bundle, checkpoint=right).failure.kind == "divergence"


def test_the_text_is_likely_to_the_model():
    bundle = demo_bundle("int8")
    ids = Recording.of(bundle).likely.ids[:, 0, :-1].ravel()
    assert load(bundle, threads=1).score(ids).perplexity < 20  # random bytes give thousands


def test_a_bundle_from_before_likely_text_passes_and_says_what_it_missed(tmp_path):
    bundle, checkpoint = tiny_bundle(precision="int8")
    folder = shutil.copytree(bundle.folder, tmp_path / "b")
    recording = Recording.of(bundle)
    dataclasses.replace(recording, likely=None).save(folder / "reference.safetensors")
    reseal(folder)
    report = check_parity(folder)
    assert (report.passed, report.divergence) == (True, None)
    assert any("only gross faults" in note for note in report.notes)
    assert check_parity(folder, checkpoint=checkpoint).divergence.passed
