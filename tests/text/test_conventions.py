import json
import pickle
import subprocess
import sys
from collections import Counter

import pytest

from tests.text.samples import MERGES, PAIR_SYMBOLS, TOKENIZERS, encode_pieces
from tests.upstream import CORPORA, needs_upstream
from txl_export.errors import InputError
from txl_export.text import BytePairTokenizer, ByteTokenizer, WordTokenizer, tokenizer_from_dict
from txl_export.text.corpora import corpus_tokenizer


def tokens(name, text, **options):
    symbols = TOKENIZERS[name].to_dict()["symbols"]
    return " ".join(symbols[i] for i in TOKENIZERS[name].encode(text, **options))


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("wt103", " The dog \n\ncat.\n", {"raw": False}, "The <unk> <eos> <eos> <unk> <eos>"),
        ("wt103", "", {}, ""),
        ("wt103", "cafe\u0301", {}, "café <eos>"),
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


def test_byte_models_take_bytes_as_they_are_and_strings_as_text():
    data = b"\xef\xbb\xbfa\r\n\xff\0"
    assert encode_pieces(TOKENIZERS["bytes"], [data]) == (list(data), 0, 8)
    assert encode_pieces(TOKENIZERS["bytes"], ["\ufeffa\r", "\nb\r"]) == (list(b"a\nb\n"), 0, 4)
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
    with pytest.raises(InputError, match="0x63"):
        ByteTokenizer(b"ab").encode("abc")


@pytest.mark.parametrize("name", ["wt103", "moses"])
def test_prose_and_tokenised_text_need_no_flag(name):
    tokenised = """The cat 's " well @-@ known " 1 @,@ 000 @.@ 5 , the <unk> . <eos>"""
    assert tokens(name, "The cat\u2019s \u201cwell-known\u201d 1,000.5, the dog.") == tokenised
    assert tokens(name, tokenised.removesuffix("<eos>")) == tokenised
    ids = TOKENIZERS[name].encode(tokenised, end_line=False)
    assert TOKENIZERS[name].decode(ids, raw=False) == tokenised.replace(" <eos>", "\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I like it. U.S. food", "I like it . U.S. food"),
        ("I like it.", "I like it ."),
        ("like it. food", "like it. food"),  # as Moses leaves it
        ("like food. like", "like food . like"),
        ("I , like food. like 'like", "I , like <unk> like <unk>"),  # the authors' ids
        ("I , like food, food. like", "I , like food , food . like"),
        ("like Note_On-60", "like <unk>"),
    ],
)
def test_a_period_is_split_off_prose_and_left_on_tokenised_words(text, expected):
    words = ["<unk>", ".", ",", "I", "like", "it", "it.", "U.S.", "food"]
    ids = WordTokenizer(words).encode(text)
    assert " ".join(words[i] for i in ids) == expected


def test_single_quotes_are_split_off_either_end_of_a_word():
    words = ["<unk>", "'", "the", "soldiers", "camp", "'s"]
    ids = WordTokenizer(words).encode("\u2018the camp\u2019 soldiers' camp's")
    assert " ".join(words[i] for i in ids) == "' the camp ' soldiers ' camp 's"


def test_prose_is_read_as_the_penn_treebank_was_written():
    words = ["<eos>", "<unk>", "i", "do", "n't", "owe", "$", "n", "mr.", "third-quarter"]
    tokenizer = corpus_tokenizer(words, "ptb")
    expected = [*range(2, 10), 0]
    assert tokenizer.encode("I don't owe $1,200, Mr. Third-quarter!").tolist() == expected
    assert tokenizer.encode(" i do n't owe $ N mr. third-quarter \n").tolist() == expected


@needs_upstream
@pytest.mark.parametrize("habit", [False, True])
def test_wikitext_keeps_its_words_whatever_the_vocabularys_habit(habit):
    text = (CORPORA / "wikitext-2-test.txt").read_text()
    counts = Counter(text.split())
    tokenizer = WordTokenizer(["<eos>", *dict(counts.most_common())], line_end="<eos>", raw=habit)
    assert tokenizer.encode(text).tolist() == tokenizer.encode(text, raw=False).tolist()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wt103", 'The cat\'s "well-known" 1,000.5, the café.\n\nThe cat.\n'),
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
    sent = pickle.loads(pickle.dumps(original))  # as a bundle is, to the process that builds
    assert encode_pieces(sent, [text]) == encode_pieces(original, [text])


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
