"""What Hugging Face's `tokenizers` library runs: any tokenizer.json, and GPT-2's byte pairs."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from txl_export import limits, optional
from txl_export.errors import InputError
from txl_export.text.symbols import is_strings
from txl_export.text.tokenizer import NOTHING_HELD, Decoder, Encoder, HeldText, Ids, Tokenizer

END_OF_TEXT = "<|endoftext|>"
MAX_BLOCK = 16_384  # characters; no token reaches from a word into the whitespace after it

_MAX_UNFINISHED = 8  # tokens that a decoder holds while it waits for the rest of a character
_USUAL_STARTS = ("<s>", "<bos>", "[BOS]", "<|startoftext|>", "<|begin_of_text|>", "[CLS]")
_USUAL_ENDS = ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[SEP]")

# GPT-2 spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}


def _compiled(definition: Mapping[str, Any]) -> Any:
    """Returns the library's tokenizer. Its JSON form is read by every release."""
    tokenizers = optional.require("tokenizers", "this vocabulary")
    try:
        engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
        return engine.compile() if hasattr(engine, "compile") else engine  # since release 1.0
    except Exception as error:  # it raises nothing narrower
        problem = f"the tokenizers library can't run this vocabulary ({error!s:.160})"
        raise InputError(f"{' '.join(problem.split())}; restore its files") from error


class HuggingFaceTokenizer(Tokenizer):
    """`definition` is a tokenizer.json. Of the model's `size` ids, some may stand for nothing.

    `start` and `end` are its bos_token and eos_token. Without them, it goes by their usual names.
    """

    kind = "tokenizers"

    def __init__(
        self,
        definition: Mapping[str, Any],
        size: int,
        start: str | None = None,
        end: str | None = None,
    ) -> None:
        if not isinstance(definition, Mapping) or not isinstance(definition.get("model"), Mapping):
            raise InputError("the tokenizer's definition has no model; restore the file")
        if not isinstance(start, str | None) or not isinstance(end, str | None):
            raise InputError("the tokenizer's start or end token is not text; restore the file")
        # A stream reads all of its text, and always as the same ids.
        self.definition: dict[str, Any] = {**definition, "truncation": None, "padding": None}
        if definition["model"].get("dropout"):
            self.definition["model"] = {**definition["model"], "dropout": None}
        self.vocab_size = limits.check_range("the vocabulary's size", size, 1, limits.MAX_VOCAB)
        added = json.dumps(definition.get("added_tokens"))
        self.line_start = start or next((n for n in _USUAL_STARTS if f'"{n}"' in added), None)
        self.line_end = end or next((n for n in _USUAL_ENDS if f'"{n}"' in added), None)

    @cached_property
    def engine(self) -> Any:
        return _compiled(self.definition)

    @cached_property
    def unknown(self) -> int | None:  # type: ignore[override]
        model = self.definition["model"]
        return self.id_of(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def id_of(self, name: str) -> int | None:
        token = self.engine.token_to_id(name)
        return token if token is not None and token < self.vocab_size else None

    def token_of(self, token: int) -> str:
        return self.engine.id_to_token(self.checked(token)) or ""

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        return _SubwordEncoder(self, held)

    def decoder(self, *, raw: bool | None = None) -> Decoder:
        return _SubwordDecoder(self)


class _SubwordEncoder(Encoder):
    """Adds no tokens of its own, and leaves out a document's final line break."""

    _tokenizer: HuggingFaceTokenizer

    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        text, found = text.removesuffix("\n") if end_line else text, []
        blocks = self._cut(text, final, MAX_BLOCK, r"(?<=\S) ", r"(?<=\w)[^\w']", r"\s")
        for block in filter(None, blocks):
            ids = self._after_text(block) if self._continues else self._ids(block)
            if (unknown := self._tokenizer.unknown) is not None and unknown in ids:
                literal = block.count(self._tokenizer.token_of(unknown))
                self.unknown += max(0, ids.count(unknown) - literal)
            self.characters += len(block)
            self._continues = True
            found += ids
        return np.array(found, np.int64)

    def _after_text(self, block: str) -> list[int]:
        """Many tokenizers mark or strip the start of a text, so a word stands in for what came before."""
        if not block[0].isalnum():
            before, ids = self._ids("a"), self._ids(f"a{block}")
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self._ids(block)

    def _ids(self, text: str) -> list[int]:
        engine = self._tokenizer.engine
        try:
            return list(engine.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # it raises nothing narrower
            problem = f"this model's tokenizer can't encode the text ({error!s:.120})"
            raise InputError(f"{problem}; remove what its vocabulary lacks") from error


class _SubwordDecoder(Decoder):
    """A token's text depends on the one before it, so each is decoded after that one."""

    _tokenizer: HuggingFaceTokenizer
    _given = _held = tuple[int, ...]()

    def feed(self, token: int) -> str:
        if not self._tokenizer.token_of(token):
            return ""
        self._held += (token,)
        if self._text(self._held).endswith("\ufffd") and len(self._held) < _MAX_UNFINISHED:
            return ""
        return self.finish()

    def finish(self) -> str:
        before, both = self._text(self._given), self._text(self._given + self._held)
        text = both[len(before) :] if both.startswith(before) else self._text(self._held)
        if not self._given and len(self._held) > 1:  # the first token may end a character
            text = text.lstrip("\ufffd")
        self._given, self._held = self._held, ()
        return text

    def _text(self, ids: tuple[int, ...]) -> str:
        return self._tokenizer.engine.decode([*ids], skip_special_tokens=False) if ids else ""


class BytePairTokenizer(Tokenizer):
    """Encodes as NVIDIA's training script does. `padding` counts ids that stand for nothing."""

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
        return _compiled({"version": "1.0", "pre_tokenizer": byte_level, "model": model})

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
