"""Turns sampled tokens into text as they come, and ends at a stop string."""

from collections.abc import Sequence

from txl_export.errors import InputError
from txl_export.text import Tokenizer


class Writer:
    """Text that might turn out to start a stop string is held back, so no stop is ever shown."""

    def __init__(
        self, tokenizer: Tokenizer, previous_token: int | None, stop: str | Sequence[str] = ()
    ) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise InputError("a stop string is empty; give some text, or leave it out")
        self._decoder = tokenizer.decoder()
        if previous_token is not None:
            self._decoder.feed(previous_token)  # it decides whether a space comes first
        self._held = ""
        self.stopped = False

    def write(self, token: int) -> str:
        return self._release(self._decoder.feed(token))

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._decoder.finish()) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]
