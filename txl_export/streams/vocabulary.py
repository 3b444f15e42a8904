"""Tokens one at a time: how each is spelt, and which ones are marks instead of text."""

from __future__ import annotations

from functools import cached_property

from txl_export.errors import InputError
from txl_export.text import (
    BytePairTokenizer,
    ByteTokenizer,
    CharacterTokenizer,
    Tokenizer,
    WordTokenizer,
)
from txl_export.text.byte_pairs import BYTE_OF, END_OF_TEXT


class Vocabulary:
    """A word is spelt as itself. So is a run of bytes, or as `bytes:\\xc3` if it isn't UTF-8."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.unknown: str | None = None
        self.end: str | None = None  # of a line or a document
        self.marks: set[str] = set()
        if isinstance(tokenizer, WordTokenizer):
            self.unknown, self.end = tokenizer.table.unknown, tokenizer.line_end
            self.marks = set(filter(None, (tokenizer.line_start, tokenizer.line_end)))
        elif isinstance(tokenizer, CharacterTokenizer):
            self.unknown = tokenizer.table.unknown
        elif isinstance(tokenizer, BytePairTokenizer):
            self.end, self.marks = END_OF_TEXT, {END_OF_TEXT}

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes, for a model that spells its words out."""
        tokenizer = self.tokenizer
        if isinstance(tokenizer, ByteTokenizer):
            return [bytes([value]) for value in tokenizer.values]
        if isinstance(tokenizer, BytePairTokenizer):
            spelt = [bytes(map(BYTE_OF.__getitem__, symbol)) for symbol in tokenizer.symbols]
            return spelt + [b""] * tokenizer.padding
        return [tokenizer.decode([token]).encode() for token in range(tokenizer.vocab_size)]

    @cached_property
    def names(self) -> list[str]:
        if isinstance(self.tokenizer, WordTokenizer):
            return self.tokenizer.table.symbols
        return list(map(_spell, self.pieces))

    @cached_property
    def _ids(self) -> dict[str, int]:
        if isinstance(self.tokenizer, WordTokenizer):
            return self.tokenizer.table.ids
        return {name: token for token, name in enumerate(self.names)}

    def name(self, token: int) -> str:
        """A model's softmax may be padded past its vocabulary."""
        return self.names[token] if token < len(self.names) else ""

    def id(self, name: str) -> int:
        if name not in self._ids:
            raise InputError(
                f"{name!r:.40} is not one token of this vocabulary; spell it as the vocabulary does, or give its id"
            )
        return self._ids[name]


def _spell(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
