import json
import string

import pytest

from tests.checkpoints.writers import AUTHORS, WORDS, write_corpus, write_module
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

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
        assert load_checkpoint(model, vocab=tmp_path / name).tokenizer.table.symbols == WORDS


def test_without_a_vocabulary_there_is_no_tokenizer(model):
    assert load_checkpoint(model).tokenizer is None
    with pytest.raises(InputError, match="give --vocab"):
        load_checkpoint(model, corpus="ptb")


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
    assert load_checkpoint(model).tokenizer.table.symbols == WORDS
