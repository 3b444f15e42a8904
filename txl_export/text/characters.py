"""Models that read a character at a time, or a byte at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.symbols import LineEncoder, SymbolTokenizer
from txl_export.text.tokenizer import NOTHING_HELD, Encoder, HeldText, Ids, Tokenizer

_TEXT8_SPACE = "_"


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

    def to_dict(self) -> dict[str, Any]:
        is_text8 = self.space == _TEXT8_SPACE and self.line_end is None
        return {
            "kind": self.kind,
            "unknown": self.unknown_token,
            "lower_case": self.lower_case,
            **({} if is_text8 else {"space": self.space, "line_end": self.line_end}),
            "symbols": self.symbols,
        }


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
        valid = isinstance(values, list | tuple | range | bytes) and all(
            type(value) is int and 0 <= value < 256 for value in values
        )
        if not valid or not values or len(set(values)) != len(values):
            raise InputError("a byte vocabulary lists distinct values from 0 to 255; restore it")
        self.values, self.drop_newlines = bytes(values), drop_newlines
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

    def to_dict(self) -> dict[str, Any]:
        stored = {"values": list(self.values), "drop_newlines": self.drop_newlines}
        return {"kind": self.kind, **stored} | ({"padding": self.padding} if self.padding else {})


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
        if absent := data.translate(None, self._tokenizer.values):
            raise InputError(
                f"the text has the byte 0x{absent[0]:02x}, which this model's vocabulary lacks; "
                "remove it"
            )
        self.characters += len(data)
        return self._tokenizer.id_of_byte[np.frombuffer(data, np.uint8)]


def _is_byte(symbol: str) -> bool:
    return len(symbol) == 1 and "\udc80" <= symbol <= "\udcff"
