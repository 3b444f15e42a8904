"""The forms in which upstream saves a vocabulary: pickles, JSON and lists of words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.formats.sniff import sniff
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.errors import InputError
from txl_export.storage.jsonfile import read_json
from txl_export.text import BytePairTokenizer, Tokenizer, tokenizer_from_dict
from txl_export.text.unicode import TextReader


@dataclass(frozen=True)
class Symbols:
    """A list of tokens, and whatever its file says about how text was cut into them."""

    symbols: list[str]
    unknown: str | None = None
    corpus: str | None = None
    lower_case: bool | None = None
    is_hugging_face: bool = False


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    content: Symbols | Tokenizer


def read_vocabulary(path: Path) -> Vocabulary:
    kind = sniff(path)
    if kind == "safetensors":
        raise _no_vocabulary(path)
    # A word list may start with a brace, so its name counts too.
    if path.suffix == ".json" or (kind == "json" and path.suffix != ".txt"):
        return Vocabulary(path, _from_json(path))
    if kind in ("json", "other"):
        return Vocabulary(path, _from_word_list(path))
    return pickled_vocabulary(path, TorchFile(path).root)


def pickled_vocabulary(path: Path, saved: object) -> Vocabulary:
    """From a Corpus, NVIDIA's training state, a Vocab, or a Hugging Face tokenizer's dict."""
    outer = fields_of(saved)
    vocab = fields_of(outer["vocab"]) if "vocab" in outer else outer
    if "tokenizer" in vocab:
        return Vocabulary(path, _pickled_byte_pairs(path, fields_of(vocab["tokenizer"])))
    symbols = vocab.get("idx2sym")
    if not isinstance(symbols, list) or not all(isinstance(s, str) for s in symbols):
        raise _no_vocabulary(path)
    is_hugging_face = isinstance(saved, dict) and vocab is outer
    if vocab.get("delimiter") is not None and not is_hugging_face:
        raise InputError(
            f"the vocabulary in {path} splits text at a delimiter of its own; "
            "give --vocab its words as a text file, and --corpus"
        )
    index, lower_case = vocab.get("unk_idx"), vocab.get("lower_case")
    corpus = outer.get("dataset") or fields_of(outer.get("args")).get("dataset")
    found = Symbols(
        symbols,
        symbols[index] if isinstance(index, int) and 0 <= index < len(symbols) else None,
        corpus if isinstance(corpus, str) else None,
        lower_case if isinstance(lower_case, bool) else None,
        is_hugging_face,
    )
    return Vocabulary(path, found)


def _pickled_byte_pairs(path: Path, gpt2: dict[Any, Any]) -> Tokenizer:
    symbols = _in_order(path, fields_of(gpt2.get("encoder")))
    merges = _in_order(path, fields_of(gpt2.get("bpe_ranks")))
    return BytePairTokenizer(symbols, merges, len(fields_of(gpt2.get("added_tokens_encoder"))))


def _from_json(path: Path) -> Symbols | Tokenizer:
    data = read_json(path)
    if isinstance(data.get("kind"), str):
        return tokenizer_from_dict(data)
    symbols = _in_order(path, data)
    if (merges := path.with_name("merges.txt")).exists():
        lines = [line for line in _lines(merges) if line and not line.startswith("#version")]
        return BytePairTokenizer(symbols, [line.split() for line in lines])
    return Symbols(symbols)


def _from_word_list(path: Path) -> Symbols:
    # As upstream reads it: each line's first word, once. A count may follow the word.
    words = dict.fromkeys(parts[0] for line in _lines(path) if (parts := line.split(maxsplit=1)))
    return Symbols(list(words), "<UNK>" if "<UNK>" in words else None)


def _lines(path: Path) -> list[str]:
    sniff(path)
    if path.stat().st_size > limits.MAX_WORD_LIST_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.MAX_WORD_LIST_BYTES // 2**20} MiB for a list of "
            "words; check that it is the vocabulary"
        )
    return TextReader(str(path)).feed(path.read_bytes(), final=True).split("\n")


def _in_order(path: Path, ids: dict[Any, Any]) -> list[Any]:
    """The keys of a mapping to 0, 1, 2 and so on."""
    if not all(type(i) is int for i in ids.values()) or set(ids.values()) != set(range(len(ids))):
        raise _no_vocabulary(path)
    return sorted(ids, key=ids.__getitem__)


def _no_vocabulary(path: Path) -> InputError:
    return InputError(
        f"{path} holds no vocabulary; give --vocab a cache.pt, cache.pkl, vocab.pkl, vocab.json "
        "or a file with one token on each line"
    )
