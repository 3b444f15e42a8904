"""Models that read a file's bytes exactly as they are."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.symbols import CharacterEncoder, SymbolTable, WhitespaceSplitter, checked_id
from txl_export.text.tokenizer import Decoder, Encoder, Ids, Tokenizer

_NEWLINE = 10
_ABSENT = -1


class ByteTokenizer(Tokenizer):
    """Id i stands for the byte `values[i]`; by default, all 256 bytes in order.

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
        self.values = bytes(values)
        self.drop_newlines = drop_newlines
        self.padding = limits.check_range("the vocabulary's padding", padding, 0, limits.MAX_VOCAB)

    @property
    def vocab_size(self) -> int:
        return len(self.values) + self.padding

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        """Tokenised text is enwik8's prepared corpus, with each byte written as a number."""
        if raw is False and self.drop_newlines:
            table = SymbolTable([str(value) for value in self.values])
            return CharacterEncoder(table, WhitespaceSplitter(table))
        return _ByteEncoder(self)

    def decoder(self) -> Decoder:
        return Utf8Decoder([bytes([value]) for value in self.values] + [b""] * self.padding)

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "kind": self.kind,
            "values": list(self.values),
            "drop_newlines": self.drop_newlines,
        }
        return stored | ({"padding": self.padding} if self.padding else {})


class _ByteEncoder(Encoder):
    def __init__(self, tokenizer: ByteTokenizer) -> None:
        self._drop_newlines = tokenizer.drop_newlines
        self._ids = np.full(256, _ABSENT, np.int64)
        self._ids[list(tokenizer.values)] = np.arange(len(tokenizer.values))

    def feed(self, piece: str | bytes) -> Ids:
        values = np.frombuffer(_as_bytes(piece), np.uint8)
        if self._drop_newlines:
            values = values[values != _NEWLINE]
        self.characters += len(values)
        ids = self._ids[values]
        if (absent := values[ids == _ABSENT]).size:
            raise InputError(
                f"the text has the byte 0x{absent[0]:02x}, which this model's vocabulary lacks; "
                "remove it (a byte model reads line ends and encodings as they are)"
            )
        return ids

    def finish(self, *, end_line: bool = True) -> Ids:
        return np.empty(0, np.int64)


class Utf8Decoder(Decoder):
    """For tokens that are runs of bytes: a character is held back until it is whole."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        return self._utf8.decode(self._pieces[checked_id(token, len(self._pieces))])

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


def _as_bytes(piece: str | bytes) -> bytes:
    if not isinstance(piece, str):
        return piece
    try:
        # Python hands over a command line's undecodable bytes as surrogates.
        return piece.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError("the text holds half of a surrogate pair; remove it") from error
