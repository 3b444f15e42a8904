"""Finds a checkpoint's vocabulary and makes the tokenizer that its model was trained with."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from txl_export.checkpoints import tokenizer_files
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.formats import json_in, sniff
from txl_export.checkpoints.formats.pickles import Record, fields_of, python_value
from txl_export.checkpoints.formats.torch_file import TorchFile
from txl_export.checkpoints.settings import LoadOptions
from txl_export.errors import InputError, TxlError
from txl_export.storage.jsonfile import read_json
from txl_export.text import (
    BytePairTokenizer,
    EventTokenizer,
    Tokenizer,
    WordTokenizer,
    tokenizer_from_dict,
)
from txl_export.text.corpora import (
    corpus_tokenizer,
    guess_corpus,
    line_marks,
    padded,
    spare_symbol,
    spelt,
)
from txl_export.text.symbols import is_strings

# Transformer-XL's own come first, in the order that its tokenizer prefers.
HUGGING_FACE_VOCABULARIES = (
    *("vocab.txt", "vocab.pkl", "vocab.bin"),
    *("tokenizer.json", "spiece.model", "vocab.json"),
)
EVENT_FILES = ("dictionary.pkl", "remi_wstruct_vocab.pkl")

_CORPUS_FILES = ("cache.pt", "cache.pkl", "vocab.txt", "1b_word_vocab.txt")
_ANY_FILES = (
    *(*_CORPUS_FILES, "vocab.pkl", "vocab.bin", "cache.pt.bpe", "vocab.json"),
    *("tokenizer.json", "spiece.model", *EVENT_FILES),
)
_ROUNDINGS = (8, 16, 32, 64, 128, 256)  # tables are rounded up to a multiple of one of these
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


def find_vocabulary(names: Sequence[str], *folders: Path | None) -> Path | None:
    paths = (folder / name for folder in folders if folder for name in names)
    return next(filter(Path.exists, paths), None)


def near(folder: Path) -> list[Path]:
    """Returns a folder, and the data folders that training scripts keep in it and beside it."""
    return [folder, folder / "data", folder.parent / "data"] if folder.is_dir() else []


def hugging_face_vocabulary(claims: Claims) -> Path | None:
    return find_vocabulary(HUGGING_FACE_VOCABULARIES, claims.contents.folder, claims.contents.base)


def training_tokenizer(claims: Claims, size: int) -> Tokenizer | None:
    """For a training script's weights. A tokenizer.json near them may be another model's."""
    folders, options = near(claims.contents.folder), claims.options
    own = find_vocabulary(_CORPUS_FILES, *folders)
    guess = find_vocabulary(["tokenizer.json"], *folders)
    try:
        return choose_tokenizer(options, size, own or guess)
    except TxlError as error:
        if own or options.vocab or options.corpus:
            raise
        options.notes.append(f"No vocabulary was taken from {guess}: {error.__cause__ or error}.")
        return None


def choose_tokenizer(
    options: LoadOptions, size: int, own: Path | None, *, moses: bool = False
) -> Tokenizer | None:
    """Reads the user's vocabulary, or else the checkpoint's own. `moses` is Hugging Face's habit."""
    if not options.with_tokenizer or not (size or options.vocab):
        return None
    if (path := options.vocab or own) is None and options.corpus != "commu":
        if options.corpus:
            raise InputError("--corpus describes a vocabulary, and none was found; give --vocab")
        return None
    try:
        if path is None or options.corpus == "commu":
            return _from_symbols(Path("ComMU's code"), _commu_events(), size, options, moses)
        return _tokenizer(path, size, options, moses)
    except InputError as error:
        raise InputError(f"{error}, or give --ids-only to do without text") from error


def _tokenizer(given: Path, size: int, options: LoadOptions, moses: bool) -> Tokenizer:
    if (path := find_vocabulary(_ANY_FILES, given) if given.is_dir() else given) is None:
        raise InputError(f"{given} holds no vocabulary; give --vocab the file itself")
    # NVIDIA's script closes each document, which a model from transformers never saw.
    closes_documents = not moses or options.vocab is not None
    is_library = tokenizer_files.is_for_library(path, closes_documents=closes_documents)
    if is_library and not (options.corpus and path.suffix == ".txt"):
        tokenizer, n_tokens = tokenizer_files.read_tokenizer(path, size)
        _check_size(path, n_tokens, size, options)
        return tokenizer
    content = _read_vocabulary(path)
    if isinstance(content, Symbols):
        return _from_symbols(path, content, size, options, moses)
    if isinstance(content, BytePairTokenizer):
        _check_size(path, content.vocab_size, size, options)
        return BytePairTokenizer(content.symbols, content.merges, size - len(content.symbols))
    if content.vocab_size != size:
        raise _wrong_size(path, content.vocab_size, size)
    return content


