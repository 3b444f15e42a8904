"""XLNet, against what transformers 4.37.2 computed with the same folders."""

import json
import shutil

import numpy as np
import pytest

from tests.cli.running import document, refusal, run
from tests.tasks.oracles import BACKENDS, SEGMENT, recorded, xlnet, xlnet_bundle
from txl_export import InputError, Predictor, export_bundle, load, load_checkpoint, save_checkpoint
from txl_export.tensorrt.target import builder_installed

MODELS = ("classifier", "tagger", "answerer", "pretrained", "bare", "first", "mean")


def predictor(name, backend=None, **options):
    return Predictor(load(xlnet_bundle(name, **options), backend))


def pooling_of(name):
    return None if name in ("classifier", "first", "mean") else "none"


def expected(name, case):
    """transformers gives a classifier's logits once for each segment."""
    segments = case["segments"]
    if name == "mean":
        length = len(case["encoded"]["input_ids"])
        return np.average(segments, 0, np.diff([*range(0, length, SEGMENT), length]))
    if name in ("classifier", "first"):
        return segments[0 if name == "first" else -1]
    return np.concatenate(segments)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0, strict=False)


def with_config(name, folder, **changes):
    shutil.copytree(xlnet(name), folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_ragged_batches_of_several_segments_match(name, backend):
    cases = recorded(xlnet(name))["documents"]
    assert max(len(case["segments"]) for case in cases) == 5
    # With no mem_len, transformers' memory has no limit, and 80 holds all of these documents.
    model = predictor(name, backend, **({"mem_len": 80} if name == "pretrained" else {}))
    results = model.run([case["encoded"] for case in cases], pooling_of(name), batch=5)
    for case, result in zip(cases, results, strict=True):
        assert_close(result.outputs, expected(name, case))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["classifier", "answerer"])
def test_a_padded_batch_matches_without_memory(name, backend):
    case = recorded(xlnet(name))
    padded = case["padded"]
    mask = np.array(padded["attention_mask"], bool)
    assert not mask[:, 0].all()
    rows = [dict(zip(padded, row, strict=True)) for row in zip(*padded.values(), strict=True)]
    ours = np.array([result.outputs for result in predictor(name, backend, mem_len=0).run(rows)])
    assert_close(ours, case["outputs"] * mask[..., None] if ours.ndim == 3 else case["outputs"])


@pytest.mark.parametrize("name", ["classifier", "tagger"], ids=["tokenizer.json", "spiece.model"])
def test_text_is_read_as_transformers_reads_it(name):
    model = predictor(name)
    for case in recorded(xlnet(name))["documents"]:
        if texts := case["texts"]:
            ids, types = model.model.bundle.tokenizer.encode_with_specials(*texts)
            assert ids.tolist() == case["encoded"]["input_ids"]
            assert types.tolist() == case["encoded"]["token_type_ids"]
            assert_close(model(texts if texts[1:] else texts[0]).outputs, expected(name, case))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("precision", "bound"), [("fp16", 0.02), ("bf16", 0.1), ("int8", 0.1), ("int4", 0.5)]
)
def test_every_precision_stays_near(precision, bound, backend):
    """The bounds are shares of the outputs' own spread, for an error's root mean square."""
    cases = recorded(xlnet("answerer"))["documents"]
    results = predictor("answerer", backend, precision=precision).run(c["encoded"] for c in cases)
    theirs = np.concatenate([expected("answerer", case) for case in cases])
    error = np.concatenate([result.outputs for result in results]) - theirs
    assert np.sqrt(np.mean(error**2)) < bound * theirs.std()


def test_a_class_is_named_with_its_probability():
    case = recorded(xlnet("classifier"))["documents"][0]
    powers = np.exp(expected("classifier", case))
    assert predictor("classifier")(case["texts"][0]).labels == {
        "label": ["bad", "so-so", "très bon"][powers.argmax()],
        "score": pytest.approx(powers.max() / powers.sum(), abs=1e-4),
    }
    assert predictor("first")(case["texts"][0]).labels == {}  # one output is a regression


