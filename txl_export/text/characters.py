"""Character-level models in the manner of text8."""

from collections.abc import Sequence
from typing import Any

from txl_export.text.raw_bytes import Utf8Decoder
from txl_export.text.symbols import CharacterEncoder, SymbolTable, WhitespaceSplitter
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer

_SPACE = "_"


class CharacterTokenizer(Tokenizer):
    """One token for each character, with "_" for a space and none for a line break."""

    kind = "characters"

    def __init__(
        self, symbols: Sequence[str], *, unknown: str | None = None, lower_case: bool = True
    ) -> None:
        self.table = SymbolTable(symbols, unknown)
        self.lower_case = lower_case

    @property
    def vocab_size(self) -> int:
        return len(self.table.symbols)

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        """Tokenised text is the prepared corpus, with a space after every character."""
        if raw is False:
            splitter = WhitespaceSplitter(self.table, lower_case=self.lower_case)
            return CharacterEncoder(self.table, splitter)
        return CharacterEncoder(self.table, _CharacterSplitter(self.lower_case))

    def decoder(self) -> Decoder:
        texts = (" " if symbol == _SPACE else symbol for symbol in self.table.symbols)
        return Utf8Decoder([text.encode(errors="replace") for text in texts])

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "unknown": self.table.unknown,
            "lower_case": self.lower_case,
            "symbols": self.table.symbols,
        }


class _CharacterSplitter:
    held = ""

    def __init__(self, lower_case: bool) -> None:
        self._lower_case = lower_case

    def feed(self, text: str, *, final: bool) -> list[str]:
        text = text.replace(" ", _SPACE).replace("\t", _SPACE)
        # One at a time, because a string's lower case can depend on its neighbours.
        return list(map(str.lower, text) if self._lower_case else text)
