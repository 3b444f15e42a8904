import json
import subprocess
import sys

import pytest

from tests.text.samples import MERGES, PAIR_SYMBOLS, TOKENIZERS, encode_pieces
from txl_export.errors import InputError
from txl_export.text import BytePairTokenizer, ByteTokenizer, WordTokenizer, tokenizer_from_dict


def tokens(name, text, **options):
    symbols = TOKENIZERS[name].to_dict()["symbols"]
    return " ".join(symbols[i] for i in TOKENIZERS[name].encode(text, **options))


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("wt103", " The dog \n\ncat.\n", {}, "The <unk> <eos> <eos> <unk> <eos>"),
        ("wt103", "", {}, ""),
        ("wt103", "The\ncat", {"end_line": False}, "The <eos> cat"),
        ("wt103", "well-known cat.", {"raw": True}, "well @-@ known cat . <eos>"),
        ("ptb", "THE Cat", {}, "the cat <eos>"),
        ("lm1b", "The dog\n\ncat", {}, "<S> The <UNK> <S> <S> <S> <S> cat <S>"),
        ("lm1b", "The", {"end_line": False}, "<S> The"),
        ("lm1b", "well-known cat.", {"raw": True}, "<S> <UNK> cat . <S>"),
        ("moses", "The cat's “1,000.5”", {}, 'The cat \'s " 1 @,@ 000 @.@ 5 " <eos>'),
        ("moses", "cat<eos>the <unk>.", {"end_line": False}, "cat <eos> the <unk> ."),
        ("moses", "well @-@ known", {"raw": False}, "well @-@ known <eos>"),
        ("text8", "A b\nc\n", {}, "a _ b c"),
        ("text8", "a _ b", {"raw": False}, "a _ b"),
        ("pairs", " the the\n\n\né \n", {}, "t he Ġthe ĊĊ Ċ Ã © <|endoftext|>"),
        ("pairs", "a <|endoftext|> the ", {"end_line": False}, "a <|endoftext|> t he Ġ"),
    ],
)
def test_encoding(name, text, options, expected):
    assert tokens(name, text, **options) == expected


def test_byte_models_take_bytes_as_they_are():
    data = b"\xef\xbb\xbfa\r\n\xff\0"
    assert encode_pieces(TOKENIZERS["bytes"], [data]) == (list(data), 0, 8)
    assert encode_pieces(TOKENIZERS["enwik8"], [b"\xff\n\xfe"]) == ([0, 1], 0, 2)
    assert encode_pieces(TOKENIZERS["enwik8"], ["255 \n 254"], raw=False) == ([0, 1], 0, 2)


def test_unknown_words_are_counted_but_a_literal_unk_is_not():
    assert encode_pieces(TOKENIZERS["wt103"], ["dog <unk> cat rat\n"])[1:] == (2, 18)


def test_a_byte_that_the_pairs_lack_is_counted():
    tokenizer = BytePairTokenizer([s for s in PAIR_SYMBOLS if s != "z"], MERGES)
    ids, unknown, _ = encode_pieces(tokenizer, ["az"])
    assert (tokenizer.decode(ids), unknown) == ("a<|endoftext|><|endoftext|>", 1)


def test_without_an_unknown_token_the_stranger_is_named():
    with pytest.raises(InputError, match="'dog'"):
        WordTokenizer(["cat"]).encode("cat dog")
    with pytest.raises(InputError, match="0x0d"):
        ByteTokenizer(b"ab").encode("ab\r")


def test_tokenised_text_is_not_tokenised_again_unasked():
    with pytest.raises(InputError, match="looks tokenised already"):
        tokens("moses", "well @-@ known")
    assert tokens("moses", "well @-@ known", raw=True) == "well <unk> <unk> <unk> known <eos>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wt103", "The cat @-@ café .\n\nthe\n"),
        ("lm1b", "The cat\n\nthe\n"),
        ("moses", 'The cat\'s "well-known" 1,000.5, the café.\nThe cat.\n'),
        ("moses", "the well-known cat, " * 100 + "5\n"),
        ("pairs", "the café 😀\n\nthe"),
        ("text8", "the cat"),
        ("enwik8", "café 😀"),
    ],
    ids=lambda value: value[:10],
)
def test_decoding_undoes_encoding(name, text):
    assert TOKENIZERS[name].decode(TOKENIZERS[name].encode(text, end_line=False)) == text


def test_a_character_is_decoded_once_it_is_whole():
    decoder = ByteTokenizer().decoder()
    assert [*map(decoder.feed, b"\xc3\xa9\xc3"), decoder.finish()] == ["", "é", "", "\ufffd"]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_out_of_range_are_refused(name):
    for token in (-1, TOKENIZERS[name].vocab_size):
        with pytest.raises(InputError, match="not in the vocabulary"):
            TOKENIZERS[name].decode([token])


@pytest.mark.parametrize("name", TOKENIZERS)
def test_plain_data_round_trips(name):
    original, text = TOKENIZERS[name], "The cat's café.\n"
    restored = tokenizer_from_dict(json.loads(json.dumps(original.to_dict())))
    assert restored.to_dict() == original.to_dict()
    assert encode_pieces(restored, [text]) == encode_pieces(original, [text])


@pytest.mark.parametrize("name", ["moses", "pairs", "text8", "bytes"])
def test_damaged_data_is_refused(name):
    data = TOKENIZERS[name].to_dict()
    for key in [*data, "surplus"]:
        for value in (-1, 2.5, "no such thing", [None], [[]], {"a": 1}):
            with pytest.raises(InputError):
                tokenizer_from_dict(data | {key: value})


def test_the_package_imports_no_heavy_library():
    heavy = "{'torch', 'sacremoses', 'tokenizers'}"
    code = f"import sys, txl_export.text; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
