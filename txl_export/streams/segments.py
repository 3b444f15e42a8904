"""The one loop that steps a model over sequences, a segment at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Distribution
from txl_export.backends.pool import Pool, Slot
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import CheckError

Want = Literal["nothing", "nll", "hidden", "log_probs"]
Sliceable = Any  # an array, or what can be sliced and turned into one, such as ids in a file

_MOST_BEGUN = 16_384  # finished rows that may wait behind one long one


@dataclass(eq=False)
class Row:
    """One sequence of checked inputs. A subclass may override `add`, to keep less than all."""

    inputs: Sliceable  # ids [n], or vectors [n, width]
    targets: Sliceable | None = None  # for "nll": the id that follows each of the first inputs
    token_types: Ints | None = None
    slot: Slot | None = None  # the memory to start from, which it advances; None is a fresh one
    keep: bool = False  # whether the slot and the next token's distribution are wanted afterwards
    read: int = 0
    parts: list[Floats] = field(default_factory=list)
    upcoming: Distribution | None = None

    @property
    def left(self) -> int:
        return len(self.inputs) - self.read

    def add(self, values: Floats) -> None:
        """Takes one segment's values, which start at `self.read`."""
        self.parts.append(values.copy())


AnyRow = TypeVar("AnyRow", bound=Row)


def read_rows(
    pool: Pool, rows: Iterable[AnyRow], segment_len: int, want: Want, batch: int
) -> Iterator[AnyRow]:
    """Reads `batch` rows at a time, starting the next as each ends, and yields them in order.

    Each row is cut at multiples of `segment_len`, so its neighbours never change its results.
    """
    waiting, begun = iter(rows), deque[AnyRow]()
    active: list[AnyRow] = []
    while True:
        while len(active) < batch and len(begun) < _MOST_BEGUN and (row := next(waiting, None)):
            begun.append(row)
            if row.left:
                active.append(row)
        if not begun:
            return
        if active:
            read_segment(pool, active, segment_len, want)
            active = [row for row in active if row.left]
        while begun and not begun[0].left:
            yield begun.popleft()


def read_segment(pool: Pool, rows: Sequence[Row], segment_len: int, want: Want) -> None:
    """Steps the model once, over the next segment of each row. If it raises, no row has moved."""
    starts = [row.read for row in rows]
    segment, lengths = pad([_of(row.inputs, row.read, segment_len) for row in rows])
    width, counts, targets, types = segment.shape[1], lengths.tolist(), None, None
    if want == "nll":
        targets, scored = pad([_of(row.targets, row.read, width) for row in rows], width)
    if any(row.token_types is not None for row in rows):
        types, _ = pad([_of(row.token_types, row.read, width) for row in rows], width)
    slots = [row.slot or pool.take() for row in rows]
    ages, predicts = [slot.seen for slot in slots], pool.contract.output == "log_probs"
    try:
        prediction = pool.step(slots, segment, lengths, targets, types)
        if want == "nll" and scored.any():
            for row, losses, count in zip(rows, prediction.nll(), scored.tolist(), strict=True):
                row.add(losses[:count])
        elif want == "hidden":
            for row, states, count in zip(rows, prediction.hidden(), counts, strict=True):
                row.add(states[:count])
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            if want == "log_probs":
                row.add(prediction.log_probs(index, slice(count)))
            ends = count == row.left
            row.upcoming = prediction.next_token(index) if ends and row.keep and predicts else None
            row.slot, row.read = None if ends and not row.keep else slots[index], row.read + count
    except BaseException:  # such as Ctrl-C, which mostly lands just after the backend returns
        for row, start, slot, seen in zip(rows, starts, slots, ages, strict=True):
            pool.rewind(slot, seen)
            row.read, row.upcoming = start, None
        raise


def pad(rows: Sequence[Sliceable], width: int | None = None) -> tuple[NDArray[Any], Ints]:
    """Returns the rows as a zero-padded batch, and each one's length."""
    parts = list(map(np.asarray, rows))
    lengths = [len(part) for part in parts]
    padded = np.zeros((len(parts), width or max(lengths), *parts[0].shape[1:]), parts[0].dtype)
    for row, part in enumerate(parts):
        padded[row, : len(part)] = part
    return padded, np.array(lengths, np.int64)


def check_finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise CheckError("a result is not finite; run txl-export parity, or use a higher precision")
    return values


def _of(values: Sliceable | None, start: int, length: int) -> Sliceable:
    return np.empty(0, np.int64) if values is None else values[start : start + length]
