"""XLNet, against what transformers 4.37.2 computed with the same folders."""

import itertools

import numpy as np
import onnxruntime
import pytest

from tests.cli.running import document, refusal, run
from tests.tasks.oracles import BACKENDS, SEGMENT, copy_with, recorded, xlnet, xlnet_bundle
from txl_export import InputError, Predictor, export_bundle, load, load_checkpoint
from txl_export.tensorrt.target import builder_installed

LABELS = ["bad", "so-so", "très bon"]
SIMPLE = {"model_class": "MultiLabelClassificationModel", "threshold": [0.3, 0.5, 0.7]}
SIMPLE |= {"labels_list": ["c", "a", "b"], "max_seq_length": 90}
MODELS = ("classifier", "tagger", "answerer", "pretrained", "bare", "first", "mean")


def predictor(name, backend=None, **options):
    return Predictor(load(xlnet_bundle(name, **options), backend))


def pooling_of(name):
    return None if name in ("classifier", "first", "mean") else "none"


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0, strict=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_each_document_of_a_batch_gets_one_call_of_transformers(name, backend):
    cases = recorded(xlnet(name))["documents"]
    assert max(len(case["encoded"]["input_ids"]) for case in cases) > 4 * SEGMENT
    model = Predictor(load(xlnet_bundle(name), backend, segment_len=5))
    results = model.run([case["encoded"] for case in cases], pooling_of(name), batch=5)
    for case, result in zip(cases, results, strict=True):
        assert_close(result.outputs, case["outputs"])
        assert not result.truncated


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["tagger", "bare"])
def test_a_stream_with_memory_matches_transformers_mems(name, backend):
    model = load(xlnet_bundle(name, mem_len=20), backend)
    for case in recorded(xlnet(name))["documents"][:-1]:
        ids, types = case["encoded"]["input_ids"], case["encoded"]["token_type_ids"]
        (found,) = model.step([model.stream()], [ids], "hidden", token_types=[types])
        assert_close(found, np.concatenate(case["segments"]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["classifier", "answerer"])
def test_a_padded_batch_matches_without_memory(name, backend):
    case = recorded(xlnet(name))
    padded = case["padded"]
    mask = np.array(padded["attention_mask"], bool)
    assert not mask[:, 0].all()
    rows = [dict(zip(padded, row, strict=True)) for row in zip(*padded.values(), strict=True)]
    ours = np.array([result.outputs for result in predictor(name, backend).run(rows)])
    assert_close(ours, case["outputs"] * mask[..., None] if ours.ndim == 3 else case["outputs"])


def test_model_onnx_takes_the_tokenizers_batch_as_it_is():
    case, path = recorded(xlnet("classifier")), xlnet_bundle("classifier").folder / "model.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {key: np.array(rows) for key, rows in case["padded"].items()})
    assert_close(logits[:, -1], case["outputs"])


@pytest.mark.parametrize(
    ("name", "mask"), [("classifier", [1, 1, 0]), ("first", [0, 1, 1]), ("mean", [0, 1, 1])]
)
def test_a_summary_of_padding_is_refused(name, mask):
    with pytest.raises(InputError, match="would come from their padding"):
        predictor(name)({"input_ids": [9, 4, 3], "attention_mask": mask})


def test_a_model_that_was_trained_to_read_padding_is_refused(tmp_path):
    padding = {"strategy": {"Fixed": 16}, "direction": "Right"}
    folder = copy_with(xlnet("classifier"), tmp_path / "a", "tokenizer.json", padding=padding)
    with pytest.raises(InputError, match=r"pads every text on the right.*fuse"):
        load_checkpoint(folder)


@pytest.mark.parametrize("name", ["classifier", "tagger"], ids=["tokenizer.json", "spiece.model"])
def test_text_is_read_as_transformers_reads_it(name):
    model = predictor(name)
    for case in recorded(xlnet(name))["documents"]:
        if texts := case["texts"]:
            document = texts if texts[1:] else texts[0]
            (excerpt,) = model.prepare(document).excerpts
            assert excerpt.inputs.tolist() == case["encoded"]["input_ids"]
            assert excerpt.token_types.tolist() == case["encoded"]["token_type_ids"]
            assert_close(model(document).outputs, case["outputs"])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("precision", "bound"), [("fp16", 0.02), ("bf16", 0.1), ("int8", 0.1), ("int4", 0.5)]
)
def test_every_precision_stays_near(precision, bound, backend):
    """The bounds are shares of the outputs' own spread, for an error's root mean square."""
    cases = recorded(xlnet("answerer"))["documents"]
    results = predictor("answerer", backend, precision=precision).run(c["encoded"] for c in cases)
    theirs = np.concatenate([np.array(case["outputs"]) for case in cases])
    error = np.concatenate([result.outputs for result in results]) - theirs
    assert np.sqrt(np.mean(error**2)) < bound * theirs.std()


def test_a_class_is_named_with_its_probability():
    case = recorded(xlnet("classifier"))["documents"][0]
    powers = np.exp(np.array(case["outputs"]))
    assert predictor("classifier")(case["texts"][0]).labels == {
        "label": LABELS[powers.argmax()],
        "score": pytest.approx(powers.max() / powers.sum(), abs=1e-4),
        "probabilities": pytest.approx(
            dict(zip(LABELS, powers / powers.sum(), strict=True)), abs=1e-4
        ),
    }
    assert predictor("first")(case["texts"][0]).labels == {}  # one output is a regression


