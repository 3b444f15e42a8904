"""Tokenizers that look tokens up in a list, and the one for music, whose tokens are named events."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.tokenizer import NOTHING_HELD, Decoder, Encoder, HeldText, Ids, Tokenizer

LONGEST_WORD = 256  # characters; a longer one is unknown, unless the vocabulary has such words


class SymbolTokenizer(Tokenizer):
    """Id i stands for `symbols[i]`."""

    def __init__(self, symbols: Sequence[str], unknown: str | None = None) -> None:
        if not is_strings(symbols) or not 0 < len(symbols) <= limits.MAX_VOCAB:
            raise InputError(
                f"a vocabulary lists from 1 to {limits.MAX_VOCAB:,} strings; restore the file"
            )
        self.symbols = self.names = list(symbols)
        self.vocab_size, self.unknown_token = len(symbols), self._member(unknown)
        self.unknown = None if unknown is None else self.symbols.index(unknown)

    @cached_property
    def longest(self) -> int:
        return max(LONGEST_WORD, max(map(len, self.symbols)))

    def _member(self, symbol: str | None) -> str | None:
        if symbol is not None and symbol not in self.symbols:
            raise InputError(f"the vocabulary lacks its token {symbol!r:.40}; restore the file")
        return symbol


class LineEncoder(Encoder):
    """Splits each line at whitespace, between the marks that the corpus puts around a line."""

    _tokenizer: SymbolTokenizer

    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        tokenizer, tokens = self._tokenizer, []
        *ended, last = text.split("\n")
        if end_line and (last or (self._continues and not ended)):
            ended, last, text = [*ended, last], "", f"{text}\n"
        for index, line in enumerate([*ended, last] if last else ended):
            ends = index < len(ended)
            if not self._continues and tokenizer.line_start is not None:
                tokens.append(tokenizer.line_start)
            tokens += self._split(line, final or ends)
            if ends and tokenizer.line_end is not None:
                tokens.append(tokenizer.line_end)
            self._continues = not ends
        self.characters += len(text) - len(self._rest) if tokenizer.lists_words else len(tokens)
        return self._look_up(tokens)

    def _split(self, text: str, final: bool) -> list[str]:
        """Returns the tokens that are certain, from part of a line."""
        words = self._words(text, final)
        return [word.lower() for word in words] if self._tokenizer.lower_case else words

    def _words(self, text: str, final: bool) -> list[str]:
        words = text.split()
        if words and not final and not text[-1].isspace():
            self._rest = words.pop()[: self._tokenizer.longest + 1]
        return words

    def _look_up(self, tokens: list[str]) -> Ids:
        get, unknown = self._tokenizer.ids.get, self._tokenizer.unknown
        ids = np.array([get(token, -1) for token in tokens], np.int64)
        (absent,) = np.nonzero(ids < 0)
        if absent.size:
            if unknown is None:
                raise InputError(
                    f"the text has {tokens[absent[0]][:40]!r}, and this model's vocabulary has "
                    "neither that nor a token for unknown ones; remove it"
                )
            ids[absent] = unknown
            self.unknown += absent.size
        return ids


class EventTokenizer(SymbolTokenizer):
    """Reads events such as "Note On_60" with any whitespace between them, and writes one a line.

    `aliases` gives the event for each other spelling, as for a sharp and the flat above it.
    """

    kind, lists_words = "events", True

    def __init__(self, symbols: Sequence[str], aliases: Mapping[str, str] | None = None) -> None:
        super().__init__(symbols)
        if not isinstance(aliases, Mapping | None):
            raise InputError("the vocabulary's aliases are not a JSON object; restore the file")
        self.aliases = {name: str(self._member(event)) for name, event in (aliases or {}).items()}

    @cached_property
    def by_words(self) -> dict[tuple[str, ...], str]:
        events = self.aliases | {symbol: symbol for symbol in reversed(self.symbols)}
        return {tuple(name.split()): event for name, event in events.items()}

    @cached_property
    def beginnings(self) -> set[tuple[str, ...]]:
        """The first words of the events that have several."""
        return {words[:n] for words in self.by_words for n in range(1, len(words))}

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        return _EventEncoder(self, held)

    def decoder(self, *, raw: bool | None = None) -> Decoder:
        return _EventDecoder(self)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "symbols": self.symbols, "aliases": self.aliases}


class _EventEncoder(LineEncoder):
    """Joins words into the longest event that they spell."""

    _tokenizer: EventTokenizer

    def _split(self, text: str, final: bool) -> list[str]:
        known, beginnings = self._tokenizer.by_words, self._tokenizer.beginnings
        found, begun = [], tuple[str, ...]()
        for word in self._words(text, final):
            longer = (*begun, word)
            if begun and begun in known and longer not in known and longer not in beginnings:
                found.append(begun)
                longer = (word,)
            begun = longer if longer in beginnings else ()
            found += [] if begun else [longer]
        if begun and final:
            found.append(begun)
        elif begun:
            self._rest = " ".join([*begun, self._rest])
        return [known.get(words, " ".join(words)) for words in found]


class _EventDecoder(Decoder):
    _before = ""

    def feed(self, token: int) -> str:
        text, self._before = self._before + self._tokenizer.token_of(token), "\n"
        return text


def is_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
