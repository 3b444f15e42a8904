"""Beam search. A beam is a cursor, and is forked only where it has several children."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from txl_export import limits
from txl_export.errors import InputError
from txl_export.streams.controls import Controls
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import Completion, Generation, Top, top_of
from txl_export.streams.sampling import is_number
from txl_export.streams.stepping import read_tokens
from txl_export.streams.writer import Stops, stop_strings


class _Beam(NamedTuple):
    score: float = 0.0  # the sum of the steered log-probabilities
    ids: tuple[int, ...] = ()
    reports: tuple[tuple[float, Top], ...] = ()
    parent: int = 0


def branch(
    cursors: Sequence[Cursor], parents: Sequence[int], tokens: Sequence[int]
) -> list[Cursor]:
    """A cursor for each child, which has read its token. A parent's last child takes its place."""
    last = {parent: child for child, parent in enumerate(parents)}
    children = [
        cursors[parent] if last[parent] == child else cursors[parent].fork()
        for child, parent in enumerate(parents)
    ]
    if children:
        read_tokens(children, tokens)
    return children


def search(
    start: Cursor, max_tokens: int, width: int, stop: Stops, controls: Controls | None,
    length_penalty: float,
) -> list[Completion]:  # fmt: skip
    """The best completions, by their score over their length to the power of `length_penalty`."""
    runner, stops = start.runner, stop_strings(stop)
    runner.backend.contract.check_batch(limits.check_range("beams", width, 1, limits.MAX_BATCH))
    if not is_number(length_penalty) or not 0 <= length_penalty <= 10:
        raise InputError(f"the length penalty is {length_penalty!r:.40}; give 0 to 10")
    start.distribution()
    previous = start.recent[-1] if start.recent else None
    steering = Generation(runner, previous, max_tokens, None, stops, controls).steering
    reach = 4 * max(map(len, stops), default=0) + 1  # the tokens that a stop string can span

    def replay(before: int | None, ids: Sequence[int]) -> Completion:
        generation = Generation(runner, before, len(ids), None, stops, controls)
        return Completion([generation.accept(token) for token in ids if generation.left])

    def ends(ids: tuple[int, ...]) -> bool:
        if ids[-1] in steering.stop_tokens or len(ids) == max_tokens:
            return True
        before = ids[-reach - 1] if len(ids) > reach else previous
        return bool(stops) and replay(before, ids[-reach:]).finish_reason == "stop"

    def rank(beam: _Beam, length: int = 0) -> float:
        return beam.score / (length or len(beam.ids) or 1) ** length_penalty

    cursors, beams = [start.fork()], [_Beam()]
    finished = [] if max_tokens else [beams.pop()]
    while beams:
        children = []
        for parent, (cursor, beam) in enumerate(zip(cursors, beams, strict=True)):
            steered = model = cursor.distribution()
            if steering.changes:
                steered = steering.apply(model, cursor.recent, Counter(beam.ids), beam.ids)
            top = top_of(model, steering.controls.log_probs or 0)
            # Twice the width, so that the beams stay full when some of them end.
            for token, score in top_of(steered, 2 * width):
                if score > -math.inf:
                    own = score if steered is model else model.log_prob(token)
                    reports = (*beam.reports, (own, top))
                    children.append(_Beam(beam.score + score, (*beam.ids, token), reports, parent))
        beams = []
        for place, child in enumerate(sorted(children, key=lambda beam: -beam.score)):
            if len(beams) == width:
                break
            if not ends(child.ids):
                beams.append(child)
            elif place < width:
                finished.append(child)
        finished = sorted(finished, key=rank, reverse=True)[:width]
        if len(finished) == width:  # a score can only fall, so these can't catch up
            beams = [beam for beam in beams if rank(beam, max_tokens) > rank(finished[-1])]
        cursors = branch(cursors, [beam.parent for beam in beams], [beam.ids[-1] for beam in beams])

    def completion(beam: _Beam) -> Completion:
        pairs = zip(replay(previous, beam.ids).tokens, beam.reports, strict=False)
        return Completion([replace(token, log_prob=own, top=top) for token, (own, top) in pairs])

    return list(map(completion, finished))
