"""Raw text to WikiText-style words and back, by the Moses rules that Hugging Face applies."""

import re
from collections.abc import Sequence

from txl_export import optional
from txl_export.errors import InputError
from txl_export.text.blocks import Blocks

MAX_BLOCK = 4_096  # characters; no rule reaches across a space between two letters
JOINERS = ("@-@", "@,@", "@.@")

_BETWEEN_LETTERS = r"(?<=[^\W\d_]) [^\W\d_]"
_IN_NUMBER = re.compile(r"(?<=\d)([,.])(?=\d)")
_MAX_CONTEXT = 200  # words that a detokenizer looks back over, to pair quotation marks


class MosesSplitter:
    def __init__(
        self,
        language: str,
        protected: Sequence[str],
        *,
        lower_case: bool,
        joiners: bool,
        refuse_tokenised: bool,
    ) -> None:
        sacremoses = optional.require("sacremoses", "tokenising raw text")
        self._normalizer = sacremoses.MosesPunctNormalizer(language)
        self._tokenizer = sacremoses.MosesTokenizer(language)
        self._patterns = [re.escape(word) for word in sorted(protected, key=len, reverse=True)]
        self._protected = re.compile(f"({'|'.join(self._patterns) or '(?!)'})")
        self._lower_case, self._joiners = lower_case, joiners
        self._refuse_tokenised = refuse_tokenised
        self._blocks = Blocks(MAX_BLOCK, _BETWEEN_LETTERS, r"\s")

    @property
    def held(self) -> str:
        return self._blocks.held

    def feed(self, text: str, *, final: bool) -> list[str]:
        # Some rules look for a space, and a tab should do as well.
        blocks = self._blocks.feed(text.replace("\t", " "))
        if final:
            blocks.append(self._blocks.flush())
        words: list[str] = []
        for block in blocks:
            for index, part in enumerate(self._protected.split(block)):
                words += [part] if index % 2 else self._split(part.strip())
        return words

    def _split(self, text: str) -> list[str]:
        if not text:
            return []
        if self._refuse_tokenised and (seen := set(JOINERS).intersection(text.split())):
            raise InputError(
                f"the text has {min(seen)!r}, so it looks tokenised already, and tokenising it "
                "again would damage it; give --tokenized, or --raw to go ahead"
            )
        text = self._normalizer.normalize(text.lower() if self._lower_case else text)
        try:
            words = self._tokenizer.tokenize(
                text,
                aggressive_dash_splits=self._joiners,
                escape=False,
                protected_patterns=self._patterns,
            )
        except (AssertionError, ValueError) as error:  # its limit on protected words
            raise InputError("a line has too many special tokens; break it into several") from error
        return _IN_NUMBER.sub(r" @\1@ ", " ".join(words)).split() if self._joiners else words


class MosesJoiner:
    """Joins the words of a line as they come."""

    def __init__(self, language: str) -> None:
        sacremoses = optional.require("sacremoses", "joining words into raw text")
        self._detokenizer = sacremoses.MosesDetokenizer(language)
        self._words: list[str] = []
        self._n_given = 0

    def feed(self, word: str) -> str:
        self._words.append(word)
        if word in JOINERS and len(self._words) < 2 * _MAX_CONTEXT:
            return ""  # what it turns into depends on the next word
        text = self._new_text()
        if len(self._words) > _MAX_CONTEXT:
            del self._words[:-1]
            self._new_text()
        return text

    def end_line(self) -> str:
        text = self._new_text()
        self._words, self._n_given = [], 0
        return text

    def _new_text(self) -> str:
        text = self._detokenizer.detokenize(self._words).replace(" @,@ ", ",").replace(" @.@ ", ".")
        given, self._n_given = self._n_given, len(text)
        return text[given:]
