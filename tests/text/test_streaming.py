"""Ids depend on the text alone: not on how it was saved, nor on where it was cut."""

import random
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.samples import TOKENIZERS, encode_pieces
from txl_export.errors import InputError
from txl_export.text import TextFile, hugging_face, words
from txl_export.text.files import decode

CLEAN = "The cat's café , 1,000.5\n\nthe (well-known ) cat.\n"
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no-final-newline": CLEAN[:-1].encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "joined": CLEAN.replace("\n\n", "\n\n\ufeff").encode("utf-8-sig"),
    "utf-16-be-bom": ("\ufeff" + CLEAN).encode("utf-16-be"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16")},
}
PARTS = ["The", "the", "cat", "café", "😀", " ", " ", "\n", "\r\n", "\t", ".", "-", "1,000", "'s"]
PARTS += ["<unk>", " , ", ". ", "x" * 150]


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["wt103", "ptb", "lm1b", "moses", "text8", "pairs"])
def test_a_saved_file_encodes_like_the_clean_one(name, form):
    clean = (
        CLEAN.replace(" ", "\t") if (name, form) == ("pairs", "tabs") else CLEAN
    )  # GPT-2 has tabs
    expected, data = encode_pieces(TOKENIZERS[name], [clean]), SAVED[form]
    assert encode_pieces(TOKENIZERS[name], [data]) == expected
    assert (
        encode_pieces(TOKENIZERS[name], decode(data[i : i + 1] for i in range(len(data))))
        == expected
    )


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=100)
@given(st.lists(st.sampled_from(PARTS), max_size=40), st.lists(st.integers(0, 400)))
def test_cuts_make_no_difference(name, parts, cuts):
    data = "".join(parts)
    pieces = [data[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    assert encode_pieces(TOKENIZERS[name], pieces) == encode_pieces(TOKENIZERS[name], [data])


@pytest.mark.parametrize(("name", "module"), [("moses", words), ("pairs", hugging_face)])
def test_blocks_give_the_ids_of_the_whole_line(name, module, monkeypatch):
    parts = [part for part in PARTS if "\n" not in part and len(part) < 9] + [
        "the cat",
        " the cat ",
    ] * 9
    line = "".join(random.Random(0).choices(parts, k=5_000))
    monkeypatch.setattr(module, "MAX_BLOCK", 10**6)
    whole = encode_pieces(TOKENIZERS[name], [line])
    monkeypatch.setattr(module, "MAX_BLOCK", 200)
    assert (
        encode_pieces(TOKENIZERS[name], [line[i : i + 77] for i in range(0, len(line), 77)])
        == whole
    )


@pytest.mark.parametrize(
    "piece", ["the cat " * 256, "x" * 2048, " " * 2048], ids=["words", "word", "gap"]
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
        ("the".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("the".encode("utf-32"), "UTF-32"),
        ("caf\udce9", "not valid Unicode"),
    ],
    ids=["cp1252", "cut", "cut-utf-16", "binary", "unmarked", "utf-32", "argument"],
)
def test_what_is_not_text_is_named(data, message):
    with pytest.raises(InputError, match=message):
        TOKENIZERS["wt103"].encode(data)


def test_a_file_is_read_as_lines_a_prompt_or_records(tmp_path, monkeypatch):
    monkeypatch.setattr("txl_export.text.files.BLOCK_BYTES", 7)
    path = tmp_path / "a"
    path.write_bytes('{"a": "é"}\r\n\r\n{"b": 2}\r\n'.encode("utf-16"))
    file = TextFile(path)
    assert file.is_json()
    assert list(file.records()) == [(f"{path}:1", {"a": "é"}), (f"{path}:3", {"b": 2})]
    assert list(file.lines()) == ['{"a": "é"}\n', "\n", '{"b": 2}\n']
    assert TextFile(path, prompt=True).read() == file.read()[:-1]
    for read in file.read, lambda limit: list(file.lines(limit)):
        with pytest.raises(InputError, match="over the limit of 9 characters"):
            read(9)
