"""Music models, whose tokens are named events such as "Note On_60"."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from txl_export.errors import InputError
from txl_export.text.symbols import LineEncoder, SymbolTable, WhitespaceSplitter, checked_id
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer


class EventTokenizer(Tokenizer):
    """Reads events with any whitespace between them, and writes one on each line.

    `aliases` gives the event for each other spelling, as for a sharp and the flat above it.
    """

    kind = "events"

    def __init__(self, symbols: Sequence[str], aliases: Mapping[str, str] | None = None) -> None:
        self.table = SymbolTable(symbols)
        if not isinstance(aliases, Mapping | None):
            raise InputError("the vocabulary's aliases are not a JSON object; restore the file")
        self.aliases = {
            name: str(self.table.member(event)) for name, event in (aliases or {}).items()
        }

    @property
    def vocab_size(self) -> int:
        return len(self.table.symbols)

    @cached_property
    def by_words(self) -> dict[tuple[str, ...], str]:
        events = self.aliases | {symbol: symbol for symbol in reversed(self.table.symbols)}
        return {tuple(name.split()): event for name, event in events.items()}

    @cached_property
    def beginnings(self) -> set[tuple[str, ...]]:
        """The first words of the events that have several."""
        return {words[:n] for words in self.by_words for n in range(1, len(words))}

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        return LineEncoder(self.table, _EventSplitter(self))

    def decoder(self) -> Decoder:
        return _EventDecoder(self.table.symbols)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "symbols": self.table.symbols, "aliases": self.aliases}


class _EventSplitter:
    """Joins words into the longest event that they spell."""

    def __init__(self, tokenizer: EventTokenizer) -> None:
        self._tokenizer = tokenizer
        self._words = WhitespaceSplitter(tokenizer.table)
        self._open: tuple[str, ...] = ()

    @property
    def held(self) -> str:
        return " ".join([*self._open, self._words.held])

    def feed(self, text: str, *, final: bool) -> list[str]:
        known, beginnings = self._tokenizer.by_words, self._tokenizer.beginnings
        found = []
        for word in self._words.feed(text, final=final):
            longer = (*self._open, word)
            if (
                self._open
                and self._open in known
                and longer not in known
                and longer not in beginnings
            ):
                found.append(self._open)
                longer = (word,)
            self._open = longer if longer in beginnings else ()
            found += [] if self._open else [longer]
        if final and self._open:
            found.append(self._open)
            self._open = ()
        return [known.get(words, " ".join(words)) for words in found]


class _EventDecoder(Decoder):
    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols, self._before = symbols, ""

    def feed(self, token: int) -> str:
        text = self._before + self._symbols[checked_id(token, len(self._symbols))]
        self._before = "\n"
        return text
