"""Character-level models: text8, and those of languages that put no spaces between words."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from txl_export.errors import InputError
from txl_export.text.raw_bytes import Utf8Decoder
from txl_export.text.symbols import CharacterEncoder, SymbolTable, WhitespaceSplitter
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer

_TEXT8_SPACE = "_"


class CharacterTokenizer(Tokenizer):
    """One token for each character, with `space` for a space and `line_end` for a line break.

    Where one of those is None, it has no token. The defaults are text8's.
    """

    kind = "characters"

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
        self.table = SymbolTable(symbols, unknown)
        self.lower_case, self.space = lower_case, space
        self.line_end = self.table.member(line_end)

    @property
    def vocab_size(self) -> int:
        return len(self.table.symbols)

    @cached_property
    def pieces(self) -> list[bytes]:
        texts = ({self.space: " ", self.line_end: "\n"}.get(s, s) for s in self.table.symbols)
        return [
            text.encode(errors="surrogateescape" if _is_byte(text) else "replace") for text in texts
        ]

    @cached_property
    def splits_characters(self) -> bool:
        """Python 2 cut a line into its bytes, of which most aren't characters."""
        singles = [symbol for symbol in self.table.symbols if len(symbol) == 1]
        return any(map(_is_byte, singles)) and all(s.isascii() or _is_byte(s) for s in singles)

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        """Tokenised text is the prepared corpus, with a space after every character."""
        if raw is False:
            splitter = WhitespaceSplitter(self.table, lower_case=self.lower_case)
            return CharacterEncoder(self.table, splitter, line_end=self.line_end)
        return CharacterEncoder(self.table, _CharacterSplitter(self), line_end=self.line_end)

    def decoder(self) -> Decoder:
        return Utf8Decoder(self.pieces)

    def to_dict(self) -> dict[str, Any]:
        is_text8 = self.space == _TEXT8_SPACE and self.line_end is None
        return {
            "kind": self.kind,
            "unknown": self.table.unknown,
            "lower_case": self.lower_case,
            **({} if is_text8 else {"space": self.space, "line_end": self.line_end}),
            "symbols": self.table.symbols,
        }


class _CharacterSplitter:
    held = ""

    def __init__(self, tokenizer: CharacterTokenizer) -> None:
        self._tokenizer = tokenizer

    def feed(self, text: str, *, final: bool) -> list[str]:
        tokenizer = self._tokenizer
        ids, space = tokenizer.table.ids, tokenizer.space
        if space is None:
            text = "".join(c for c in text if c in ids or not c.isspace())
        else:
            text = (text if "\t" in ids else text.replace("\t", " ")).replace(" ", space)
        if tokenizer.splits_characters:
            text = text.encode().decode("ascii", "surrogateescape")
        # One at a time, because a string's lower case can depend on its neighbours.
        return list(map(str.lower, text) if tokenizer.lower_case else text)


def _is_byte(symbol: str) -> bool:
    return len(symbol) == 1 and "\udc80" <= symbol <= "\udcff"
