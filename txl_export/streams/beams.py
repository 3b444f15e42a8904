"""Beam search. A beam is a cursor, and is forked only where it has several children."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from txl_export import limits
from txl_export.streams.cursor import Cursor, branch
from txl_export.streams.generation import Completion, Generation, Stops, Top, top_of
from txl_export.streams.sampling import Controls, check_number


class _Beam(NamedTuple):
    score: float = 0.0  # the sum of the steered log-probabilities
    ids: tuple[int, ...] = ()
    reports: tuple[tuple[float, Top], ...] = ()
    parent: int = 0


def search(
    start: Cursor,
    max_tokens: int,
    width: int,
    stop: Stops,
    controls: Controls | None,
    length_penalty: float,
) -> list[Completion]:
    """Returns the best completions, by their score over their length to the `length_penalty`."""
    bundle = start.model.bundle
    bundle.contract.check_batch(limits.check_range("beams", width, 1, limits.MAX_BATCH))
    check_number("the length penalty", length_penalty, 0, 10)
    start.distribution()
    first = Generation(bundle, max_tokens, None, stop, controls).start(start.recent, start.raw)
    steering, stops = first.steering, first.stops

    def replay(ids: Sequence[int], last: int) -> Completion:
        """Writes the last few of these ids."""
        generation = Generation(bundle, min(last, len(ids)), None, stops, controls)
        generation.start([*start.recent, *ids[:-last]], start.raw)
        return Completion([generation.accept(token) for token in ids[-last:] if generation.left])

    def ends(ids: tuple[int, ...]) -> bool:
        if ids[-1] in steering.stop_tokens or len(ids) == max_tokens:
            return True
        # A character takes at most four tokens.
        return bool(stops) and replay(ids, 4 * max(map(len, stops)) + 1).finish_reason == "stop"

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
            for token, score in top_of(steered, 2 * width + 1):
                if score > -math.inf and token != first.unwanted:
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
        pairs = zip(replay(beam.ids, max_tokens).tokens, beam.reports, strict=False)
        tokens = [replace(token, log_prob=own, top=top) for token, (own, top) in pairs]
        return Completion(tokens, start.slot.seen, start.unknown)

    return list(map(completion, finished))
