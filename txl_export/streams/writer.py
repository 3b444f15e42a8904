"""Turns sampled tokens into text as they come, and ends at a stop string."""

from collections.abc import Iterable, Sequence

from txl_export.errors import InputError
from txl_export.text import Tokenizer

Stops = str | Sequence[str] | None


class Writer:
    """Text that might turn out to start a stop string is held back, so no stop is ever shown."""

    def __init__(self, tokenizer: Tokenizer, previous_token: int | None, stop: Stops = ()) -> None:
        self._stops = stop_strings(stop)
        self._decoder = tokenizer.decoder()
        if previous_token is not None:
            self._decoder.feed(previous_token)  # it decides whether a space comes first
        self._held = ""
        self.stopped = False

    @property
    def held(self) -> int:
        """How many characters are waiting."""
        return len(self._held)

    def write(self, token: int) -> str:
        text = self._decoder.feed(token)
        return self._release(text) if self._stops else text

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


def stop_strings(stop: Stops) -> list[str]:
    if stop is None:
        return []
    many = isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
    stops = []
    for text in stop if many else [stop]:
        if not isinstance(text, str):
            raise InputError(
                f"the stop {text!r:.40} is not a string; give text, or put ids in stop_tokens"
            )
        if not text:
            raise InputError("a stop string is empty; give some text, or leave it out")
        stops.append(text)
    return stops
