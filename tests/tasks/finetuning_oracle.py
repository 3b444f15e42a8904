"""Saves fine-tuned XLNets with transformers 5, peft and sentence-transformers, and their results.

Run by a Python that has those: python finetuning_oracle.py FOLDER.
"""

import json
import string
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

WORDS = ["the", "miller", "sold", "bread", "in", "Rome", "who", "baker", "bought", "salt"]
SPECIALS = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
PIECES = [*((word, 0.0) for word in SPECIALS), *((f"▁{word}", -2.0) for word in WORDS)]
PIECES += [(letter, -5.0) for letter in f"▁北京上海{string.ascii_letters},.?"]
LONG = "the baker bought salt in Oslo, and then Dénis the miller sold bread in Rome."
TEXTS = ["the miller sold bread in Rome", "Who?", LONG]
PAIRS = [("who sold bread", TEXTS[0]), (LONG, "salt"), (LONG, LONG[4:]), (LONG[9:], LONG)]
LORA = {"r": 3, "lora_alpha": 5, "target_modules": ["layer_1", "layer_2", "word_embedding"]}
HEAD = {"task_type": "SEQ_CLS", "modules_to_save": ["sequence_summary", "logits_proj"]}
ADAPTERS = {
    "lora": LORA | HEAD,
    "dora": LORA | HEAD | {"use_dora": True, "use_rslora": True, "bias": "lora_only"},
    "lora-patterns": LORA
    | HEAD
    | {"rank_pattern": {"layer_2": 1}, "alpha_pattern": {"0.ff.layer_1": 9}},
    "lora-headless": LORA | {"task_type": "SEQ_CLS"},
}


def randomised(model):
    for name, parameter in model.eval().named_parameters():
        if parameter.requires_grad:  # large enough for every term to matter
            parameter.normal_(float(name.endswith("norm.weight") or "magnitude" in name), 0.25)
    return model


def xlnet(folder, kind, tokenizer_settings=None, **settings):
    tokenizer = hf.XLNetTokenizer(PIECES, **tokenizer_settings or {})
    sizes = {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24}
    config = hf.XLNetConfig(vocab_size=len(tokenizer), **sizes, **settings)
    model = randomised(getattr(hf, f"XLNet{kind}")(config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def record(folder, documents, results):
    rows = [{"document": d, "outputs": r} for d, r in zip(documents, results, strict=True)]
    folder.with_suffix(".json").write_text(json.dumps(rows, default=lambda array: array.tolist()))


def record_logits(folder, model, tokenizer, **cutting):
    documents = [*zip(TEXTS), *PAIRS]
    encoded = [tokenizer(*texts, return_tensors="pt", **cutting) for texts in documents]
    record(folder, documents, [model(**each).logits[0] for each in encoded])


def classifiers(root):
    kind, names = "ForSequenceClassification", ["input_ids", "token_type_ids", "attention_mask"]
    record_logits(root / "v5", *xlnet(root / "v5", kind, num_labels=3))
    cut = {"model_max_length": 14, "truncation_side": "left", "model_input_names": names}
    record_logits(root / "cut", *xlnet(root / "cut", kind, cut), truncation=True)
    record_logits(root / "mean", *xlnet(root / "mean", kind, summary_type="mean"))
    record_logits(root / "unprojected", *xlnet(root / "unprojected", kind, summary_use_proj=False))
    model, tokenizer = xlnet(root / "trained-cut", kind)
    record_logits(root / "trained-cut", model, tokenizer, truncation=True, max_length=12)
    tokenizer.save_pretrained(root / "trained-cut")  # it now records how it was last called

    model, tokenizer = xlnet(root / "choice", "ForMultipleChoice")
    batch = tokenizer([TEXTS[0]] * 3, TEXTS, padding=True, return_tensors="pt")
    logits = model(**{key: values[None] for key, values in batch.items()}).logits
    record(root / "choice", [{"text": TEXTS[0], "choices": TEXTS}], logits)

    xlnet(root / "reranker-base", kind, num_labels=1)
    reranker = CrossEncoder(str(root / "reranker-base"), max_length=20)
    reranker.save(str(root / "reranker"), create_model_card=False)
    record(root / "reranker", PAIRS, reranker.predict(PAIRS))


def beam_answers(folder):
    model, tokenizer = xlnet(folder, "ForQuestionAnswering", start_n_top=3, end_n_top=20)
    documents, found = [("who sold bread", LONG), ("salt?", LONG[:52])], []
    for question, passage in documents:
        encoded = tokenizer(passage, question, return_tensors="pt")
        hidden = torch.tensor([[float(part != 0) for part in encoded.sequence_ids()]])
        hidden[0, -1] = 0
        result = model(**encoded, p_mask=hidden)
        starts = result.start_top_index.repeat(1, 20)[0].tolist()
        scores = (result.start_top_log_probs.repeat(1, 20) * result.end_top_log_probs)[0].tolist()
        spans = zip(scores, starts, result.end_top_index[0].tolist(), strict=True)
        last = encoded.sequence_ids().index(None)
        score, start, end = max(
            span for span in spans if span[1] <= span[2] < min(last, span[1] + 30)
        )
        first, final = (encoded.word_to_chars(encoded.token_to_word(i)) for i in (start, end))
        answer = {"answer": passage[first.start : final.end], "score": score}
        found.append(answer | {"no_answer_score": result.cls_logits.sigmoid().item()})
    record(folder, documents, found)


def adapters(root):
    _, tokenizer = xlnet(root / "base", "LMHeadModel")
    for name, settings in ADAPTERS.items():
        base = hf.AutoModelForSequenceClassification.from_pretrained(root / "base", num_labels=3)
        model = randomised(peft.get_peft_model(base, peft.LoraConfig(**settings)))
        model.save_pretrained(root / name)
        record_logits(root / name, model, tokenizer)


def sentence_models(root):
    every_mode = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    dense = [modules.Dense(16, 9), modules.Dense(9, 9, False, torch.nn.GELU(), use_residual=True)]
    prompted = {
        "prompts": {"query": "who sold "},
        "default_prompt_name": "query",
        "truncate_dim": 7,
    }
    cases = {
        "sentence": ([modules.Pooling(16), *dense, modules.Dropout(), modules.Normalize()], {}),
        "sentence-modes": ([modules.Pooling(16, every_mode), modules.LayerNorm(96)], {}),
        "sentence-prompt": (
            [
                modules.Pooling(16, ("weightedmean", "max"), False),
                modules.Dense(32, 8, use_residual=True),
            ],
            prompted,
        ),
    }
    for name, (later, settings) in cases.items():
        first = modules.Transformer(str(root / "base"), max_seq_length=18)
        model = randomised(SentenceTransformer(modules=[first, *later], **settings))
        model.save(str(root / name), create_model_card=False)
        record(root / name, zip(TEXTS), SentenceTransformer(str(root / name)).encode(TEXTS))


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.no_grad():
        root = Path(sys.argv[1])
        classifiers(root)
        beam_answers(root / "beam")
        adapters(root)
        sentence_models(root)
