"""Finds a checkpoint's vocabulary and makes the tokenizer that its model was trained with."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from txl_export.checkpoints.contents import json_in
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.vocabulary_files import Symbols, Vocabulary, read_vocabulary
from txl_export.config import ModelConfig
from txl_export.errors import InputError
from txl_export.text import BytePairTokenizer, Tokenizer, WordTokenizer
from txl_export.text.corpora import corpus_tokenizer, guess_corpus, line_marks

_CORPUS_FILES = ("cache.pt", "cache.pkl", "vocab.txt", "1b_word_vocab.txt")
_ANY_FILES = (*_CORPUS_FILES, "vocab.pkl", "vocab.bin", "cache.pt.bpe", "vocab.json")
_PADDING = 8  # NVIDIA rounds the size of GPT-2's vocabulary up to a multiple of this


def find_vocabulary(
    folder: Path, names: Sequence[str] = _CORPUS_FILES, *, nearby: bool = True
) -> Path | None:
    """The first of `names` in `folder` or, with `nearby`, in a data folder in or beside it."""
    places = [folder, folder / "data", folder.parent / "data"] if nearby else [folder]
    return next((p / name for p in places for name in names if (p / name).exists()), None)


def choose_tokenizer(
    config: ModelConfig, options: Options, own: Path | Vocabulary | None, *, moses: bool = False
) -> Tokenizer | None:
    """From the user's vocabulary, or else the checkpoint's own. `moses` is Hugging Face's habit."""
    if not options.with_tokenizer:
        return None
    source = options.vocab or own
    if isinstance(source, Path) and source.is_dir():
        folder, source = source, find_vocabulary(source, _ANY_FILES, nearby=False)
        if source is None:
            raise InputError(f"{folder} holds no vocabulary; give --vocab the file itself")
    if source is None:
        if options.corpus:
            raise InputError("--corpus describes a vocabulary, and none was found; give --vocab")
        return None
    vocabulary = read_vocabulary(source) if isinstance(source, Path) else source
    path, content = vocabulary.path, vocabulary.content
    if isinstance(content, Symbols):
        tokenizer = _from_symbols(path, content, config.vocab_size, options.corpus, moses)
    else:
        tokenizer = content
    if isinstance(tokenizer, BytePairTokenizer):
        shortfall = config.vocab_size - tokenizer.vocab_size
        if 0 < shortfall < _PADDING and config.vocab_size % _PADDING == 0:
            tokenizer = BytePairTokenizer(tokenizer.symbols, tokenizer.merges, shortfall)
    _check_size(path, tokenizer.vocab_size, config.vocab_size)
    return tokenizer


def _from_symbols(
    path: Path, found: Symbols, vocab_size: int, corpus: str | None, moses: bool
) -> Tokenizer:
    if corpus is None and found.corpus is None and (moses or found.is_hugging_face):
        return _hugging_face_tokenizer(path, found, vocab_size)
    _check_size(path, len(found.symbols), vocab_size)
    if corpus:
        found = dataclasses.replace(found, corpus=corpus, lower_case=None)
    recorded = found.corpus or json_in(path.parent, "corpus-info.json").get("dataset")
    convention = guess_corpus(found.symbols, recorded)
    if convention is None:
        raise InputError(f"{path} doesn't show how its corpus was split into tokens; give --corpus")
    return corpus_tokenizer(found.symbols, convention, found.lower_case, found.unknown)


def _hugging_face_tokenizer(path: Path, found: Symbols, vocab_size: int) -> Tokenizer:
    # Its tokenizer takes these from the JSON files, and ignores the pickle's copies of them.
    settings = json_in(path.parent, "tokenizer_config.json")
    if settings.get("delimiter") == "":
        raise InputError(f"{path} is for a tokenizer with an empty delimiter; give --corpus")
    added = {str(i): word for word, i in json_in(path.parent, "added_tokens.json").items()}
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        added |= {index: _content(token) for index, token in decoder.items()}
    symbols = list(found.symbols)
    # An added token has an id in the model only if the embedding was resized for it.
    while len(symbols) < vocab_size and str(len(symbols)) in added:
        symbols.append(added[str(len(symbols))])
    _check_size(path, len(symbols), vocab_size)
    line_start, line_end = line_marks(symbols, _content(settings.get("eos_token", "<eos>")))
    return WordTokenizer(
        symbols,
        unknown=found.unknown,
        line_start=line_start,
        line_end=line_end,
        lower_case=bool(settings.get("lower_case")),
        raw=True,
        language=settings.get("language", "en"),
        protected=list(added.values()) or ["<formula>"],
    )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _check_size(path: Path, size: int, vocab_size: int) -> None:
    if size != vocab_size:
        raise InputError(
            f"the vocabulary in {path} has {size:,} tokens, but the model has {vocab_size:,}; "
            "give --vocab the one that it was trained with, or move this one away"
        )
