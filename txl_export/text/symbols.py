"""A table of tokens, and an encoder for text whose tokens have whitespace between them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.tokenizer import Encoder, HeldText, Ids
from txl_export.text.unicode import TextReader


class SymbolTable:
    def __init__(self, symbols: Sequence[str], unknown: str | None = None) -> None:
        if not is_strings(symbols) or not 0 < len(symbols) <= limits.MAX_VOCAB:
            raise InputError(
                f"a vocabulary lists from 1 to {limits.MAX_VOCAB:,} strings; restore the file"
            )
        self.symbols = list(symbols)
        self.unknown = self.member(unknown)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of a symbol that is listed twice, the first id."""
        return dict(zip(self.symbols[::-1], range(len(self.symbols))[::-1], strict=True))

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.symbols))

    def member(self, symbol: str | None) -> str | None:
        if symbol is not None and symbol not in self.symbols:
            raise InputError(f"the vocabulary lacks its token {symbol!r:.40}; restore the file")
        return symbol

    def look_up(self, tokens: Sequence[str]) -> tuple[Ids, int]:
        """The tokens' ids, and how many of them were unknown."""
        get = self.ids.get
        ids = np.array([get(token, -1) for token in tokens], np.int64)
        (absent,) = np.nonzero(ids < 0)
        if absent.size:
            if self.unknown is None:
                raise InputError(
                    f"the text has {tokens[absent[0]][:40]!r}, and this model's vocabulary has "
                    "neither that nor a token for unknown ones; remove it"
                )
            ids[absent] = self.ids[self.unknown]
        return ids, absent.size


class Splitter(Protocol):
    @property
    def held(self) -> str: ...

    def feed(self, text: str, *, final: bool) -> list[str]:
        """The tokens that are certain, from a part of one line. `final` marks its last part."""


class WhitespaceSplitter:
    def __init__(self, table: SymbolTable, *, lower_case: bool = False) -> None:
        self._lower_case = lower_case
        self._enough = max(table.longest + 1, 40)
        self.held = ""

    def feed(self, text: str, *, final: bool) -> list[str]:
        text, self.held = self.held + text, ""
        words = text.split()
        if words and not final and not text[-1].isspace():
            # A word longer than any in the vocabulary is unknown however it goes on.
            self.held = words.pop()[: self._enough]
        return [word.lower() for word in words] if self._lower_case else words


class LineEncoder(Encoder):
    """Splits each line into tokens, between the marks that the corpus puts around a line."""

    def __init__(
        self,
        table: SymbolTable,
        splitter: Splitter,
        line_start: str | None = None,
        line_end: str | None = None,
    ) -> None:
        self._table, self._splitter = table, splitter
        self._start = [] if line_start is None else [line_start]
        self._end = [] if line_end is None else [line_end]
        self._reader = TextReader()
        self._in_line = False

    def feed(self, piece: str | bytes) -> Ids:
        return self._look_up(self._split(self._reader.feed(piece)))

    def finish(self, *, end_line: bool = True) -> Ids:
        tokens = self._split(self._reader.feed(b"", final=True))
        if self._in_line:
            tokens += self._split("\n") if end_line else self._splitter.feed("", final=True)
        return self._look_up(tokens)

    def held(self) -> HeldText:
        return HeldText(self._splitter.held + self._reader.held, self._in_line)

    def resume(self, held: HeldText) -> None:
        self._in_line = held.continues
        super().resume(held)

    def _split(self, text: str) -> list[str]:
        self.characters += len(text)
        *ended, rest = text.split("\n")
        tokens = []
        for line in ended:
            tokens += self._continue_line(line, final=True) + self._end
        return tokens + self._continue_line(rest, final=False) if rest else tokens

    def _continue_line(self, text: str, *, final: bool) -> list[str]:
        start = [] if self._in_line else self._start
        self._in_line = not final
        return start + self._splitter.feed(text, final=final)

    def _look_up(self, tokens: list[str]) -> Ids:
        ids, n_unknown = self._table.look_up(tokens)
        self.unknown += n_unknown
        return ids


class CharacterEncoder(LineEncoder):
    """For corpora whose every token is one character of the original, however it is spelt."""

    _n_tokens = 0

    def _look_up(self, tokens: list[str]) -> Ids:
        self._n_tokens += len(tokens)
        self.characters = self._n_tokens
        return super()._look_up(tokens)


def is_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)


def checked_id(token: int, vocab_size: int) -> int:
    if not 0 <= token < vocab_size:
        raise InputError(f"id {token} is not in the vocabulary; give 0 to {vocab_size - 1:,}")
    return token
