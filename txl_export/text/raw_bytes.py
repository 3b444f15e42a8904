"""Models that read a file's bytes exactly as they are."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np

from txl_export.errors import InputError
from txl_export.text.tokenizer import Decoder, Encoder, Ids, Tokenizer

_NEWLINE = 10
_ABSENT = -1


class ByteTokenizer(Tokenizer):
    """Id i stands for the byte `values[i]`; by default, all 256 bytes in order.

    `drop_newlines` is enwik8's convention, whose models never saw that byte.
    """

    kind = "bytes"

    def __init__(self, values: Sequence[int] = range(256), *, drop_newlines: bool = False) -> None:
        valid = isinstance(values, list | tuple | range | bytes) and all(
            type(value) is int and 0 <= value < 256 for value in values
        )
        if not valid or not values or len(set(values)) != len(values):
            raise InputError("a byte vocabulary lists distinct values from 0 to 255; restore it")
        self.values = bytes(values)
        self.drop_newlines = drop_newlines

    @property
    def vocab_size(self) -> int:
        return len(self.values)

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        return _ByteEncoder(self)

    def decoder(self) -> Decoder:
        return Utf8Decoder([bytes([value]) for value in self.values])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "values": list(self.values), "drop_newlines": self.drop_newlines}


class _ByteEncoder(Encoder):
    def __init__(self, tokenizer: ByteTokenizer) -> None:
        self._drop_newlines = tokenizer.drop_newlines
        self._ids = np.full(256, _ABSENT, np.int64)
        self._ids[list(tokenizer.values)] = np.arange(tokenizer.vocab_size)

    def feed(self, piece: str | bytes) -> Ids:
        values = np.frombuffer(as_bytes(piece), np.uint8)
        self.characters += len(values)
        if self._drop_newlines:
            values = values[values != _NEWLINE]
        ids = self._ids[values]
        if (absent := values[ids == _ABSENT]).size:
            raise InputError(
                f"the text has the byte 0x{absent[0]:02x}, which this model's vocabulary lacks; "
                "remove it, or save the text as UTF-8"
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


def checked_id(token: int, vocab_size: int) -> int:
    if not 0 <= token < vocab_size:
        raise InputError(f"id {token} is not in the vocabulary; give 0 to {vocab_size - 1:,}")
    return token


def as_bytes(piece: str | bytes) -> bytes:
    if not isinstance(piece, str):
        return piece
    try:
        # Python hands over a command line's undecodable bytes as surrogates.
        return piece.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError("the text holds half of a surrogate pair; remove it") from error
