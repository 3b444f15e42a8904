"""Word-level models: WikiText, Penn Treebank and One Billion Word."""

import re
from collections.abc import Sequence
from typing import Any

from txl_export.errors import InputError
from txl_export.text.moses import JOINERS, MosesJoiner, MosesSplitter
from txl_export.text.symbols import (
    LineEncoder,
    Splitter,
    SymbolTable,
    WhitespaceSplitter,
    checked_id,
    is_strings,
)
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer


class WordTokenizer(Tokenizer):
    """One token for each word, with `line_start` and `line_end` around every line.

    `raw` is the vocabulary's habit: whether its own code took raw text or tokenised text. Raw text
    is split by the Moses rules for `language`, which leave the `protected` words whole.
    """

    kind = "words"

    def __init__(
        self,
        symbols: Sequence[str],
        *,
        unknown: str | None = None,
        line_start: str | None = None,
        line_end: str | None = None,
        lower_case: bool = False,
        raw: bool = False,
        language: str = "en",
        protected: Sequence[str] = (),
    ) -> None:
        if unknown is None and is_strings(symbols):
            unknown = next((word for word in ("<unk>", "<UNK>") if word in symbols), None)
        self.table = SymbolTable(symbols, unknown)
        self.line_start, self.line_end = self.table.member(line_start), self.table.member(line_end)
        if not isinstance(language, str) or not re.fullmatch(r"[a-z]{2,3}", language):
            raise InputError(
                f"the vocabulary's language is {language!r:.40}; give a code like 'en'"
            )
        if not is_strings(protected) or not all(protected):
            raise InputError("the vocabulary's special tokens aren't words; restore the file")
        self.lower_case, self.raw, self.language = lower_case, raw, language
        self.protected = list(protected)

    @property
    def vocab_size(self) -> int:
        return len(self.table.symbols)

    def encoder(self, *, raw: bool | None = None) -> Encoder:
        splitter: Splitter
        if self.raw if raw is None else raw:
            marks = filter(None, (self.table.unknown, self.line_start, self.line_end))
            splitter = MosesSplitter(
                self.language,
                list(dict.fromkeys([*marks, *self.protected])),
                lower_case=self.lower_case,
                joiners=self.raw or any(joiner in self.table.ids for joiner in JOINERS),
                refuse_tokenised=raw is None,
            )
        else:
            splitter = WhitespaceSplitter(self.table, lower_case=self.lower_case)
        return LineEncoder(self.table, splitter, self.line_start, self.line_end)

    def decoder(self) -> Decoder:
        return _WordDecoder(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "unknown": self.table.unknown,
            "line_start": self.line_start,
            "line_end": self.line_end,
            "lower_case": self.lower_case,
            "raw": self.raw,
            "language": self.language,
            "protected": self.protected,
            "symbols": self.table.symbols,
        }


class _WordDecoder(Decoder):
    """Writes text in the form that the vocabulary's encoder takes by default."""

    def __init__(self, tokenizer: WordTokenizer) -> None:
        self._tokenizer = tokenizer
        self._joiner = MosesJoiner(tokenizer.language) if tokenizer.raw else _SpaceJoiner()
        self._in_line = False

    def feed(self, token: int) -> str:
        tokenizer = self._tokenizer
        word = tokenizer.table.symbols[checked_id(token, tokenizer.vocab_size)]
        # lm1b has one mark for both ends of a line.
        opens = word == tokenizer.line_start and not self._in_line
        self._in_line = opens or word != tokenizer.line_end
        if opens:
            return ""
        return self._joiner.feed(word) if self._in_line else self._joiner.end_line() + "\n"

    def finish(self) -> str:
        return self._joiner.end_line()


class _SpaceJoiner:
    _space = ""

    def feed(self, word: str) -> str:
        text, self._space = self._space + word, " "
        return text

    def end_line(self) -> str:
        self._space = ""
        return ""
