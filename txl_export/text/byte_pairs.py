"""GPT-2's byte-pair encoding, as NVIDIA's training script applies it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.blocks import Blocks
from txl_export.text.hugging_face import compiled
from txl_export.text.raw_bytes import Utf8Decoder
from txl_export.text.symbols import SymbolTable, is_strings
from txl_export.text.tokenizer import Decoder, Encoder, HeldText, Ids, Tokenizer
from txl_export.text.unicode import TextReader

END_OF_TEXT = "<|endoftext|>"
MAX_BLOCK = 16_384  # characters; no pair reaches from a word into the whitespace after it

# GPT-2 spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}


class BytePairTokenizer(Tokenizer):
    """`padding` counts the ids after the last symbol, which stand for nothing."""

    kind = "byte-pairs"

    def __init__(
        self, symbols: Sequence[str], merges: Sequence[Sequence[str]], padding: int = 0
    ) -> None:
        table = SymbolTable(symbols, END_OF_TEXT)
        self.symbols, self.ids = table.symbols, table.ids
        if len(self.ids) != len(self.symbols) or set("".join(self.symbols)) - BYTE_OF.keys():
            raise InputError("the byte-pair vocabulary isn't spelt in GPT-2's bytes; restore it")
        if not isinstance(merges, list | tuple) or not all(map(self._is_merge, merges)):
            raise InputError("the byte-pair merges don't fit their vocabulary; restore both")
        self.merges = [list(pair) for pair in merges]
        self.padding = limits.check_range("the vocabulary's padding", padding, 0, limits.MAX_VOCAB)

    @property
    def vocab_size(self) -> int:
        return len(self.symbols) + self.padding

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        return _BytePairEncoder(self)

    def decoder(self) -> Decoder:
        return Utf8Decoder(self.pieces)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "padding": self.padding,
            "symbols": self.symbols,
            "merges": self.merges,
        }

    @cached_property
    def pieces(self) -> list[bytes]:
        spelt = [bytes(map(BYTE_OF.__getitem__, symbol)) for symbol in self.symbols]
        return spelt + [b""] * self.padding

    @cached_property
    def engine(self) -> Any:
        """The `tokenizers` library's encoder."""
        # Bytes that the vocabulary lacks get ids past its end, so that they can be counted.
        absent = [symbol for symbol in BYTE_OF if symbol not in self.ids]
        ids = self.ids | {symbol: len(self.ids) + i for i, symbol in enumerate(absent)}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        model = {"type": "BPE", "vocab": ids, "merges": [" ".join(pair) for pair in self.merges]}
        return compiled({"version": "1.0", "pre_tokenizer": byte_level, "model": model})

    def _is_merge(self, pair: Any) -> bool:
        if not is_strings(pair) or len(pair) != 2:
            return False
        return all(symbol and symbol in self.ids for symbol in (*pair, "".join(pair)))


class _BytePairEncoder(Encoder):
    """A document loses the whitespace at its ends, and is closed by the end-of-text token."""

    def __init__(self, tokenizer: BytePairTokenizer) -> None:
        self._engine = tokenizer.engine
        self._n_symbols, self._end = len(tokenizer.symbols), tokenizer.ids[END_OF_TEXT]
        self._reader = TextReader()
        self._blocks = Blocks(MAX_BLOCK, r"(?<=\S)[ \t\n]")
        self._in_document = False

    def feed(self, piece: str | bytes) -> Ids:
        return self._encode(self._blocks.feed(self._reader.feed(piece)))

    def finish(self, *, end_line: bool = True) -> Ids:
        blocks = self._blocks.feed(self._reader.feed(b"", final=True))
        return self._encode([*blocks, self._blocks.flush() + END_OF_TEXT * end_line])

    def held(self) -> HeldText:
        return HeldText(self._blocks.held + self._reader.held, self._in_document)

    def resume(self, held: HeldText) -> None:
        self._in_document = held.continues
        super().resume(held)

    def _encode(self, blocks: list[str]) -> Ids:
        found = []
        for block in blocks:
            *ended, rest = block.split(END_OF_TEXT)
            for text in ended:
                found += [*self._encode_text(text.rstrip()), self._end]
                self._in_document = False
            found += self._encode_text(rest)
        ids = np.array(found, np.int64)
        absent = ids >= self._n_symbols
        self.unknown += int(absent.sum())
        ids[absent] = self._end  # which is also GPT-2's unknown token
        return ids

    def _encode_text(self, text: str) -> list[int]:
        if not self._in_document:
            text = text.lstrip()
        self._in_document |= bool(text)
        self.characters += len(text)
        return self._engine.encode(text).ids
