"""Cuts an endless text into blocks for tokenizers that need to see a word's neighbours."""

import re


class Blocks:
    """The cuts depend on the text alone, not on the pieces that it arrives in.

    A block ends at the last match of the first of `boundaries` that has one within `limit`
    characters, and at the limit itself if none has.
    """

    def __init__(self, limit: int, *boundaries: str) -> None:
        self._limit = limit
        self._boundaries = [re.compile(f".+(?={b})", re.DOTALL) for b in boundaries]
        self._held: list[str] = []
        self._n_held = 0

    def feed(self, text: str) -> list[str]:
        if text:
            self._held.append(text)
            self._n_held += len(text)
        if self._n_held <= self._limit:
            return []
        text, start, blocks = self.flush(), 0, []
        while len(text) - start > self._limit:
            window = text[start : start + self._limit]
            matches = filter(None, (boundary.match(window) for boundary in self._boundaries))
            blocks.append(next((match[0] for match in matches), window))
            start += len(blocks[-1])
        self._held, self._n_held = [text[start:]], len(text) - start
        return blocks

    @property
    def held(self) -> str:
        return "".join(self._held)

    def flush(self) -> str:
        """The last block."""
        text, self._held, self._n_held = self.held, [], 0
        return text
