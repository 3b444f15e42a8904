import json
import pickle
import string
import types

import pytest

from tests.checkpoints.writers import AUTHORS, WORDS, write_corpus, write_hugging_face, write_module
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError
from txl_export.text import tokenizer_from_dict

SENTENCES = ["<S>", "<UNK>", *WORDS[2:]]
NUMBERS = [str(value) for value in range(65, 115)]
LETTERS = ["_", *string.ascii_lowercase, *string.digits, *"!#$%&()*+,-./"]


@pytest.fixture
def model(tmp_path):
    return write_module(tmp_path / "model.pt", tiny_checkpoint(**AUTHORS))


@pytest.mark.parametrize(
    ("dataset", "symbols", "text", "ids"),
    [
        ("wt2", WORDS, "The dog\n\n", [3, 1, 0, 0]),
        ("ptb", WORDS, "The cat", [2, 4, 0]),
        ("lm1b", SENTENCES, "The dog\ncat\n", [0, 3, 1, 0, 0, 4, 0]),
        ("enwik8", NUMBERS, "AB\nC", [0, 1, 2]),
        ("text8", LETTERS, "a B\n", [1, 0, 2]),
    ],
)
def test_each_corpus_from_its_cache_or_a_list(model, tmp_path, dataset, symbols, text, ids):
    write_corpus(tmp_path / "cache.pt", symbols, dataset, lower_case=dataset in ("ptb", "text8"))
    (listed := tmp_path / "list").write_text("".join(f"{symbol} 12\n" for symbol in symbols))
    cases = [{}, {"vocab": listed, "corpus": dataset}]
    if dataset != "ptb":  # nothing in a list of words shows that it was lower-cased
        cases.append({"vocab": listed})
    for options in cases:
        assert load_checkpoint(model, **options).tokenizer.encode(text).tolist() == ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lists_and_maps_as_windows_saves_them(model, tmp_path, encoding):
    (tmp_path / "a.txt").write_text("\n".join(WORDS), encoding, newline="\r\n")
    (tmp_path / "b.json").write_text(
        json.dumps({w: WORDS.index(w) for w in sorted(WORDS)}), encoding
    )
    for name in ("a.txt", "b.json"):
        assert load_checkpoint(model, vocab=tmp_path / name).tokenizer.symbols == WORDS


def test_without_a_vocabulary_there_is_no_tokenizer(model):
    assert load_checkpoint(model).tokenizer is None
    with pytest.raises(InputError, match="give --vocab"):
        load_checkpoint(model, corpus="ptb")


def test_another_models_tokenizer_nearby_changes_nothing(model, tmp_path):
    (tmp_path / "tokenizer.json").write_text(
        '{"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}'
    )
    loaded = load_checkpoint(model)
    assert loaded.tokenizer is None
    assert "No vocabulary was taken from" in loaded.notes[0]
    with pytest.raises(InputError, match="but the model has 50"):
        load_checkpoint(model, vocab=tmp_path / "tokenizer.json")
    (tmp_path / "data").mkdir()
    write_corpus(tmp_path / "data" / "cache.pt")
    assert load_checkpoint(model).tokenizer.symbols == WORDS


def test_the_wrong_size_is_an_error_that_vocab_mends(model, tmp_path):
    write_corpus(tmp_path / "cache.pt", WORDS[:40])
    with pytest.raises(InputError, match=r"40 tokens, but the model has 50.*--ids-only"):
        load_checkpoint(model)
    assert load_checkpoint(model, with_tokenizer=False).tokenizer is None
    assert (
        load_checkpoint(model, vocab=write_corpus(tmp_path / "right.pt")).tokenizer.vocab_size == 50
    )


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("wt103", "no <eos>"),
        ("enwik8", "numbers"),
        ("text8", "single"),
        ("wiki", "choose from"),
    ],
)
def test_a_convention_that_is_unknown_or_wrong(model, tmp_path, corpus, message):
    (tmp_path / "vocab.txt").write_text("\n".join(f"w{i}" for i in range(50)))
    with pytest.raises(InputError, match=message):
        load_checkpoint(model, corpus=corpus)


def test_swapped_files_are_named(model, tmp_path):
    with pytest.raises(InputError, match="holds no vocabulary"):
        load_checkpoint(model, vocab=model)
    with pytest.raises(InputError, match="is a vocabulary"):
        load_checkpoint(write_corpus(tmp_path / "cache.pt"))


def test_the_corpus_in_a_cache_is_never_read(model, tmp_path):
    cache = write_corpus(tmp_path / "cache.pt", n_tokens=100_000)
    cache.write_bytes(cache.read_bytes()[: -8 * 100_000])
    assert load_checkpoint(model).tokenizer.symbols == WORDS