@pytest.mark.parametrize(
    ("file", "changes", "names", "threshold"),
    [
        ("config.json", {"problem_type": "multi_label_classification"}, LABELS, 0.5),
        (
            "config.json",
            {"architectures": ["XLNetForMultiLabelSequenceClassification"]},
            LABELS,
            0.5,
        ),
        ("model_args.json", SIMPLE, ["c", "a", "b"], [0.3, 0.5, 0.7]),
    ],
)
def test_several_classes_may_apply(tmp_path, file, changes, names, threshold):
    folder = copy_with(xlnet("classifier"), tmp_path / "in", file, **changes)
    model = Predictor(
        load(export_bundle(folder, tmp_path / "out", target="cpu", segment_len=16).bundle)
    )
    assert model.max_length == changes.get("max_seq_length", SEGMENT)  # as the tokenizer last cut
    for case in recorded(xlnet("classifier"))["documents"][:2]:
        scores, labels = 1 / (1 + np.exp(-np.array(case["outputs"]))), model(case["encoded"]).labels
        assert labels["labels"] == np.array(names)[scores > threshold].tolist()
        assert_close(labels["scores"], scores[scores > threshold])
        assert_close(list(labels["probabilities"].values()), scores)


def test_each_token_of_the_text_gets_a_label():
    case = recorded(xlnet("tagger"))["documents"][0]
    tokens = predictor("tagger")(case["texts"][0]).labels["tokens"]
    assert "".join(token["token"] for token in tokens) == "▁The▁cat▁sat▁on▁the▁mat."
    best = np.array(case["outputs"]).argmax(axis=1)[:-2]
    assert [token["label"] for token in tokens] == [f"LABEL_{i}" for i in best]


def test_the_answer_is_the_pipelines_slice_of_the_passage():
    for question, passage, answer, score in recorded(xlnet("answers")):
        labels = predictor("answerer")({"question": question, "context": passage}).labels
        assert labels["answer"] == passage[labels["start"] : labels["end"]] == answer
        assert labels["score"] == pytest.approx(score, abs=1e-4)


def test_a_long_passage_is_read_in_windows_that_overlap():
    model = Predictor(load(xlnet_bundle("answerer")), max_length=24)
    passage = " ".join(["The cat sat on the mat."] * 3 + ["A naïve dog ran to the Café."] * 3)
    ids, document = model.encoder.ids_of(passage), model.prepare(("Who sat?", passage))
    spans = [range(w.offset + w.text.start, w.offset + w.text.stop) for w in document.excerpts]
    assert (spans[0].start, spans[-1].stop, document.truncated) == (0, len(ids), False)
    assert all(later.start < span.stop - 2 for span, later in itertools.pairwise(spans))
    alone = [
        model({"input_ids": w.inputs, "token_type_ids": w.token_types}) for w in document.excerpts
    ]
    best, span = max(zip(alone, spans, strict=True), key=lambda pair: pair[0].labels["score"])
    labels = model(("Who sat?", passage)).labels
    assert labels["score"] == pytest.approx(best.labels["score"], abs=1e-5)
    assert len(model.encoder.ids_of(passage[: labels["end"]])) >= span.start + best.labels["stop"]
    assert (
        len(model.encoder.ids_of(passage[: labels["start"]].rstrip()))
        <= span.start + best.labels["start"]
    )


def test_a_head_can_be_left_out():
    checkpoint = load_checkpoint(xlnet("classifier"), overrides={"output_widths": []})
    assert (checkpoint.config.hidden_width, checkpoint.task["kind"]) == (24, "embed")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("tagger", {"same_length": True}, "same_length is not Transformer-XL's"),
        ("bare", {"ff_activation": "swish"}, "ff_activation 'swish'"),
        ("bare", {"attn_type": [0]}, "attn_type"),
        ("classifier", {"summary_type": "attn"}, "summary_type 'attn'"),
    ],
)
def test_what_we_lack_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_checkpoint(copy_with(xlnet(name), tmp_path / "a", **changes))


@pytest.mark.parametrize("name", ["pretrained", "tagger"])
def test_generation_is_refused_by_name(name):
    assert "two-stream" in refusal("generate", xlnet_bundle(name).folder, "--prompt", "The")


def test_a_long_document_is_cut_and_the_result_says_so():
    case, bundle = recorded(xlnet("classifier")), xlnet_bundle("classifier")
    pairs = [document["texts"] for document in case["documents"][4:7]]
    results = list(Predictor(load(bundle), max_length=SEGMENT).run(pairs))
    assert_close([result.outputs for result in results], case["outputs"])
    lengths = [len(document["encoded"]["input_ids"]) for document in case["documents"][4:7]]
    assert [result.truncated for result in results] == [n > SEGMENT for n in lengths] != [False] * 3

    text, ids = case["documents"][2]["texts"][0], case["documents"][2]["encoded"]
    by_text, by_ids = Predictor(load(bundle), max_length=9).run([text, ids])
    assert_close(by_ids.outputs, by_text.outputs)
    with pytest.raises(InputError, match="export it again with --max-length 81"):
        Predictor(load(bundle), max_length=81)


def test_the_other_commands_take_it(tmp_path):
    folder = xlnet_bundle("classifier").folder
    assert document("parity", folder)["passed"]
    run("bench", folder, "--steps", 2)
    run("package", folder, "-o", tmp_path / "repository")
    if builder_installed():
        run("build", folder, "-o", tmp_path / "engine")