def _from_symbols(
    path: Path, found: Symbols, size: int, options: LoadOptions, moses: bool
) -> Tokenizer:
    if options.corpus is None and found.corpus is None and (moses or found.is_hugging_face):
        return _transfo_xl_tokenizer(path, found, size, options)
    if found.aliases and len(found.symbols) <= size <= len(found.symbols) + len(found.aliases):
        return EventTokenizer(padded(found.symbols, size), found.aliases)
    _check_size(path, len(found.symbols), size, options)
    if options.corpus:
        return corpus_tokenizer(found.symbols, options.corpus, None, found.unknown, size)
    recorded = found.corpus or json_in(path.parent, "corpus-info.json").get("dataset")
    corpus = guess_corpus(found.symbols, recorded)
    if corpus != recorded and corpus in ("characters", "tokens", "events"):
        options.notes.append(f"The vocabulary in {path.name} is made of {corpus}.")
    return corpus_tokenizer(found.symbols, corpus, found.lower_case, found.unknown, size)


def _transfo_xl_tokenizer(path: Path, found: Symbols, size: int, options: LoadOptions) -> Tokenizer:
    # Its tokenizer takes these from the JSON files, and ignores the pickle's copies of them.
    settings, added = tokenizer_files.read_settings(path.parent)
    words = {index: token["content"] for index, token in added.items()}
    # An added token has an id in the model only if the embedding was resized for it.
    rows = {i: word for i, word in words.items() if len(found.symbols) <= i < size}
    _check_size(path, max(rows, default=len(found.symbols) - 1) + 1, size, options)
    symbols = [rows.get(i, symbol) for i, symbol in enumerate(padded(found.symbols, size))]
    lower_case = bool(settings.get("lower_case"))
    if settings.get("delimiter") == "":
        return corpus_tokenizer(symbols, "characters", lower_case, found.unknown)
    moved = set(found.added).intersection(symbols).difference(words.values())
    line_start, line_end = line_marks(symbols, settings.get("eos_token", "<eos>"))
    return WordTokenizer(
        list(map(spelt, symbols)),
        unknown=found.unknown,
        line_start=line_start,
        line_end=line_end,
        lower_case=lower_case,
        raw=True,
        language=settings.get("language", "en"),
        protected=[*(list(words.values()) or ["<formula>"]), *sorted(moved)],
    )


