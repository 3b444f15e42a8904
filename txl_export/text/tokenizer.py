"""What every tokenizer offers. Text may arrive in pieces that are cut anywhere."""

from __future__ import annotations

import codecs
import inspect
import re
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from txl_export.errors import InputError
from txl_export.text.files import decode

Ids = NDArray[np.int64]


class HeldText(NamedTuple):
    """What one encoder hands to the next, so that a text can come in several calls."""

    text: str = ""  # read, but not yet turned into ids
    continues: bool = False  # whether it follows the start of a line or a document
    tokenised: bool = False  # whether the words before it were split from their punctuation


NOTHING_HELD = HeldText()


class Encoder(ABC):
    """Encodes one text. The ids don't depend on where its pieces were cut."""

    unknown: int = 0  # words so far that the vocabulary lacks
    characters: int = 0  # characters so far (bytes, for a byte model), for bits per character

    def __init__(self, tokenizer: Tokenizer, held: HeldText) -> None:
        self._tokenizer = tokenizer
        self._rest, self._continues, self._tokenised = held

    @property
    def held(self) -> HeldText:
        return HeldText(self._rest, self._continues, self._tokenised)

    def feed(self, piece: str | bytes) -> Ids:
        """Returns the ids that are certain so far. Bytes are the whole content of a text file."""
        text = self._rest + (piece if isinstance(piece, str) else "".join(decode([piece])))
        self._rest = ""
        ids = self._encode(plain_text(text.removesuffix("\r")))
        self._rest += "\r" * text.endswith("\r")  # a line feed may follow
        return ids

    def finish(self, *, end_line: bool = True) -> Ids:
        """Returns the ids that were held back. A prompt leaves its last line open; a document ends it."""
        text, self._rest = plain_text(self._rest), ""
        return self._encode(text, final=True, end_line=end_line)

    @abstractmethod
    def _encode(self, text: str, final: bool = False, end_line: bool = False) -> Ids:
        """Unless the text is `final`, an end that more text could change goes in `_rest`."""

    def _cut(self, text: str, final: bool, limit: int, *boundaries: str) -> list[str]:
        """Cuts blocks for a tokenizer that has to see a word's neighbours, by the text alone.

        A block ends at the last match of the first of `boundaries` that has one within `limit`
        characters, and at the limit itself if none has.
        """
        start, blocks = 0, []
        while len(text) - start > limit:
            window = text[start : start + limit]
            matches = filter(None, (re.match(f"(?s).+(?={b})", window) for b in boundaries))
            blocks.append(next((match[0] for match in matches), window))
            start += len(blocks[-1])
        if final:
            return [*blocks, text[start:]]
        self._rest = text[start:]
        return blocks


class Decoder:
    """Turns ids into text that can be printed as it comes. A character waits until it is complete."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.pieces[self._tokenizer.checked(token)])

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class Tokenizer(ABC):
    """Turns text into ids and back, and knows how each token is spelt."""

    kind: ClassVar[str]
    lists_words: ClassVar[bool] = False  # whether each token is a word, rather than part of one
    lookback: ClassVar[int] = 8  # how many earlier tokens can affect the way that one is written

    vocab_size: int
    lower_case = False
    unknown: int | None = None  # the id that stands for any word that the vocabulary lacks
    line_start: str | None = None
    line_end: str | None = None  # the token that ends a line or a document
    prepared: str | None = None  # matches the start of a training corpus that is not plain text

    @abstractmethod
    def encoder(self, *, raw: bool | None = None, held: HeldText = NOTHING_HELD) -> Encoder:
        """`raw` says that the text is ordinary, or already split into tokens. None finds out."""

    def to_dict(self) -> dict[str, Any]:
        """Returns its "kind" and its constructor's arguments, for `tokenizer_from_dict`."""
        renamed = {"unknown": "unknown_token", "size": "vocab_size"}
        renamed |= {"start": "line_start", "end": "line_end"}
        names = "kind", *inspect.signature(type(self)).parameters
        return {name: getattr(self, renamed.get(name, name)) for name in names}

    def __reduce__(self) -> Any:
        """Leaves out the caches, which can't be pickled."""
        return partial(type(self), **{k: v for k, v in self.to_dict().items() if k != "kind"}), ()

    def decoder(self, *, raw: bool | None = None) -> Decoder:
        return Decoder(self)

    def encode(self, text: str | bytes, *, raw: bool | None = None, end_line: bool = True) -> Ids:
        encoder = self.encoder(raw=raw)
        return np.concatenate([encoder.feed(text), encoder.finish(end_line=end_line)])

    def decode(self, ids: Ids | list[int], *, raw: bool | None = None) -> str:
        decoder = self.decoder(raw=raw)
        return "".join(decoder.feed(int(token)) for token in ids) + decoder.finish()

    @cached_property
    def start(self) -> int | None:
        """The id to read before a text that follows nothing: a mark, a line break or a space."""
        marks = filter(None, (self.line_start, self.line_end, "\n", " "))
        return next((token for token in map(self.id_of, marks) if token is not None), None)

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes in the middle of a text, where it may begin with a space."""
        tokens = range(self.vocab_size)
        return [self.decode([t, t]).removeprefix(self.decode([t])).encode() for t in tokens]

    @cached_property
    def names(self) -> list[str]:
        r"""A run of bytes is spelt as itself, or like `bytes:\xc3` if it isn't UTF-8."""
        return list(map(_spell, self.pieces))

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of a name that is listed twice, this holds the first id."""
        return dict(zip(self.names[::-1], range(len(self.names))[::-1], strict=True))

    def token_of(self, token: int) -> str:
        return self.names[self.checked(token)]

    def id_of(self, name: str) -> int | None:
        return self.ids.get(name)

    def checked(self, token: int) -> int:
        if not 0 <= token < self.vocab_size:
            raise InputError(f"id {token} is not in the vocabulary of {self.vocab_size:,} tokens")
        return token


def plain_text(text: str) -> str:
    """Returns text without byte-order marks, and with a plain newline at the end of each line."""
    try:
        text.encode()  # Python passes on an argument's bad bytes as surrogates, which this refuses
    except UnicodeEncodeError:
        raise InputError("the text is not valid Unicode; give it in UTF-8") from None
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _spell(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
