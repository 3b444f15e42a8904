"""Word-level models, which were trained on text like `well @-@ known .` and are given prose."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from txl_export import optional
from txl_export.errors import InputError
from txl_export.text.symbols import LineEncoder, SymbolTokenizer, is_strings
from txl_export.text.tokenizer import NOTHING_HELD, Decoder, Encoder, HeldText, Ids

MAX_BLOCK = 4_096  # characters; no Moses rule reaches across a space between two letters

JOINERS = {"@-@": "-", "@,@": ",", "@.@": "."}
_ONLY_IN_TOKENISED = frozenset([*JOINERS, ".", ",", "'s", "="])
_COMMONEST = 100  # vocabularies are sorted by frequency
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_IN_NUMBER = re.compile(r"(?<=\d)([,.])(?=\d)")
_LEFT_BY_MOSES = re.compile(r"'\w+|\w+[.'-]")
_OPENS = re.compile(r"[(\[{$£€¥¿¡\u2018\u201c]")
_CLOSES = re.compile(r"[.,;:!?%)\]}…\u2019\u201d]+|'\w+|n't")


class WordTokenizer(SymbolTokenizer):
    """Each word is a token, and each line has `line_start` and `line_end` around it.

    `raw` says that the vocabulary's own code split all text by the Moses rules for `language`,
    which leave the `protected` words as they are.
    """

    kind, lists_words, lookback = "words", True, 256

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
        super().__init__(symbols, unknown)
        self.line_start, self.line_end = self._member(line_start), self._member(line_end)
        if not isinstance(language, str) or not re.fullmatch(r"[a-z]{2,3}", language):
            raise InputError(f"the vocabulary's language is {language!r:.40}; give a code like en")
        if not is_strings(protected) or not all(protected):
            raise InputError("the vocabulary's special tokens aren't words; restore the file")
        self.lower_case, self.raw, self.language = lower_case, raw, language
        self.protected = list(protected)
        self.split_word = lru_cache(maxsize=2**15)(self._split_word)  # Moses takes 0.2 ms a call

    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        if raw is False:
            return LineEncoder(self, held)
        return _MosesEncoder(self, held, raw) if raw or self.raw else _ProseEncoder(self, held)

    def decoder(self, *, raw: bool | None = None) -> Decoder:
        return _WordDecoder(self, as_prose=raw is not False)

    def split(self, text: str, normalize: bool = False) -> list[str]:
        """Splits text by the Moses rules, as Hugging Face's Transformer-XL tokenizer applies them."""
        normalizer, tokenizer = _moses(self.language)
        joiners = self.raw or any(joiner in self.ids for joiner in JOINERS)
        words: list[str] = []
        for index, part in enumerate(self._special.split(text)):
            if index % 2:
                words.append(part)
            elif part := part.strip():
                part = part.lower() if self.lower_case else part
                part = normalizer.normalize(part) if normalize else part
                part = tokenizer.tokenize(part, joiners, return_str=True, escape=False)
                words += (_IN_NUMBER.sub(r" @\1@ ", part) if joiners else part).split()
        return words

    def _split_word(self, word: str) -> list[str]:
        return self.split(f"( {word} )")[1:-1]  # Moses splits off a quote only beside something

    @cached_property
    def _special(self) -> re.Pattern[str]:
        words = filter(None, (self.unknown_token, self.line_start, self.line_end, *self.protected))
        longest_first = sorted(words, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class _ProseEncoder(LineEncoder):
    """Keeps each word that the vocabulary has, and splits the others from their punctuation.

    So tokenised text passes through unchanged, and prose becomes what the model was trained on.
    """

    _tokenizer: WordTokenizer

    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        """In tokenised text, only a word that the vocabulary lacks could change, and few do."""
        tokenizer, unknown = self._tokenizer, self._tokenizer.unknown_token
        if self._tokenised and unknown and tokenizer.line_end and not tokenizer.lower_case:
            plain = LineEncoder(tokenizer, self.held)
            ids = plain._look_up(tokens := plain._tokens(text, final, end_line))
            places = np.flatnonzero(ids == tokenizer.unknown).tolist()
            odd = (at for at in places if tokens[at] != unknown and not tokens[at].isalpha())
            if all(self._stays(tokens, at) for at in odd):
                self._rest, self._continues, _ = plain.held
                self.unknown += plain.unknown
                self.characters += plain.characters
                return ids
            self._tokenised = True
        return super()._encode(text, final, end_line)

    def _split(self, text: str, final: bool) -> list[str]:
        ids, lower_case = self._tokenizer.ids, self._tokenizer.lower_case
        words, tokens = self._words(text, final), []
        if words and words[-1].endswith(".") and not final and not self._rest:
            self._rest = f"{words.pop()} "[-self._tokenizer.longest - 2 :]  # the next word decides
        for word, following in zip(words, [*words[1:], self._rest], strict=False):
            word = word.lower() if lower_case else word
            if word in _ONLY_IN_TOKENISED:
                self._tokenised = True
            elif not word.isalpha() and (word not in ids or word[-1] == "."):
                tokens += self._parts(word, following)
                continue
            tokens.append(word)
        return tokens

    def _stays(self, tokens: list[str], at: int) -> bool:
        word, following = tokens[at], "".join(tokens[at + 1 : at + 2])
        following *= following != self._tokenizer.line_end
        return self._parts(word, following) == [word]

    def _parts(self, word: str, following: str) -> list[str]:
        ids = self._tokenizer.ids
        ends_sentence = word[-1] == "." and (not following or following[0].isupper())
        if word in ids:
            # WikiText-103 has rare tokens like "it.", which a sentence of prose should not end in.
            splits_periods = ids.get(".", _COMMONEST) < _COMMONEST
            if self._tokenised or not ends_sentence or not splits_periods:
                return [word]
        elif self._tokenised and not ends_sentence and _LEFT_BY_MOSES.fullmatch(word):
            return [word]
        if len(word) > self._tokenizer.longest:
            return [word]
        straight = unicodedata.normalize("NFC", word).translate(_STRAIGHT_QUOTES)
        parts = [word] if word.isalnum() else self._tokenizer.split_word(straight)
        if "n't" in ids and "." not in ids:
            parts = _as_in_treebank(parts, ids)
        if not any(part in ids for part in parts):
            return [word]
        self._tokenised &= len(parts) == 1
        return parts


class _MosesEncoder(_ProseEncoder):
    """Applies all of Moses to prose. Unless `raw` is given, tokenised text passes through."""

    _encode = LineEncoder._encode

    def __init__(self, tokenizer: WordTokenizer, held: HeldText, raw: bool | None) -> None:
        super().__init__(tokenizer, held)
        self._raw = raw

    def _split(self, text: str, final: bool) -> list[str]:
        # Some rules look for a space, and a tab should do as well.
        text, tokens = text.replace("\t", " "), []
        blocks = self._cut(text, final, MAX_BLOCK, r"(?<=[^\W\d_]) [^\W\d_]", r"\s")
        rest, self._rest = self._rest, ""
        for block in blocks:
            tokenised = self._tokenised or not _ONLY_IN_TOKENISED.isdisjoint(block.split())
            known = all(word in self._tokenizer.ids for word in block.split())
            if not self._raw and tokenised and (known or JOINERS.keys() & block.split()):
                tokens += super()._split(block, True)
            else:
                tokens += self._tokenizer.split(block, normalize=True)
        self._rest = rest
        return tokens


class _WordDecoder(Decoder):
    """Writes each word as it comes. Moses would join the whole line again for every word."""

    def __init__(self, tokenizer: WordTokenizer, as_prose: bool) -> None:
        super().__init__(tokenizer)
        self._as_prose, self._in_line, self._space, self._last = as_prose, False, "", ""
        self._open_quotes: set[str] = set()

    def feed(self, token: int) -> str:
        word = self._tokenizer.token_of(token)
        # lm1b has one mark for both ends of a line.
        opens = word == self._tokenizer.line_start and not self._in_line
        self._in_line = opens or word != self._tokenizer.line_end
        if opens or not self._in_line:
            self._space, self._open_quotes = "", set()
            return "" if opens else "\n"
        before, self._space, last, self._last = self._space, " ", self._last, word
        if not self._as_prose or word.isalnum():
            return before + word
        if word in JOINERS:
            self._space = ""
            return JOINERS[word]
        is_quote = word == '"' or (word == "'" and not last.endswith("s"))
        if word in self._open_quotes:
            self._open_quotes.remove(word)
            return word
        if is_quote:
            self._open_quotes.add(word)
        if is_quote or _OPENS.fullmatch(word):
            self._space = ""
        elif word == "'" or _CLOSES.fullmatch(word):
            return word
        return before + word


@lru_cache
def _moses(language: str) -> tuple[Any, Any]:
    sacremoses = optional.require("sacremoses", "splitting words from their punctuation")
    return sacremoses.MosesPunctNormalizer(language), sacremoses.MosesTokenizer(language)


def _as_in_treebank(words: list[str], ids: dict[str, int]) -> list[str]:
    """The Penn Treebank has no punctuation, writes "do n't", and has one token for all numbers."""
    text = " ".join(words).replace("n 't", " n't")
    text = re.sub(r"(?<!\S)\d[\d.,]*(?!\S)", "N" if "N" in ids else "n", text)
    return [word for word in text.split() if word in ids or any(map(str.isalnum, word))]