def _check_size(path: Path, n_tokens: int, size: int, options: LoadOptions) -> None:
    """A table may be a little larger than its vocabulary: by a few rows, or rounded up."""
    spare = size - n_tokens
    is_rounded = any(size % step == 0 and spare < min(step, n_tokens) for step in _ROUNDINGS)
    if spare < 0 or (spare > max(4, n_tokens // 1000) and not is_rounded):
        raise _wrong_size(path, n_tokens, size)
    if spare:
        options.notes.append(
            f"The model has {size:,} ids and its vocabulary {n_tokens:,} tokens; "
            "the ids left over stand for nothing."
        )


def _wrong_size(path: Path, n_tokens: int, size: int) -> InputError:
    return InputError(
        f"the vocabulary in {path} has {n_tokens:,} tokens, but the model has {size:,}; "
        "give --vocab the one that it was trained with"
    )


def _read_vocabulary(path: Path) -> Symbols | Tokenizer:
    kind = sniff(path)
    if kind == "safetensors":
        raise _no_vocabulary(path)
    # A word list may start with a brace, so its name counts too.
    if path.suffix == ".json" or (kind == "json" and path.suffix != ".txt"):
        return _from_json(path)
    if kind in ("json", "other"):
        # As upstream reads it: each line's first word, once. A count may follow the word.
        lines = filter(str.strip, tokenizer_files.read_lines(path))
        words = dict.fromkeys(line.split(maxsplit=1)[0] for line in lines)
        return Symbols(list(words), "<UNK>" if "<UNK>" in words else None)
    saved = TorchFile(path).root
    # REMI saves a pair of dicts, to ids and back, and the Jazz Transformer an object with both.
    pair = [fields_of(saved).get(name) for name in ("event2idx", "idx2event")]
    if isinstance(saved, tuple | list) and len(saved) == 2:
        pair = list(saved)
    to_ids, to_events = map(fields_of, pair)
    if to_ids and to_events:
        return _events(path, to_ids, to_events)
    return _from_pickle(path, saved)


def _events(path: Path, to_ids: dict[Any, Any], to_events: dict[Any, Any]) -> Symbols:
    """An id may have several names, and the model has a row for every name all the same."""
    events = _symbols_of(path, to_events)
    ids = {_as_text(path, name): python_value(index) for name, index in to_ids.items()}
    if not all(type(index) is int and 0 <= index < len(events) for index in ids.values()):
        raise _no_vocabulary(path)
    aliases = {name: events[index] for name, index in ids.items() if events[index] != name}
    return Symbols(events, corpus="events", aliases=aliases)


def _from_pickle(path: Path, saved: object) -> Symbols | Tokenizer:
    """From a Corpus, NVIDIA's training state, a Vocab, or a Hugging Face tokenizer's dict."""
    outer = fields_of(saved)
    vocab = fields_of(outer["vocab"]) if "vocab" in outer else outer
    if "tokenizer" in vocab:
        gpt2 = fields_of(vocab["tokenizer"])
        pieces, merges = (_in_order(path, fields_of(gpt2.get(k))) for k in ("encoder", "bpe_ranks"))
        return BytePairTokenizer(pieces, merges, len(fields_of(gpt2.get("added_tokens_encoder"))))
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
    return Symbols(
        symbols,
        symbols[index] if isinstance(index, int) and 0 <= index < len(symbols) else None,
        "characters" if delimiter == "" else corpus if isinstance(corpus, str) else None,
        lower_case if isinstance(lower_case, bool) else None,
        is_hugging_face,
        tuple(sorted(added)) if isinstance(added, list) and is_strings(added) else (),
    )


def _from_json(path: Path) -> Symbols | Tokenizer:
    data = read_json(path)
    if isinstance(data.get("kind"), str):
        return tokenizer_from_dict(data)
    if (merges := path.with_name("merges.txt")).exists():
        return BytePairTokenizer(_in_order(path, data), tokenizer_files.read_merges(merges))
    return Symbols(_symbols_of(path, data))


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


def _commu_events() -> Symbols:
    """Returns ComMU's 729 events, which its code fixes and its checkpoints don't list.

    It has no names for those that describe a piece before its first bar, so these names are ours.
    """
    notes = ("c", "c#", "d", "d#", "e", "f", "f#", "g", "g#", "a", "a#", "b")
    chords = ("", "7", "+", "dim", "m", "m7", "m7b5", "maj7", "sus4")
    roles = ("main_melody", "sub_melody", "accompaniment", "bass", "pad", "riff")
    values: dict[str, Iterable[object]] = {
        "Bar": [None],
        "Note On": range(128),
        "Note Velocity": range(64),
        "Chord": [*(root + kind for root in notes[9:] + notes[:9] for kind in chords), "NN"],
        "Note Duration": range(128),
        "Position": [f"{step}/128" for step in range(1, 129)],
        "BPM": ["unknown", *range(5, 201, 5)],
        "Key": ["unknown", *(root + mode for mode in ("major", "minor") for root in notes)],
        # An unknown pitch range has the id of 12/8, and an unknown genre that of instrument 8.
        "Time Signature": ["unknown", "4/4", "3/4", "6/8", "12/8"],
        "Pitch Range": ["very_low", "low", "mid_low", "mid", "mid_high", "high", "very_high"],
        "Measures": [4, 8, 16],
        "Instrument": ["unknown", *range(9)],
        "Genre": ["newage", "cinematic"],
        "Velocity": ["unknown", *range(0, 129, 2)],
        "Track Role": ["unknown", *roles],
        "Rhythm": ["unknown", "standard", "triplet"],
    }
    named = (f"{kind}_{value}" for kind, choices in values.items() for value in choices)
    return Symbols(["Start", "EOS", *named], corpus="events")
