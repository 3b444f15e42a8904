"""Tokens one at a time: how each is spelt, and which ones are marks instead of text."""

from __future__ import annotations

from functools import cached_property

from txl_export.errors import InputError
from txl_export.text import (
    BytePairTokenizer,
    ByteTokenizer,
    CharacterTokenizer,
    EventTokenizer,
    HuggingFaceTokenizer,
    Tokenizer,
    WordTokenizer,
)
from txl_export.text.byte_pairs import END_OF_TEXT
from txl_export.text.symbols import SymbolTable


class Vocabulary:
    """A word is spelt as itself. So is a run of bytes, or as `bytes:\\xc3` if it isn't UTF-8."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._table: SymbolTable | None = getattr(tokenizer, "table", None)
        self.lists_words = isinstance(tokenizer, WordTokenizer | EventTokenizer)
        self.unknown = self._table.unknown if self._table else None
        self.end: str | None = getattr(tokenizer, "line_end", None)  # of a line or a document
        if isinstance(tokenizer, BytePairTokenizer):
            self.end = END_OF_TEXT
        elif isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.unknown is not None:
            self.unknown = tokenizer.token_of(tokenizer.unknown)
        self.marks = set(filter(None, (self.end, getattr(tokenizer, "line_start", None))))

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes in the middle of a text, for a model that spells its words out."""
        tokenizer = self.tokenizer
        if isinstance(tokenizer, BytePairTokenizer | CharacterTokenizer):
            return tokenizer.pieces
        if isinstance(tokenizer, ByteTokenizer):
            return [bytes([value]) for value in tokenizer.values] + [b""] * tokenizer.padding
        # Alone, a token would lose the space before it.
        return [
            tokenizer.decode([token, token]).removeprefix(tokenizer.decode([token])).encode()
            for token in range(tokenizer.vocab_size)
        ]

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a word's first token starts with the space before it."""
        return not self.lists_words and any(p[:1] == b" " and p.strip() for p in self.pieces)

    @cached_property
    def names(self) -> list[str]:
        if self._table and self.lists_words:
            return self._table.symbols
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            return list(map(self.tokenizer.token_of, range(self.tokenizer.vocab_size)))
        return list(map(_spell, self.pieces))

    @cached_property
    def _ids(self) -> dict[str, int]:
        if self._table and self.lists_words:
            return self._table.ids
        spelt = {name: token for token, name in enumerate(self.names)}
        return spelt | (self._table.ids if self._table else {})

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
