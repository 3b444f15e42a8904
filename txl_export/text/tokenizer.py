"""What every tokenizer offers. Text may arrive in pieces that are cut anywhere."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class HeldText(NamedTuple):
    """What an encoder of strings has read but not yet turned into ids."""

    text: str = ""
    continues: bool = False  # whether it follows the start of a line or a document


class Encoder(ABC):
    """Encodes one text. The ids don't depend on where its pieces were cut."""

    unknown: int = 0  # words so far that the vocabulary lacks
    characters: int = 0  # characters so far (bytes, for a byte model), for bits per character

    @abstractmethod
    def feed(self, piece: str | bytes) -> Ids:
        """The ids that are certain so far. Bytes are a file's content, as it was saved."""

    @abstractmethod
    def finish(self, *, end_line: bool = True) -> Ids:
        """The ids that were held back. A prompt leaves its last line open; a document ends it."""

    def held(self) -> HeldText:
        return HeldText()

    def resume(self, held: HeldText) -> None:
        """Make a new encoder carry on where another left off."""
        self.feed(held.text)


class Decoder(ABC):
    """Turns ids into text that can be printed as it comes."""

    @abstractmethod
    def feed(self, token: int) -> str: ...

    def finish(self) -> str:
        return ""


class Tokenizer(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def encoder(self, *, raw: bool | None = None) -> Encoder:
        """`raw` says if words are still joined to punctuation; None is the vocabulary's habit."""

    @abstractmethod
    def decoder(self) -> Decoder: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain data, with a "kind" key, that `tokenizer_from_dict` reads back."""

    def encode(self, text: str | bytes, *, raw: bool | None = None, end_line: bool = True) -> Ids:
        encoder = self.encoder(raw=raw)
        return np.concatenate([encoder.feed(text), encoder.finish(end_line=end_line)])

    def decode(self, ids: Ids | list[int]) -> str:
        decoder = self.decoder()
        return "".join(decoder.feed(int(token)) for token in ids) + decoder.finish()
