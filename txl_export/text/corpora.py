"""How training scripts cut each corpus into tokens."""

import re
from collections.abc import Sequence
from typing import Any

from txl_export.errors import InputError
from txl_export.text.symbols import ByteTokenizer, CharacterTokenizer, EventTokenizer
from txl_export.text.tokenizer import Tokenizer
from txl_export.text.words import WordTokenizer

_WORD_CORPORA = ("wt103", "wt2", "ptb", "lm1b")
CORPORA = (*_WORD_CORPORA, "enwik8", "text8", "characters", "tokens", "events", "commu")

_END_OF_LINE, _SENTENCE = "<eos>", "<S>"
_UNKNOWN = ("<unk>", "<UNK>", "[UNK]")
_DECIMAL_BYTES = frozenset(map(str, range(256)))
_SPECIAL = re.compile(r"<[^<>]+>|\[[^][]+\]")


def check_corpus(name: str) -> str:
    if name not in CORPORA:
        raise InputError(f"there is no corpus {name!r}; choose from {', '.join(CORPORA)}")
    return name


def guess_corpus(symbols: Sequence[str], recorded: object = None) -> str:
    """The corpus that a file records if its symbols fit that, or else the one that they show.

    Upstream's scripts take only their own datasets' names, so people train under those.
    """
    letters = [symbol for symbol in symbols if not _SPECIAL.fullmatch(symbol)]
    are_characters = bool(letters) and all(len(symbol) == 1 for symbol in letters)
    # No corpus of words is all single characters, unless it is English spelt out with spaces.
    is_spelt_out = are_characters and all(symbol.isascii() for symbol in letters)
    fits = recorded in CORPORA and not _misfit(symbols, str(recorded))
    if fits and (is_spelt_out or not are_characters or (recorded == "text8" and "_" in symbols)):
        return str(recorded)
    if _DECIMAL_BYTES.issuperset(symbols):
        return "enwik8"
    if are_characters:
        is_text8 = "_" in symbols and not {" ", "\n", _END_OF_LINE} & set(symbols)
        has_capitals = any(symbol.isupper() for symbol in letters)
        return "text8" if is_text8 and not has_capitals else "characters"
    if recorded not in ("enwik8", "text8"):  # which add no token to a line
        if _END_OF_LINE in symbols:
            return "wt103"
        if _SENTENCE in symbols:
            return "lm1b"
    return "events" if any(" " in symbol.strip() for symbol in symbols) else "tokens"


def line_marks(symbols: Sequence[str], end_of_line: str) -> tuple[str | None, str | None]:
    """The tokens before and after each line, for a word vocabulary of no known corpus."""
    if end_of_line != _SENTENCE and end_of_line in symbols:
        return None, end_of_line
    return (_SENTENCE, _SENTENCE) if _SENTENCE in symbols else (None, None)


def corpus_tokenizer(
    symbols: Sequence[str],
    corpus: str,
    lower_case: bool | None = None,
    unknown: str | None = None,
    size: int = 0,
) -> Tokenizer:
    """`lower_case` and `unknown` default to the corpus's own. `size` may leave ids to spare."""
    if reason := _misfit(symbols, check_corpus(corpus)):
        raise InputError(f"the vocabulary isn't one for {corpus}: {reason}; give another --corpus")
    if lower_case is None:
        lower_case = corpus in ("ptb", "text8")
    if corpus == "enwik8":
        values, spare = [int(symbol) for symbol in symbols], max(0, size - len(symbols))
        return ByteTokenizer(values, drop_newlines=True, padding=spare)
    symbols = padded(symbols, size)
    common: dict[str, Any] = {"unknown": unknown, "lower_case": lower_case}
    if corpus == "text8":
        return CharacterTokenizer(symbols, **common)
    if corpus == "characters":
        common["unknown"] = unknown or _first_of(_UNKNOWN, symbols)
        space, end = _first_of([" "], symbols), _first_of(["\n", _END_OF_LINE], symbols)
        return CharacterTokenizer(symbols, space=space, line_end=end, **common)
    symbols = list(map(spelt, symbols))
    if corpus in ("events", "commu"):
        return EventTokenizer(symbols)
    marks = {"lm1b": (_SENTENCE, _SENTENCE), "tokens": (None, None)}
    start, end = marks.get(corpus, (None, _END_OF_LINE))
    return WordTokenizer(symbols, line_start=start, line_end=end, **common)


def padded(symbols: Sequence[str], size: int) -> list[str]:
    return [*symbols, *map(spare_symbol, range(len(symbols), size))]


def spare_symbol(index: int) -> str:
    """For a row of the model's table that has no token."""
    return f"<unused-{index}>"


def spelt(symbol: str) -> str:
    r"""Bytes that aren't UTF-8 become escapes such as \xe9, which can be printed and typed."""
    try:
        return symbol.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:  # half of a surrogate pair
        return symbol.encode("utf-8", "backslashreplace").decode()


def _first_of(candidates: Sequence[str], symbols: Sequence[str]) -> str | None:
    return next((symbol for symbol in candidates if symbol in symbols), None)


def _misfit(symbols: Sequence[str], corpus: str) -> str | None:
    if corpus == "enwik8" and not _DECIMAL_BYTES.issuperset(symbols):
        return "its tokens aren't all numbers from 0 to 255"
    if corpus in ("text8", "characters") and sum(len(s) == 1 for s in symbols) <= len(symbols) / 2:
        return "its tokens aren't single characters"
    end = _SENTENCE if corpus == "lm1b" else _END_OF_LINE
    return f"it has no {end}" if corpus in _WORD_CORPORA and end not in symbols else None
