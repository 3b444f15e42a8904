"""Saves XLNet models and tokenizers, and what transformers computes with them.

Run by a Python that has transformers 4.37.2: python xlnet_oracle.py FOLDER.
"""

import json
import sys
from pathlib import Path

import sentencepiece
import torch
import transformers
from transformers import XLNetConfig, XLNetTokenizer, XLNetTokenizerFast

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
    "beam": ("ForQuestionAnswering", {}),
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
        if name != "beam":
            (folder / f"{name}.json").write_text(json.dumps(record(model, fast)))
        # Many fine-tuned models have only spiece.model.
        (slow if name == "tagger" else fast).save_pretrained(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
