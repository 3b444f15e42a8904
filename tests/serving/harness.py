"""Tiny models that read text, and a real tritonserver to put them on."""

import functools
import string
from contextlib import contextmanager

import numpy as np

from examples.local_server import find_server, serve
from tests.bundles import scratch_folder
from tests.install.prerequisites import missing
from tests.tiny import tiny_checkpoint
from txl_export import UnavailableError, export_bundle
from txl_export.text import ByteTokenizer, HuggingFaceTokenizer, WordTokenizer

# Both have the tiny model's 50 ids, in an order of their own.
LETTERS = f"{string.ascii_lowercase} \0\n.,{string.ascii_uppercase[:19]}"
WORDS = ["<eos>", "<unk>", "café", *(f"w{i}" for i in range(47))]


def text_bundle(kind="bytes"):
    return _text_bundle(kind)  # so that both ways of asking for the default share it


@functools.cache
def _text_bundle(kind):
    tokenizer = (
        ByteTokenizer(LETTERS.encode())
        if kind == "bytes"
        else WordTokenizer(WORDS, line_end="<eos>", raw=kind == "raw words")
    )
    checkpoint = tiny_checkpoint(tokenizer=tokenizer)
    return export_bundle(checkpoint, scratch_folder(), max_segment_len=8).bundle


def subwords(**marks):
    """A tokenizer.json of the same words, as transformers would save it."""
    words = ["<unk>", "a", "<s>", "</s>", *WORDS[4:]]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": words[i], "special": True} | flags for i in (2, 3)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(words)},
            "unk_token": "<unk>",
        },
    }
    return HuggingFaceTokenizer(definition, 50, **marks)


def random_text(seed, length):
    return "".join(np.random.default_rng(seed).choice(np.array(list(LETTERS), object), length))


def assert_same_losses(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


@contextmanager
def running(repository):
    try:
        find_server()
    except UnavailableError as error:
        missing(str(error))
    with serve(repository) as address:
        yield address
