"""The forms in which upstream saves a vocabulary: pickles, JSON and lists of words."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.checkpoints.formats.arrays import python_value
from txl_export.checkpoints.formats.pickles import Record, fields_of
from txl_export.checkpoints.formats.sniff import sniff
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.errors import InputError
from txl_export.storage.jsonfile import read_json
from txl_export.text import BytePairTokenizer, Tokenizer, tokenizer_from_dict
from txl_export.text.corpora import spare_symbol
from txl_export.text.symbols import is_strings
from txl_export.text.unicode import TextReader

_MAX_GAPS = 8


@dataclass(frozen=True)
class Symbols:
    """A list of tokens, and whatever its file says about how text was cut into them."""

    symbols: list[str]
    unknown: str | None = None
    corpus: str | None = None
    lower_case: bool | None = None
    is_hugging_face: bool = False
    added: tuple[str, ...] = ()  # tokens that Hugging Face's tokenizer never splits
    aliases: dict[str, str] = field(default_factory=dict)  # other names for events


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
    saved = TorchFile(path).root
    # REMI saves a pair of dicts, to ids and back, and the Jazz Transformer an object with both.
    pair = [fields_of(saved).get(name) for name in ("event2idx", "idx2event")]
    if isinstance(saved, tuple | list) and len(saved) == 2:
        pair = list(saved)
    to_ids, to_events = map(fields_of, pair)
    if to_ids and to_events:
        return Vocabulary(path, _events(path, to_ids, to_events))
    return pickled_vocabulary(path, saved)


def _events(path: Path, to_ids: dict[Any, Any], to_events: dict[Any, Any]) -> Symbols:
    """An id may have several names, and the model has a row for every name all the same."""
    events = _symbols_of(path, to_events)
    ids = {_as_text(path, name): python_value(index) for name, index in to_ids.items()}
    if not all(type(index) is int and 0 <= index < len(events) for index in ids.values()):
        raise _no_vocabulary(path)
    aliases = {name: events[index] for name, index in ids.items() if events[index] != name}
    return Symbols(events, corpus="events", aliases=aliases)


def pickled_vocabulary(path: Path, saved: object) -> Vocabulary:
    """From a Corpus, NVIDIA's training state, a Vocab, or a Hugging Face tokenizer's dict."""
    outer = fields_of(saved)
    vocab = fields_of(outer["vocab"]) if "vocab" in outer else outer
    if "tokenizer" in vocab:
        return Vocabulary(path, _pickled_byte_pairs(path, fields_of(vocab["tokenizer"])))
    listed, ids = vocab.get("idx2sym"), fields_of(vocab.get("sym2idx"))
    # transformers 4.34 and 4.35 empty the list when they save a tokenizer again.
    if isinstance(listed, list) and len(listed) >= max(1, len(ids)):
        symbols = [_as_text(path, symbol) for symbol in listed]
    else:
        symbols = _symbols_of(path, ids or fields_of(saved))
    is_hugging_face = isinstance(saved, dict) and vocab is outer and "idx2sym" in vocab
    delimiter = vocab.get("delimiter")
    if delimiter not in (None, "", " ") and not is_hugging_face:
        raise InputError(
            f"the vocabulary in {path} splits text at a delimiter of its own; "
            "give --vocab its words as a text file, and --corpus"
        )
    index, lower_case = vocab.get("unk_idx"), vocab.get("lower_case")
    corpus = outer.get("dataset") or fields_of(outer.get("args")).get("dataset")
    added = fields_of(vocab.get("tokens_trie")).get("_tokens")
    added = added.args[0] if isinstance(added, Record) and added.args else added
    found = Symbols(
        symbols,
        symbols[index] if isinstance(index, int) and 0 <= index < len(symbols) else None,
        "characters" if delimiter == "" else corpus if isinstance(corpus, str) else None,
        lower_case if isinstance(lower_case, bool) else None,
        is_hugging_face,
        tuple(sorted(added)) if isinstance(added, list) and is_strings(added) else (),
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
    if (merges := path.with_name("merges.txt")).exists():
        return BytePairTokenizer(_in_order(path, data), read_merges(merges))
    return Symbols(_symbols_of(path, data))


def read_merges(path: Path) -> list[list[str]]:
    lines = filter(str.strip, read_lines(path))
    return [line.split() for line in lines if not line.startswith("#version")]


def _from_word_list(path: Path) -> Symbols:
    # As upstream reads it: each line's first word, once. A count may follow the word.
    words = dict.fromkeys(
        parts[0] for line in read_lines(path) if (parts := line.split(maxsplit=1))
    )
    return Symbols(list(words), "<UNK>" if "<UNK>" in words else None)


def read_lines(path: Path) -> list[str]:
    sniff(path)
    if path.stat().st_size > limits.MAX_WORD_LIST_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.MAX_WORD_LIST_BYTES // 2**20} MiB for a list of "
            "words; check that it is the vocabulary"
        )
    return TextReader(str(path)).feed(path.read_bytes(), final=True).split("\n")


def _symbols_of(path: Path, mapping: dict[Any, Any]) -> list[str]:
    """From tokens to ids, or from ids to tokens. A few ids may be left out, as padding's often is."""
    pairs = [(python_value(token), python_value(index)) for token, index in mapping.items()]
    if all(isinstance(token, str) and re.fullmatch(r"\d{1,9}", str(i)) for i, token in pairs):
        pairs = [(token, int(index)) for index, token in pairs]
    tokens = {index: token for token, index in pairs if type(index) is int and index >= 0}
    if not pairs or len(tokens) != len(pairs) or max(tokens) >= len(tokens) + _MAX_GAPS:
        raise _no_vocabulary(path)
    return [_as_text(path, tokens.get(i, spare_symbol(i))) for i in range(max(tokens) + 1)]


def _as_text(path: Path, symbol: object) -> str:
    """Tokens may be numbers or bytes too. Before protocol 3, a pickle encodes a string for bytes."""
    match python_value(symbol):
        case Record("_codecs.encode", (str(text), *_)):
            return text.encode("latin-1", "replace").decode("utf-8", "surrogateescape")
        case bytes(data):
            return data.decode("utf-8", "surrogateescape")
        case str() | int() as token:
            return str(token)
    raise _no_vocabulary(path)


def _in_order(path: Path, ids: dict[Any, Any]) -> list[Any]:
    """The keys of a mapping to 0, 1, 2 and so on."""
    if not all(type(i) is int for i in ids.values()) or set(ids.values()) != set(range(len(ids))):
        raise _no_vocabulary(path)
    return sorted(ids, key=ids.__getitem__)


def _no_vocabulary(path: Path) -> InputError:
    return InputError(
        f"{path} holds no vocabulary; give --vocab a cache.pt, cache.pkl, vocab.pkl, vocab.json, "
        "tokenizer.json, dictionary.pkl or a file with one token on each line"
    )
