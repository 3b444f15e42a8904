"""Fine-tuned models, as their own libraries saved them, give those libraries' results from raw text."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.bundles import scratch_folder
from tests.cli.running import run
from tests.tasks.oracles import copy_with, finetuned, recorded, xlnet
from tests.upstream import SHARED
from txl_export import InputError, Predictor, export_bundle, load, load_checkpoint, save_checkpoint
from txl_export.tasks.labels import _characters

CASES = SHARED / "task-cases"
CLASSIFIERS = ["v5", "cut", "trained-cut", "mean", "unprojected", "choice"]
ADAPTERS = ["lora", "dora", "lora-patterns"]
SENTENCES = ["sentence", "sentence-modes", "sentence-prompt"]


@functools.cache
def predictor(source, **options):
    return exported(source, **options)


def exported(source, **options):
    options = {"target": "cpu", "segment_len": 8} | options
    return Predictor(load(export_bundle(source, scratch_folder(), **options).bundle))


def results(model, folder):
    """Each of the oracle's documents gives our result and its own."""
    rows = recorded(folder)
    documents = [
        d[0] if len(d) == 1 and isinstance(d, list) else d for d in (r["document"] for r in rows)
    ]
    return zip(model.run(documents), (row["outputs"] for row in rows), strict=True)


def assert_matches(model, folder):
    for ours, theirs in results(model, folder):
        np.testing.assert_allclose(
            ours.outputs, np.array(theirs, np.float32), atol=1e-4, rtol=0, strict=True
        )


@pytest.mark.parametrize("name", [*CLASSIFIERS, *ADAPTERS, *SENTENCES])
def test_outputs_match(name):
    assert_matches(predictor(finetuned(name)), finetuned(name))


@pytest.mark.parametrize("name", ["windowed", "unwindowed"])
def test_transformer_xls_classifier_matches(name):
    model = predictor(xlnet(name))
    assert_matches(model, xlnet(name))
    assert (model.task.kind, model("The dog sat.").unknown) == ("classify", 1)


def test_only_documents_that_were_cut_say_so():
    cut = [ours.truncated for ours, _ in results(predictor(finetuned("cut")), finetuned("cut"))]
    assert cut == [False, False, True, False, True, True, True]


def test_a_choice_is_named():
    ((ours, logits),) = results(predictor(finetuned("choice")), finetuned("choice"))
    choices, best = recorded(finetuned("choice"))[0]["document"]["choices"], int(np.argmax(logits))
    assert (ours.labels["choice"], ours.labels["label"]) == (best, choices[best])


def test_a_cross_encoder_gives_its_scores():
    for ours, score in results(predictor(finetuned("reranker")), finetuned("reranker")):
        assert ours.labels["probabilities"] == {"LABEL_0": pytest.approx(score, abs=1e-4)}


def test_xlnets_own_head_gives_the_same_answers():
    for ours, theirs in results(predictor(finetuned("beam")), finetuned("beam")):
        assert {key: ours.labels[key] for key in theirs} == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("tokens", "text"),
    [((0, 1), "the"), ((2, 4), "De\u0301nis"), ((7, 9), "sold ☃bread,"), ((13, 15), "京上")],
)
def test_an_answer_keeps_the_passages_own_spelling(tokens, text):
    passage = "the  De\u0301nis\nsold ☃bread, 北京上海"
    encoder = predictor(finetuned("beam")).encoder
    assert encoder.subwords.token_of(encoder.ids_of(passage)[7]) == "▁sold"
    tokens = (tokens[0] + 5, tokens[1] + 5) if text == "京上" else tokens
    assert passage[slice(*_characters(encoder, passage, *tokens))] == text


@pytest.mark.parametrize("name", ["beam", "sentence"])
def test_a_head_on_the_host_survives_saving(name, tmp_path):
    checkpoint = load_checkpoint(finetuned(name))
    save_checkpoint(checkpoint, tmp_path / "saved")
    again = load_checkpoint(tmp_path / "saved")
    assert (again.task, again.fingerprint()) == (checkpoint.task, checkpoint.fingerprint())
    torch.testing.assert_close(again.host_weights, checkpoint.host_weights, atol=0, rtol=0)