def test_several_classes_may_apply(tmp_path):
    folder = with_config("classifier", tmp_path / "in", problem_type="multi_label_classification")
    model = Predictor(load(export_bundle(folder, tmp_path / "out", segment_len=SEGMENT).bundle))
    for case in recorded(xlnet("classifier"))["documents"]:
        logits, labels = np.array(expected("classifier", case)), model(case["encoded"]).labels
        assert labels["labels"] == np.array(["bad", "so-so", "très bon"])[logits > 0].tolist()
        assert_close(labels["scores"], 1 / (1 + np.exp(-logits[logits > 0])))


def test_each_token_of_the_text_gets_a_label():
    case = recorded(xlnet("tagger"))["documents"][0]
    tokens = predictor("tagger")(case["texts"][0]).labels["tokens"]
    assert "".join(token["token"] for token in tokens) == "▁The▁cat▁sat▁on▁the▁mat."
    best = expected("tagger", case).argmax(axis=1)[:-2]
    assert [token["label"] for token in tokens] == [f"LABEL_{i}" for i in best]


def test_the_answer_is_the_best_span_of_the_context():
    model = predictor("answerer")
    for case in recorded(xlnet("answerer"))["documents"][4:7]:
        logits, (question, context) = expected("answerer", case), case["texts"]
        inside = np.flatnonzero(np.array(case["encoded"]["token_type_ids"]) == 1)[:-1]
        spans = [(a, b) for a in inside for b in inside if 0 <= b - a < 30]
        start, end = max(spans, key=lambda span: logits[span[0], 0] + logits[span[1], 1])
        labels = model({"question": question, "context": context}).labels
        assert (labels["start"], labels["stop"]) == (start, end + 1)
        ids = case["encoded"]["input_ids"][start : end + 1]
        assert labels["answer"] == model.model.bundle.tokenizer.decode(ids).strip()


@pytest.mark.parametrize("name", ["classifier", "beam"])
def test_a_head_can_be_left_out(name):
    checkpoint = load_checkpoint(xlnet(name), overrides={"output_widths": []})
    assert (checkpoint.config.hidden_width, checkpoint.task["kind"]) == (24, "embed")


def test_the_task_survives_saving(tmp_path):
    checkpoint = load_checkpoint(xlnet("classifier"))
    save_checkpoint(checkpoint, tmp_path / "saved")
    again = load_checkpoint(tmp_path / "saved")
    assert (again.task, again.fingerprint()) == (checkpoint.task, checkpoint.fingerprint())


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("beam", {}, "beam-search head"),
        ("tagger", {"same_length": True}, "same_length is not Transformer-XL's"),
        ("bare", {"ff_activation": "swish"}, "ff_activation 'swish'"),
        ("bare", {"attn_type": [0]}, "attn_type"),
        ("classifier", {"summary_type": "attn"}, "summary_type 'attn'"),
        ("classifier", {"summary_type": "mean"}, "summary_type 'mean'"),
    ],
)
def test_what_we_lack_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_checkpoint(with_config(name, tmp_path, **changes))


def test_pretraining_settings_are_named(tmp_path):
    notes = load_checkpoint(with_config("bare", tmp_path, reuse_len=8, bi_data=True)).notes
    assert [note.split()[0] for note in notes[:2]] == ["reuse_len", "bi_data"]


@pytest.mark.parametrize("name", ["pretrained", "tagger"])
def test_generation_is_refused_by_name(name):
    assert "two-stream" in refusal("generate", xlnet_bundle(name).folder, "--prompt", "The")


def test_a_classifier_never_skips_text_in_silence():
    with pytest.raises(InputError, match=r"17 tokens.*--mem-len"):
        predictor("classifier", mem_len=0)(np.arange(SEGMENT + 1))


def test_the_other_commands_take_it(tmp_path):
    folder = xlnet_bundle("classifier").folder
    assert document("parity", folder)["passed"]
    run("bench", folder, "--steps", 2)
    run("package", folder, "-o", tmp_path / "repository")
    if builder_installed():
        run("build", folder, "-o", tmp_path / "engine")