HANZI = [chr(0x6C00 + i) for i in range(48)]


@pytest.mark.parametrize("dataset", ["zhihu", "wt103", "enwik8"])
def test_characters_without_spaces(model, tmp_path, dataset):
    write_corpus(tmp_path / "cache.pt", ["<UNK>", "<eos>", *HANZI], dataset)
    tokenizer = load_checkpoint(model).tokenizer
    for text in ("氀氁\n氂x", "氀 氁\r\n氂\u3000x\r\n".encode("utf-16")):
        assert tokenizer.encode(text).tolist() == [2, 3, 1, 4, 0, 1]
    assert tokenizer_from_dict(tokenizer.to_dict()).decode([2, 3, 1]) == "氀氁\n"


def test_characters_with_their_own_space_and_line_break(model, tmp_path):
    symbols = [" ", "\n", "_", "A", *string.ascii_lowercase, *HANZI[:20]]
    (tmp_path / "a.json").write_text(json.dumps(dict(enumerate(symbols))))
    tokenizer = load_checkpoint(model, vocab=tmp_path / "a.json").tokenizer
    assert tokenizer.encode("A a_\n").tolist() == [3, 0, 4, 2, 1]


@pytest.mark.parametrize("dataset", ["enwik8", "text8", "wt103", "mine"])
def test_own_tokens_under_a_stock_name(model, tmp_path, dataset):
    write_corpus(tmp_path / "cache.pt", [f"on_{i}" for i in range(50)], dataset)
    loaded = load_checkpoint(model)
    assert loaded.tokenizer.encode("on_3 on_1\non_2\n").tolist() == [3, 1, 2]
    assert "made of tokens" in loaded.notes[0]


@pytest.mark.parametrize(
    ("dataset", "symbols", "text"),
    [("wt2", WORDS, "the"), ("enwik8", NUMBERS, "C"), ("text8", LETTERS, "b")],
)
def test_a_table_a_little_larger_than_its_vocabulary(model, tmp_path, dataset, symbols, text):
    write_corpus(tmp_path / "cache.pt", symbols[:-2], dataset)
    loaded = load_checkpoint(model)
    tokenizer = tokenizer_from_dict(loaded.tokenizer.to_dict())
    assert (tokenizer.vocab_size, tokenizer.encode(text)[0]) == (50, 2)
    assert tokenizer.decode([49]) in ("", "<unused-49>")
    assert "50 ids and its vocabulary 48" in loaded.notes[0]


def python_2_vocabulary(path, symbols):
    listed = b"".join(b"U" + bytes([len(symbol)]) + symbol for symbol in symbols)
    path.write_bytes(b"\x80\x02cvocabulary\nVocab\n)\x81}U\x07idx2sym](" + listed + b"esb.")


def test_words_that_are_not_utf_8_stay_distinct(model, tmp_path):
    python_2_vocabulary(
        tmp_path / "cache.pkl", [b"caf\xe9", b"caf\xe8", *map(str.encode, WORDS[:48])]
    )
    tokenizer = load_checkpoint(model).tokenizer
    assert tokenizer.decode([0, 1]) == r"caf\xe9 caf\xe8"
    assert tokenizer.encode(tokenizer.decode([1, 0]), end_line=False).tolist() == [1, 0]


def test_characters_that_python_2_cut_into_bytes(model, tmp_path):
    symbols = [b"<eos>", b"\xc3", b"\xa9", b"\xa8", *(bytes([b]) for b in range(65, 111))]
    python_2_vocabulary(tmp_path / "cache.pkl", symbols)
    tokenizer = tokenizer_from_dict(
        json.loads(json.dumps(load_checkpoint(model).tokenizer.to_dict()))
    )
    assert tokenizer.encode("éAè").tolist() == [1, 2, 4, 1, 3, 0]
    assert tokenizer.decode([1, 2, 4, 1, 3]) == "éAè"


def test_a_resaved_tokenizer_with_moved_and_added_tokens(tmp_path):
    write_hugging_face(tmp_path, tiny_checkpoint())
    words = [*WORDS[:6], "<moved>", *WORDS[6:47]]
    trie = types.SimpleNamespace(_tokens={"<eos>", "<moved>"})
    saved = {"idx2sym": [], "sym2idx": {w: i for i, w in enumerate(words)}, "tokens_trie": trie}
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps(saved))
    (tmp_path / "added_tokens.json").write_text('{"<formula>": 2, "<new>": 49}')  # none has 48
    tokenizer = load_checkpoint(tmp_path).tokenizer
    assert tokenizer.encode("the<moved> w0 <new>").tolist() == [2, 6, 7, 49, 0]
