"""Saves XLNet models and tokenizers, and what transformers computes with them.

Run by a Python that has transformers 4.37.2: python xlnet_oracle.py FOLDER.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers
from transformers import XLNetConfig, XLNetTokenizer, XLNetTokenizerFast
from transformers.pipelines.question_answering import QuestionAnsweringPipeline, select_starts_ends

SEGMENT = 16
SIZES = {"d_model": 24, "n_layer": 2, "n_head": 3, "d_inner": 40, "mem_len": 20}
SENTENCES = [
    "The cat sat on the mat.",
    "Who sat?",
    "In 1999, a naïve dog  ``ran'' to the Café, and 12, or 13, cats ran after it.",
    "No",
]
PAIRS = [("Who sat?", SENTENCES[0]), ("Who ran to the mat?", SENTENCES[2]), ("No", "A dog")]
CASES = {
    "classifier": (
        "ForSequenceClassification",
        {"id2label": {0: "bad", 1: "so-so", 2: "très bon"}},
    ),
    "tagger": ("ForTokenClassification", {"num_labels": 4, "attn_type": "uni", "clamp_len": 5}),
    "answerer": ("ForQuestionAnsweringSimple", {"clamp_len": 5, "ff_activation": "gelu_new"}),
    "pretrained": ("LMHeadModel", {"mem_len": None, "same_length": True}),
    "bare": ("Model", {"ff_activation": "relu", "layer_norm_eps": 0.01}),
    "first": ("ForSequenceClassification", {"summary_type": "first", "num_labels": 1}),
    "mean": ("ForSequenceClassification", {"summary_type": "mean", "summary_activation": None}),
}


def make_tokenizers(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [*SENTENCES, "12, 12, 12, 1999, 1999, " * 3, *map(" ".join, PAIRS)] * 3
        ),
        model_prefix=str(folder / "spiece"),
        vocab_size=64,
        hard_vocab_limit=False,
        split_by_number=False,
        control_symbols=["<cls>", "<sep>", "<pad>", "<mask>", "<eod>"],
        user_defined_symbols=["<eop>"],
        minloglevel=2,
    )
    pieces = str(folder / "spiece.model")
    return XLNetTokenizer(pieces), XLNetTokenizerFast(pieces)


def outputs_of(model, encoded, **options):
    result = model(**encoded, use_mems=True, **options)
    if isinstance(model, transformers.XLNetLMHeadModel):
        result = model.transformer(**encoded, use_mems=True, **options)
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], dim=-1), result.mems
    return result.get("logits", result.get("last_hidden_state")), result.mems


def in_segments(model, encoded):
    """One document, with memory: each segment's outputs."""
    memory, found = None, []
    for start in range(0, encoded["input_ids"].shape[1], SEGMENT):
        part = {key: values[:, start : start + SEGMENT] for key, values in encoded.items()}
        outputs, memory = outputs_of(model, part, mems=memory)
        found.append(outputs[0].tolist())
    return found


def record(model, tokenizer):
    encoded = [tokenizer(*texts, return_tensors="pt") for texts in [*zip(SENTENCES), *PAIRS]]
    for length in (1, SEGMENT, 2 * SEGMENT + 1, 5 * SEGMENT - 3):
        ids = torch.randint(len(tokenizer), (1, length))
        encoded.append({"input_ids": ids, "token_type_ids": torch.randint(3, (1, length))})
    encoded.append({"input_ids": ids})
    texts = [*zip(SENTENCES), *PAIRS]
    documents = [
        {"texts": texts[i] if i < len(texts) else None, "segments": in_segments(model, each)}
        | {"outputs": outputs_of(model, each)[0][0].tolist()}
        | {"encoded": {key: values[0].tolist() for key, values in each.items()}}
        for i, each in enumerate(encoded)
    ]
    if model.config.attn_type == "uni":  # transformers can't mask a batch in one direction
        return {"documents": documents}
    padded = tokenizer(
        *zip(*PAIRS, strict=True),
        padding=True,
        truncation=True,
        max_length=SEGMENT,
        return_tensors="pt",
    )
    batch = {key: values.tolist() for key, values in padded.items()}
    return {
        "documents": documents,
        "padded": batch,
        "outputs": outputs_of(model, padded)[0].tolist(),
    }


def answers(model, tokenizer):
    """The pipeline's spans. It lets an answer stray out of the passage, so only those within count."""
    found = []
    for question, passage in itertools.product(
        ["Who sat?", "Who ran to the mat?"], SENTENCES[:3:2]
    ):
        encoded = tokenizer(passage, question, return_tensors="pt")
        starts, ends = outputs_of(model, encoded)[0][0].T.numpy()[:, None]
        outside = [[part != 0 for part in encoded.sequence_ids()]]
        (start,), (end,), *_ = select_starts_ends(
            starts, ends, np.int64(outside), None, max_answer_len=30
        )
        first, last = QuestionAnsweringPipeline.get_indices(None, encoded[0], start, end, 0, True)
        score = torch.tensor(starts).softmax(1)[0, start] * torch.tensor(ends).softmax(1)[0, end]
        found.append([question, passage, passage[first:last].strip(), score.item()])
    return found


def transformer_xl_classifiers(folder):
    words = ["<eos>", "<unk>", "The", "cat", "sat", "on", "the", "mat", ".", "?", "Who", ","]
    (folder / "words.txt").write_text("\n".join(words))
    tokenizer = transformers.TransfoXLTokenizer(vocab_file=str(folder / "words.txt"))
    texts = [*SENTENCES[:2], "The cat sat,\nthe dog sat on the mat. " * 9]
    sizes = {"d_model": 16, "d_embed": 16, "n_head": 2, "d_head": 8, "d_inner": 24, "n_layer": 2}
    for name, same_length in (("windowed", True), ("unwindowed", False)):
        settings = {"cutoffs": [5], "div_val": 2, "mem_len": 7, "same_length": same_length}
        config = transformers.TransfoXLConfig(
            len(words), num_labels=3, pad_token_id=0, **sizes, **settings
        )
        model = transformers.TransfoXLForSequenceClassification(config).eval()
        for key, parameter in model.named_parameters():
            parameter.normal_(float(key.endswith("norm.weight")), 0.25)
        model.save_pretrained(folder / name)
        shutil.copy(folder / "words.txt", folder / name / "vocab.txt")
        ids = [tokenizer(text).input_ids for text in texts] + [[2, 3, 4, 0, 0]]
        logits = [model(torch.tensor([row])).logits[0].tolist() for row in ids]
        rows = zip([*zip(texts), {"input_ids": ids[-1]}], logits, strict=True)
        (folder / f"{name}.json").write_text(
            json.dumps([{"document": d, "outputs": o} for d, o in rows])
        )


@torch.no_grad()
def main(folder):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    slow, fast = make_tokenizers(folder)
    for name, (kind, settings) in CASES.items():
        config = XLNetConfig(vocab_size=len(fast), **SIZES | settings)
        model = getattr(transformers, f"XLNet{kind}")(config).eval()
        for key, parameter in model.named_parameters():  # large enough for every term to matter
            parameter.normal_(float(key.endswith("norm.weight")), 0.25)
        model.save_pretrained(folder / name, safe_serialization=name != "tagger")
        (folder / f"{name}.json").write_text(json.dumps(record(model, fast)))
        # Many fine-tuned models have only spiece.model.
        (slow if name == "tagger" else fast).save_pretrained(folder / name)
        if name == "answerer":
            (folder / "answers.json").write_text(json.dumps(answers(model, fast)))
    transformer_xl_classifiers(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
