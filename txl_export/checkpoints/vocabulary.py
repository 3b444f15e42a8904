"""Finds a checkpoint's vocabulary and makes the tokenizer that its model was trained with."""

from collections.abc import Sequence
from pathlib import Path

from txl_export.checkpoints import commu_events, tokenizer_files
from txl_export.checkpoints.contents import json_in
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.vocabulary_files import Symbols, Vocabulary, read_vocabulary
from txl_export.errors import InputError, TxlError
from txl_export.model import ModelConfig
from txl_export.text import BytePairTokenizer, EventTokenizer, Tokenizer, WordTokenizer
from txl_export.text.corpora import corpus_tokenizer, guess_corpus, line_marks, padded, spelt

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


def find_vocabulary(
    folder: Path,
    names: Sequence[str],
    *,
    nearby: bool = True,
) -> Path | None:
    """The first of `names` in `folder` or, with `nearby`, in a data folder in or beside it."""
    near = [folder / "data", folder.parent / "data"] if nearby and folder.is_dir() else []
    return next((p / name for p in (folder, *near) for name in names if (p / name).exists()), None)


def hugging_face_vocabulary(folder: Path) -> Path | None:
    return find_vocabulary(folder, HUGGING_FACE_VOCABULARIES, nearby=False)


def training_tokenizer(config: ModelConfig, options: Options, folder: Path) -> Tokenizer | None:
    """For a training script's weights. A tokenizer.json near them may be another model's."""
    own = find_vocabulary(folder, _CORPUS_FILES)
    guess = find_vocabulary(folder, ["tokenizer.json"])
    if own or not guess or options.vocab or options.corpus:
        return choose_tokenizer(config, options, own or guess)
    try:
        return choose_tokenizer(config, options, guess)
    except TxlError as error:
        options.notes.append(f"No vocabulary was taken from {guess}: {error.__cause__ or error}.")
        return None


def choose_tokenizer(
    config: ModelConfig, options: Options, own: Path | Vocabulary | None, *, moses: bool = False
) -> Tokenizer | None:
    """From the user's vocabulary, or else the checkpoint's own. `moses` is Hugging Face's habit."""
    if not options.with_tokenizer or not (config.vocab_size or options.vocab):
        return None
    source = options.vocab or own
    if options.corpus == "commu":
        source = commu_events.vocabulary()
    if source is None:
        if options.corpus:
            raise InputError("--corpus describes a vocabulary, and none was found; give --vocab")
        return None
    try:
        return _tokenizer(source, config.vocab_size, options, moses)
    except InputError as error:
        raise InputError(f"{error}, or give --ids-only to do without text") from error


def _tokenizer(source: Path | Vocabulary, size: int, options: Options, moses: bool) -> Tokenizer:
    if isinstance(source, Path) and source.is_dir():
        found = find_vocabulary(source, _ANY_FILES, nearby=False)
        if found is None:
            raise InputError(f"{source} holds no vocabulary; give --vocab the file itself")
        source = found
    if isinstance(source, Path):
        # NVIDIA's script closes each document, which a model from transformers never saw.
        closes_documents = not moses or options.vocab is not None
        is_library = tokenizer_files.is_for_library(source, closes_documents=closes_documents)
        if is_library and not (options.corpus and source.suffix == ".txt"):
            tokenizer, n_tokens = tokenizer_files.read_tokenizer(source, size)
            _check_size(source, n_tokens, size, options)
            return tokenizer
        source = read_vocabulary(source)
    path, content = source.path, source.content
    if isinstance(content, Symbols):
        return _from_symbols(path, content, size, options, moses)
    if isinstance(content, BytePairTokenizer):
        _check_size(path, content.vocab_size, size, options)
        return BytePairTokenizer(content.symbols, content.merges, size - len(content.symbols))
    if content.vocab_size != size:
        raise _wrong_size(path, content.vocab_size, size)
    return content


def _from_symbols(
    path: Path, found: Symbols, size: int, options: Options, moses: bool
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
        options.notes.append(
            f"The vocabulary in {path.name} is taken to be {corpus}; --corpus says otherwise."
        )
    return corpus_tokenizer(found.symbols, corpus, found.lower_case, found.unknown, size)


def _transfo_xl_tokenizer(path: Path, found: Symbols, size: int, options: Options) -> Tokenizer:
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


def _check_size(path: Path, n_tokens: int, size: int, options: Options) -> None:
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
