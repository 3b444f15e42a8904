"""GPT-2's byte-pair encoding, as NVIDIA's training script applies it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.text.hugging_face import compiled
from txl_export.text.symbols import is_strings
from txl_export.text.tokenizer import NOTHING_HELD, Encoder, HeldText, Ids, Tokenizer

END_OF_TEXT = "<|endoftext|>"
MAX_BLOCK = 16_384  # characters; no pair reaches from a word into the whitespace after it

# GPT-2 spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}


class BytePairTokenizer(Tokenizer):
    """`padding` counts the ids after the last symbol, which stand for nothing."""

    kind, line_end = "byte-pairs", END_OF_TEXT

    def __init__(
        self, symbols: Sequence[str], merges: Sequence[Sequence[str]], padding: int = 0
    ) -> None:
        if not is_strings(symbols) or END_OF_TEXT not in symbols:
            raise InputError(f"the byte-pair vocabulary lacks {END_OF_TEXT}; restore it")
        self.symbols = list(symbols)
        self.symbol_ids = {symbol: token for token, symbol in enumerate(symbols)}
        if len(self.symbol_ids) != len(symbols) or set("".join(symbols)) - BYTE_OF.keys():
            raise InputError("the byte-pair vocabulary isn't spelt in GPT-2's bytes; restore it")
        if not isinstance(merges, list | tuple) or not all(map(self._is_merge, merges)):
            raise InputError("the byte-pair merges don't fit their vocabulary; restore both")
        self.merges = [list(pair) for pair in merges]
        self.padding = limits.check_range("the vocabulary's padding", padding, 0, limits.MAX_VOCAB)
        self.vocab_size = len(symbols) + padding

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        return _BytePairEncoder(self, held)

    def to_dict(self) -> dict[str, Any]:
        stored = {"padding": self.padding, "symbols": self.symbols, "merges": self.merges}
        return {"kind": self.kind, **stored}

    @cached_property
    def pieces(self) -> list[bytes]:
        spelt = [bytes(map(BYTE_OF.__getitem__, symbol)) for symbol in self.symbols]
        return spelt + [b""] * self.padding

    @cached_property
    def engine(self) -> Any:
        """The `tokenizers` library's encoder."""
        # Bytes that the vocabulary lacks get ids past its end, so that they can be counted.
        absent = [symbol for symbol in BYTE_OF if symbol not in self.symbol_ids]
        ids = self.symbol_ids | {symbol: i for i, symbol in enumerate(absent, len(self.symbols))}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        model = {"type": "BPE", "vocab": ids, "merges": [" ".join(pair) for pair in self.merges]}
        return compiled({"version": "1.0", "pre_tokenizer": byte_level, "model": model})

    def _is_merge(self, pair: Any) -> bool:
        if not is_strings(pair) or len(pair) != 2:
            return False
        return all(symbol and symbol in self.symbol_ids for symbol in (*pair, "".join(pair)))


class _BytePairEncoder(Encoder):
    """A document loses the whitespace at its ends, and is closed by the end-of-text token."""

    _tokenizer: BytePairTokenizer

    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        blocks, found = self._cut(text, final, MAX_BLOCK, r"(?<=\S)[ \t\n]"), []
        end = self._tokenizer.symbol_ids[END_OF_TEXT]
        if end_line:
            blocks[-1] += END_OF_TEXT
        for block in blocks:
            *ended, rest = block.split(END_OF_TEXT)
            for document in ended:
                found += [*self._encode_text(document.rstrip()), end]
                self._continues = False
            found += self._encode_text(rest)
        ids = np.array(found, np.int64)
        absent = ids >= len(self._tokenizer.symbols)
        self.unknown += int(absent.sum())
        ids[absent] = end  # which is also GPT-2's unknown token
        return ids

    def _encode_text(self, text: str) -> list[int]:
        if not self._continues:
            text = text.lstrip()
        self._continues |= bool(text)
        self.characters += len(text)
        return self._tokenizer.engine.encode(text).ids