def test_a_sentence_model_in_the_layout_of_early_releases(tmp_path):
    old = shutil.copytree(finetuned("sentence"), tmp_path / "old")
    listed = json.loads((old / "modules.json").read_text())
    (body := old / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (old / name).rename(body / name)
    listed[0]["path"] = body.name
    (old / "modules.json").write_text(json.dumps(listed), "utf-8-sig")
    (body / "sentence_bert_config.json").write_text('{"max_seq_length": 18, "do_lower_case": true}')
    (old / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    torch.save(load_file(old / "2_Dense/model.safetensors"), old / "2_Dense/pytorch_model.bin")
    (old / "2_Dense/model.safetensors").unlink()
    shutil.rmtree(old / "5_Normalize")
    wanted = predictor(finetuned("sentence"))("the miller sold bread in rome").outputs
    np.testing.assert_allclose(
        exported(old)("THE Miller sold bread in Rome ").outputs, wanted, atol=1e-6
    )

    listed[2]["type"] = "sentence_transformers.models.LSTM"
    (old / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(InputError, match="has a LSTM module"):
        load_checkpoint(old)


def test_an_adapter_finds_its_base_or_names_it(tmp_path):
    moved = {"base_model_name_or_path": "/elsewhere/base"}
    folder = copy_with(finetuned("lora"), tmp_path / "lora", "adapter_config.json", **moved)
    with pytest.raises(
        InputError, match=r"base model '/elsewhere/base' is missing.*base_model=PATH"
    ):
        load_checkpoint(folder)
    with pytest.raises(InputError, match="doesn't fit its base model"):
        load_checkpoint(folder, overrides={"base_model": xlnet("pretrained")})
    wanted = load_checkpoint(finetuned("lora")).fingerprint()
    assert (
        load_checkpoint(folder, overrides={"base_model": finetuned("base")}).fingerprint() == wanted
    )
    shutil.copytree(finetuned("base"), tmp_path / "base")
    assert load_checkpoint(folder).fingerprint() == wanted


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("lora-headless", {}, "modules_to_save"),
        ("lora", {"peft_type": "IA3"}, "peft_type 'IA3'.*merge_and_unload"),
        ("lora", {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_checkpoint(
            copy_with(finetuned(name), tmp_path / "a", "adapter_config.json", **changes)
        )


def test_an_embedding_that_was_stored_under_the_heads_name(tmp_path):
    path = shutil.copytree(finetuned("base"), tmp_path / "a") / "model.safetensors"
    state = load_file(path)
    state["lm_loss.weight"] = state.pop("transformer.word_embedding.weight")
    save_file(state, path)
    assert load_checkpoint(path).fingerprint() == load_checkpoint(finetuned("base")).fingerprint()


@pytest.fixture
def lightning(tmp_path):
    """A .ckpt whose module has XLNet and a head of its own, which is also returned."""
    folder = shutil.copytree(xlnet("bare"), tmp_path / "run")
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(24, 7), torch.nn.ReLU(), torch.nn.Linear(7, 2))
    state = {f"xlnet.{k}": t for k, t in load_file(folder / "model.safetensors").items()}
    state |= {f"head.{k}": t for k, t in head.state_dict().items()} | {"loss.weight": torch.ones(2)}
    saved = {"pytorch-lightning_version": "2.5.5", "hyper_parameters": {"max_len": 100}}
    torch.save(saved | {"state_dict": state}, folder / "last.ckpt")
    return folder / "last.ckpt", head.requires_grad_(False)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_lightning_with_a_head_of_the_users_own(lightning, pooling):
    path, head = lightning
    names = {"outputs": ["head.0", "relu", "head.2"], "pooling": pooling, "labels": ["no", "yes"]}
    model, case = exported(path, name_map=names), recorded(xlnet("bare"))["documents"][2]
    states = torch.tensor(case["outputs"])
    logits, result = (
        head(states[-1] if pooling == "last" else states.mean(0)),
        model(case["texts"][0]),
    )
    np.testing.assert_allclose(result.outputs, logits, atol=1e-4)
    assert (result.labels["label"], model.max_length) == (names["labels"][logits.argmax()], 100)


def test_a_head_of_the_users_own_is_never_dropped_or_guessed_at(lightning):
    path, _ = lightning
    with pytest.raises(InputError, match=r"trained tensors beside the model \('state_dict.head"):
        load_checkpoint(path)
    with pytest.raises(InputError, match="has to run after mean pooling"):
        exported(path, name_map={"outputs": ["head.0", "relu", "head.2"]})("The cat", "mean")
    state = {
        f"transformer.{k}": t for k, t in load_file(path.with_name("model.safetensors")).items()
    }
    torch.save(state | {"classifier.weight": torch.ones(3, 24)}, path)
    with pytest.raises(InputError, match=r"unexpected tensor 'classifier.weight'.*\"outputs\""):
        load_checkpoint(path)  # transformers' tagger has the same names


@pytest.mark.skipif(not CASES.is_dir(), reason="the users' files are absent; set TXL_TEST_DATA")
@pytest.mark.parametrize("folder", sorted(CASES.glob("*")), ids=lambda folder: folder.name)
def test_models_from_public_reports(folder, tmp_path, monkeypatch):
    case = json.loads((folder / "case.json").read_text())
    keys = {
        "text": "text",
        "pair": "text_pair",
        "ids": "input_ids",
        "token_types": "token_type_ids",
    }
    line = json.dumps({keys.get(k, k): case[k] for k in (*keys, "attention_mask") if k in case})
    monkeypatch.chdir(folder)
    done = run("export", *case["export"], "-o", tmp_path / "b", "--for", "cpu", status=None)
    if not done.exit_code:
        done = run(
            "run", tmp_path / "b", "--outputs", *case.get("run", ()), stdin=line, status=None
        )
    if done.exit_code:
        assert re.search(case["may_refuse"], done.stderr)
        return
    found = json.loads(done.stdout)
    wanted = case.get("expect", {}) | ({"answer": case["answer"]} if "answer" in case else {})
    assert {key: found[key] for key in wanted} == wanted
    if "logits" in case:
        np.testing.assert_allclose(found["outputs"], case["logits"], atol=1e-4, rtol=0)
