"""A job's results as OpenAI's choices, whole or in parts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from txl_export.serving.http.bodies import CompletionBody
from txl_export.streams import Completion
from txl_export.streams.generation import Top
from txl_export.streams.job import Job
from txl_export.streams.runner import Runner

_NEXT_WORD = re.compile(r"\s*(\S*)")


class Choice:
    """Remembers what has been sent. The scheduler's thread only ever appends to the job."""

    def __init__(
        self, runner: Runner, body: CompletionBody, index: int, job: Job, previous: int | None
    ) -> None:
        self._runner, self._body, self._index, self.job = runner, body, index, job
        self._previous, self._tokenizer = previous, runner.bundle.tokenizer
        self._sent, self._echoed, self._begun = 0, "", False
        self.ended = False

    def take(self) -> dict[str, Any] | None:
        """What is new, if anything is."""
        job, body = self.job, self._body
        done = job.outcome == "done"  # before the tokens, so that none is missed
        part = Completion(job.tokens[self._sent :])
        # A session's last token is read after it is chosen, and its end waits for that.
        if self.ended or not (done or part.tokens) or (not done and part.tokens[-1].finish_reason):
            return None
        text, entries = part.text, []
        if body.echo and not self._begun:
            entries = self._echo()
            text = self._echoed + text
        self._sent, self._begun, self.ended = self._sent + len(part.tokens), True, done
        entries += [(t.id, t.log_prob, t.top, len(self._echoed) + t.offset) for t in part.tokens]
        return {
            "index": self._index,
            "text": text,
            "token_ids": part.ids,
            "logprobs": None if body.logprobs is None else self._log_probs(entries),
            "finish_reason": part.finish_reason if done else None,
        }

    def _echo(self) -> list[tuple[int, float | None, Top, int]]:
        job, given = self.job, self._body.prompts[self._index // self._body.n]
        if isinstance(given, str) and self._body.logprobs is None:
            self._echoed = given
            return []
        ids = job.prompt.inputs.tolist()
        pieces, rest = [""] * len(ids), ""
        if self._tokenizer:
            decoder = self._tokenizer.decoder()
            if self._previous is not None:
                decoder.feed(self._previous)
            pieces, rest = list(map(decoder.feed, ids)), decoder.finish()
        self._echoed = given if isinstance(given, str) else "".join(pieces) + rest
        losses = (-job.nll()).tolist()
        unscored = len(ids) - len(losses)  # a stream's very first token
        tops = [()] * (len(ids) - len(job.tops)) + job.tops
        log_probs = [None] * unscored + losses
        return list(zip(ids, log_probs, tops, _offsets(self._echoed, pieces), strict=True))

    def _log_probs(self, entries: Sequence[tuple[int, float | None, Top, int]]) -> dict[str, Any]:
        name = self._runner.vocabulary.name if self._tokenizer else str
        return {
            "tokens": [name(token) for token, *_ in entries],
            "token_logprobs": [log_prob for _, log_prob, *_ in entries],
            # The chosen token is always among them, with the very same number.
            "top_logprobs": [
                None
                if own is None
                else {name(t): p for t, p in [*top, (token, own)] if p > -math.inf}
                for token, own, top, _ in entries
            ],
            "text_offset": [offset for *_, offset in entries],
        }


def _offsets(text: str, pieces: Sequence[str]) -> Iterator[int]:
    """Where each token starts in a prompt, whose spacing, case and unknown words its text lacks."""
    at = 0
    for piece in pieces:
        yield at
        if text.startswith(piece, at):
            at += len(piece)
        elif (word := piece.strip().lower()) and (found := _NEXT_WORD.match(text, at)):
            at = found.start(1) + len(word) if found[1].lower().startswith(word) else found.end()
