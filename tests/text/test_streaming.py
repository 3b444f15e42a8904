"""Ids depend on the text alone: not on how it was saved, nor on where it was cut."""

import random
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.samples import TOKENIZERS, encode_pieces
from txl_export.errors import InputError
from txl_export.text import byte_pairs, moses

CLEAN = "The cat's café , 1,000.5\n\nthe (well-known ) cat.\n"
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no-final-newline": CLEAN[:-1].encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "bom-in-a-string": "\ufeff" + CLEAN,
    "utf-16-be-bom": ("\ufeff" + CLEAN).encode("utf-16-be"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
}
PARTS = [
    "The",
    "the",
    "cat",
    "café",
    "😀",
    " ",
    " ",
    "\n",
    "\r\n",
    "\t",
    ".",
    "-",
    "1,000",
    "'s",
    "<unk>",
]


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["wt103", "ptb", "lm1b", "moses", "text8", "pairs"])
def test_a_saved_file_encodes_like_the_clean_one(name, form):
    clean = (
        CLEAN.replace(" ", "\t") if (name, form) == ("pairs", "tabs") else CLEAN
    )  # GPT-2 has tabs
    expected, data = encode_pieces(TOKENIZERS[name], [clean]), SAVED[form]
    assert encode_pieces(TOKENIZERS[name], [data]) == expected
    assert encode_pieces(TOKENIZERS[name], [data[i : i + 1] for i in range(len(data))]) == expected


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.sampled_from(PARTS), max_size=40), st.lists(st.integers(0, 120)))
def test_cuts_make_no_difference(name, parts, cuts):
    data = "".join(parts).encode()
    pieces = [data[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    assert encode_pieces(TOKENIZERS[name], pieces) == encode_pieces(TOKENIZERS[name], [data])


@pytest.mark.parametrize(("name", "module"), [("moses", moses), ("pairs", byte_pairs)])
def test_blocks_give_the_ids_of_the_whole_line(name, module, monkeypatch):
    parts = [part for part in PARTS if "\n" not in part] + ["the cat", " the cat "] * 2
    line = "".join(random.Random(0).choices(parts, k=5_000))
    monkeypatch.setattr(module, "MAX_BLOCK", 10**6)
    whole = encode_pieces(TOKENIZERS[name], [line])
    monkeypatch.setattr(module, "MAX_BLOCK", 200)
    assert (
        encode_pieces(TOKENIZERS[name], [line[i : i + 77] for i in range(0, len(line), 77)])
        == whole
    )


@pytest.mark.parametrize(
    "piece", [b"the cat " * 256, b"x" * 2048, b" " * 2048], ids=["words", "word", "gap"]
)
@pytest.mark.parametrize("name", ["wt103", "moses", "text8", "pairs"])
def test_an_endless_line_is_not_kept(name, piece):
    encoder = TOKENIZERS[name].encoder()
    for _ in range(20):
        encoder.feed(piece)
    tracemalloc.start()
    for _ in range(50):
        encoder.feed(piece)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 25 * len(piece)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("the\ncafé\n".encode("cp1252"), r"line 2 of the text is not UTF-8 \(byte 0xe9\)"),
        ("the\ncafé".encode()[:-1], "line 2 of the text is not UTF-8"),
        ("the".encode("utf-16")[:-1], "not UTF-16"),
        (b"the\n\ncat\0", "line 3 of the text has a NUL"),
        ("caf\udce9", "not valid Unicode"),
    ],
    ids=["cp1252", "cut", "cut-utf-16", "binary", "argument"],
)
def test_what_is_not_text_is_named(data, message):
    with pytest.raises(InputError, match=message):
        TOKENIZERS["wt103"].encode(data)
