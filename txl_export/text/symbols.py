"""Tokenizers that look tokens up in a list: of music's named events, of characters, or of bytes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.tokenizer import NOTHING_HELD, Decoder, Encoder, HeldText, Ids, Tokenizer

LONGEST_WORD = 256  # characters; a longer one is unknown, unless the vocabulary has such words
_TEXT8_SPACE = "_"


class SymbolTokenizer(Tokenizer):
    """Id i stands for `symbols[i]`."""

    def __init__(self, symbols: Sequence[str], unknown: str | None = None) -> None:
        if not is_strings(symbols) or not 0 < len(symbols) <= limits.MAX_VOCAB:
            raise InputError(f"a vocabulary lists 1 to {limits.MAX_VOCAB:,} strings; restore it")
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
        return self._look_up(self._tokens(text, final, end_line))

    def _tokens(self, text: str, final: bool, end_line: bool) -> list[str]:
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
        return tokens

    def _split(self, text: str, final: bool) -> list[str]:
        """Returns the tokens that are certain, from part of a line."""
        words = self._words(text, final)
        return list(map(str.lower, words)) if self._tokenizer.lower_case else words

    def _words(self, text: str, final: bool) -> list[str]:
        words = text.split()
        if words and not final and not text[-1].isspace():
            self._rest = words.pop()[: self._tokenizer.longest + 1]
        return words

    def _look_up(self, tokens: list[str]) -> Ids:
        get, unknown = self._tokenizer.ids.get, self._tokenizer.unknown
        ids = np.fromiter(map(get, tokens, repeat(-1)), np.int64, len(tokens))
        if (absent := np.flatnonzero(ids < 0)).size and unknown is None:
            word = tokens[absent[0]][:40]
            raise InputError(f"this model has neither {word!r} nor an unknown word; remove it")
        ids[absent] = unknown or 0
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


class CharacterTokenizer(SymbolTokenizer):
    """Each character is a token, with `space` for a space and `line_end` for a line break.

    Where one of those is None, it has no token. The defaults are text8's.
    """

    kind, prepared = "characters", r"(\S\s+){100}"

    def __init__(
        self,
        symbols: Sequence[str],
        *,
        unknown: str | None = None,
        lower_case: bool = True,
        space: str | None = _TEXT8_SPACE,
        line_end: str | None = None,
    ) -> None:
        if space not in (_TEXT8_SPACE, " ", None):
            raise InputError(f"the vocabulary's space is {space!r:.40}; restore the file")
        super().__init__(symbols, unknown)
        self.lower_case, self.space, self.line_end = lower_case, space, self._member(line_end)
        texts = ({space: " ", line_end: "\n"}.get(symbol, symbol) for symbol in symbols)
        self.pieces = [
            t.encode(errors="surrogateescape" if _is_byte(t) else "replace") for t in texts
        ]
        self.ids = {symbol: token for token, symbol in reversed(list(enumerate(symbols)))}
        del self.names  # to be spelt from the pieces

    @cached_property
    def splits_characters(self) -> bool:
        """Python 2 cut a line into its bytes, of which most aren't characters."""
        singles = [symbol for symbol in self.symbols if len(symbol) == 1]
        return any(map(_is_byte, singles)) and all(s.isascii() or _is_byte(s) for s in singles)

    def id_of(self, name: str) -> int | None:
        return self.ids.get(name, self.names.index(name) if name in self.names else None)

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        """Tokenised text is the prepared corpus, with a space after every character."""
        return (LineEncoder if raw is False else _CharacterEncoder)(self, held)


class _CharacterEncoder(LineEncoder):
    _tokenizer: CharacterTokenizer

    def _words(self, text: str, final: bool) -> list[str]:
        ids, space = self._tokenizer.ids, self._tokenizer.space
        if space is None:
            text = "".join(c for c in text if c in ids or not c.isspace())
        else:
            text = (text if "\t" in ids else text.replace("\t", " ")).replace(" ", space)
        if self._tokenizer.splits_characters:
            text = text.encode().decode("ascii", "surrogateescape")
        return list(text)


class ByteTokenizer(Tokenizer):
    """Id i stands for the byte `values[i]`; by default, all 256 bytes in order.

    A string is read as UTF-8 with plain newlines, and `bytes` are read as they are.
    `drop_newlines` is enwik8's convention, whose models never saw that byte. `padding` counts the
    ids after the last value, which stand for nothing.
    """

    kind = "bytes"

    def __init__(
        self, values: Sequence[int] = range(256), *, drop_newlines: bool = False, padding: int = 0
    ) -> None:
        listed = values if isinstance(values, list | tuple | range | bytes) else ()
        distinct = {value for value in listed if type(value) is int and 0 <= value < 256}
        if not distinct or len(distinct) != len(values):
            raise InputError("a byte vocabulary lists distinct values from 0 to 255; restore it")
        self.values, self.drop_newlines = list(values), drop_newlines
        self.padding = limits.check_range("the vocabulary's padding", padding, 0, limits.MAX_VOCAB)
        self.vocab_size = len(values) + padding
        self.pieces = [bytes([value]) for value in values] + [b""] * padding
        self.prepared = r"\s*(\d{1,3}\s+){100}" if drop_newlines else None
        self.id_of_byte = np.full(256, -1, np.int64)
        self.id_of_byte[list(values)] = np.arange(len(values))

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        """Tokenised text is enwik8's prepared corpus, with each byte written as a number."""
        if raw is False and self.drop_newlines:
            return LineEncoder(CharacterTokenizer(list(map(str, self.values))), held)
        return _ByteEncoder(self, held)


class _ByteEncoder(Encoder):
    _tokenizer: ByteTokenizer

    def feed(self, piece: str | bytes) -> Ids:
        if isinstance(piece, str):
            return super().feed(piece)
        return np.concatenate([self.finish(), self._look_up(piece)])

    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        return self._look_up(text.encode())

    def _look_up(self, data: bytes) -> Ids:
        data = data.replace(b"\n", b"") if self._tokenizer.drop_newlines else data
        if absent := data.translate(None, bytes(self._tokenizer.values)):
            raise InputError(f"this model's vocabulary lacks the byte 0x{absent[0]:02x}; remove it")
        self.characters += len(data)
        return self._tokenizer.id_of_byte[np.frombuffer(data, np.uint8)]


def _is_byte(symbol: str) -> bool:
    return len(symbol) == 1 and "\udc80" <= symbol <= "\udcff"


def is_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
