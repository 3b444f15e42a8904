"""Learns how a site's scores follow from its operands, by running that part of the graph.

It is this attention if one term is query . key, and another is the same query, offset by a
constant, times the row of a table that the distance i - j alone selects.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from txl_export.fuse.graphs import Array, NotFusable, Region, Trace, depends_on_data
from txl_export.fuse.layouts import Layout, agree, layouts, multiple_of
from txl_export.fuse.sites import Site

HIDDEN = -1e3  # a score below this is masked: its weight is 0 in any float type
_DIGIT = 64  # row numbers are read in digits, which fp16 holds exactly

# Why a product isn't a term of distance, most telling first.
_WRAPS = "its shift wraps into the next query's row, and no mask hides that part"
_NO_SHIFT = "it has no shift: its position term depends on the key's place, not on the distance"
_IRREGULAR = "its position term doesn't read one row of a table for each distance"
_UNKNOWN = "its scores are not a content term plus a distance term of the same queries"
_REASONS = (_WRAPS, _NO_SHIFT, _IRREGULAR, _UNKNOWN)


class Probe:
    """A site's scores, for chosen operands. Those that aren't given are zero."""

    def __init__(
        self, model: ir.Model, site: Site, traces: Sequence[Trace], cuts: Collection[ir.Value] = ()
    ) -> None:
        self.site, self.traces, self.dtype = site, traces, traces[0][site.operands[0]].dtype
        self._region = Region(model, [site.scores], [*site.operands, *cuts], traces[0])

    def __call__(self, trace: Trace, given: Mapping[ir.Value, Array]) -> Array:
        zeros = {x: np.zeros_like(trace[x]) for x in self.site.operands}
        return self._region(trace, {**zeros, **given})[0].astype(np.float64)


@dataclass(frozen=True)
class Content:
    pairs: Layout  # of the scores: [batch * heads, queries, keys]
    query: Layout
    key: Layout
    scale: float
    heads: int

    def distances(self, run: int) -> Array:
        """Returns how far each key lies before each query. The queries are the last keys."""
        length, keys = self.pairs.rows[run], self.pairs.columns[run]
        return np.arange(keys - length, keys)[:, None] - np.arange(keys)

    @property
    def batches(self) -> list[int]:
        return [count // self.heads for count in self.pairs.counts]


@dataclass(frozen=True)
class Term:
    """scale * (gain * content query + offset) . table[row]"""

    query: Layout
    gain: float
    offset: Array  # [heads, 1, d_head]
    table: Layout
    scale: float


@dataclass(frozen=True)
class Shift:
    """The row for distance d is start + step * d, kept within the table."""

    step: int
    anchor: str  # the size that `start` follows: see `anchors`
    start: int  # less that size


@dataclass(frozen=True)
class Scores:
    content: Content
    position: Term
    shift: Shift
    types: Term | None


def anchors(rows: int, keys: int, length: int) -> dict[str, int]:
    return {"rows": rows, "middle": rows // 2, "keys": keys, "length": length, "none": 0}


@np.errstate(all="ignore")
def explain_scores(probe: Probe) -> list[Scores]:
    """Returns each reading of the axes that fits, the likeliest first."""
    found, reasons = [], {_UNKNOWN}
    for content in _contents(probe):
        positions, types = [], []
        others = [
            p for p in probe.site.products if set(p) != {content.query.value, content.key.value}
        ]
        for term in (
            term for product in others for term in _terms(probe, content, product, reasons)
        ):
            try:
                if not _selects_rows(probe, content, term):
                    continue
                if set(term.table.rows) == {2}:
                    types.append(term)
                else:
                    positions.append((term, _shift(probe, content, term)))
            except NotFusable as refusal:
                reasons.add(str(refusal))
        choices = itertools.product(positions, types if len(others) == 2 else [None])
        found += [Scores(content, *position, kinds) for position, kinds in choices]
    if not found:
        raise NotFusable(min(reasons, key=_REASONS.index))
    return found


def rows_read(probe: Probe, content: Content, term: Term, trace: Trace, given: Trace) -> Array:
    """Returns the table's row that each score reads, or NaN where it is masked."""
    base, ones = probe(trace, given), {term.query.value: np.ones_like(trace[term.query.value])}
    numbers, rows = np.arange(trace[term.table.value].shape[term.table.order[-2]]), 0.0
    for unit in _DIGIT ** np.arange(math.ceil(math.log(len(numbers) + 1, _DIGIT))):
        table = term.table.unstack((numbers // unit % _DIGIT)[:, None], trace)
        scores = probe(trace, given | ones | {term.table.value: table}) - base
        rows = rows + unit * np.rint(scores / (term.scale * term.table.columns[0]))
    return content.pairs.stack(np.where(base > HIDDEN, rows, np.nan))


def _contents(probe: Probe) -> Iterator[Content]:
    site, traces, trace = probe.site, probe.traces, probe.traces[-1]
    base, random = probe(trace, {}), np.random.default_rng(0)
    key_axis = site.key_axis % base.ndim
    for product in site.products:
        given = {x: random.standard_normal(trace[x].shape).astype(probe.dtype) for x in product}
        scores = probe(trace, given) - base
        for pairs in (each for each in layouts(site.scores, traces) if each.order[-1] == key_axis):
            visible = pairs.stack(base) > HIDDEN
            for query, key in _operand_layouts(product, traces, pairs):
                if key.rows != pairs.columns or pairs.counts[-1] % key.counts[-1]:
                    continue
                keys = key.stack(given[key.value]).repeat(pairs.counts[-1] // key.counts[-1], 0)
                products = query.stack(given[query.value]) @ keys.swapaxes(1, 2)
                if scale := multiple_of(
                    products[visible], pairs.stack(scores)[visible], probe.dtype
                ):
                    for heads in _head_counts(pairs, base.shape):
                        yield Content(pairs, query, key, scale, heads)
                        if base.ndim == 3:
                            folded = replace(pairs, heads_first=heads)
                            operands = query.folded_like(folded), key.folded_like(folded)
                            yield Content(folded, *operands, scale, heads)


def _operand_layouts(
    product: Sequence[ir.Value], traces: Sequence[Trace], pairs: Layout
) -> Iterator[tuple[Layout, Layout]]:
    for first, second in itertools.permutations(product):
        for query in layouts(first, traces, pairs.counts, pairs.rows):
            for other in layouts(second, traces, columns=query.columns):
                if len(set(query.columns)) == 1:
                    yield query.folded_like(pairs), other.folded_like(pairs)


def _head_counts(pairs: Layout, shape: Sequence[int]) -> list[int]:
    """The heads may share an axis with the batch, or lie along two."""
    common = math.gcd(*pairs.counts)
    innermost = shape[pairs.order[-3]] if len(shape) > 3 else common
    return sorted(
        (n for n in range(1, common + 1) if common % n == 0), key=lambda n: (n != innermost, -n)
    )


def _terms(
    probe: Probe, content: Content, product: Sequence[ir.Value], reasons: set[str]
) -> Iterator[Term]:
    traces, trace = probe.traces, probe.traces[-1]
    base = probe(trace, {})
    ones = probe(trace, {x: np.ones_like(trace[x]) for x in product}) - base
    for query, table in _operand_layouts(product, traces, content.pairs):
        if query.columns != content.query.columns or not _serves_every_row(table, content, traces):
            continue
        if (relation := _relation(query, content, traces, probe.dtype)) is None:
            continue
        sums = ones[base > HIDDEN]
        if scale := multiple_of(np.full(len(sums), query.columns[0]), sums, probe.dtype):
            yield Term(query, *relation, table, scale)
        else:
            reasons.add(_WRAPS)  # the zeros that it pads with show


def _serves_every_row(table: Layout, content: Content, traces: Sequence[Trace]) -> bool:
    if set(table.counts) in ({1}, {content.heads}):
        return True
    if table.counts != content.pairs.counts:
        return False
    stacks = (table.stack(trace[table.value]) for trace in traces)
    by_row = [stack.reshape(-1, content.heads * stack[0].size) for stack in stacks]
    is_shared = all(agree(rows[[0] * len(rows)], rows, rows.dtype) for rows in by_row)
    return is_shared and not depends_on_data([table.value])


def _relation(
    query: Layout,
    content: Content,
    traces: Sequence[Trace],
    dtype: np.dtype,
) -> tuple[float, Array] | None:
    """Returns the gain and offset that make this query of the content term's, on the real values."""

    def by_head(layout: Layout) -> Array:
        stacks = (layout.stack(trace[layout.value]) for trace in traces)
        parts = (stack.reshape(-1, content.heads, *stack.shape[1:]) for stack in stacks)
        return np.concatenate([np.concatenate(part, 1) for part in parts], 1, dtype=np.float64)

    first, second = by_head(content.query), by_head(query)
    finite = np.isfinite(first + second).all((0, 2))
    first, second = first[:, finite], second[:, finite]
    centred = first - first.mean(1, keepdims=True)
    gain = float((centred * second).sum() / np.square(centred).sum())
    offset = (second - gain * first).mean(1, keepdims=True)
    return (gain, offset) if agree(second, gain * first + offset, dtype) else None


def _shift(probe: Probe, content: Content, term: Term) -> Shift:
    reads = [rows_read(probe, content, term, trace, {}) for trace in probe.traces]
    last = reads[-1]
    seen = []  # for each run: the visible pairs' distances and rows, and the table's last row
    for run, rows in enumerate(reads):
        visible = np.isfinite(rows)
        distances = np.broadcast_to(content.distances(run), rows.shape)
        seen.append((distances[visible], rows[visible], term.table.rows[run] - 1))
    sizes = list(map(anchors, term.table.rows, content.pairs.columns, content.pairs.rows))
    own_row = int(np.nanmax(last[:, content.distances(-1) == 0], initial=0))
    for anchor in sorted(sizes[-1], key=lambda name: abs(own_row - sizes[-1][name])):
        for shift in (Shift(step, anchor, own_row - sizes[-1][anchor]) for step in (-1, 1)):
            if all(
                np.array_equal(rows, (size[anchor] + shift.start + shift.step * d).clip(0, end))
                for size, (d, rows, end) in zip(sizes, seen, strict=True)
            ):
                return shift
    by_key = np.nanmax(np.nanmax(last, 1) - np.nanmin(last, 1)) == 0
    raise NotFusable(_NO_SHIFT if by_key else _IRREGULAR)


def _selects_rows(probe: Probe, content: Content, term: Term) -> bool:
    """Whether each score is its own query times one row, under this reading of the table's axes."""
    trace, random = probe.traces[-1], np.random.default_rng(0)
    rows = rows_read(probe, content, term, trace, {})
    visible = np.isfinite(rows)
    given = {
        x.value: random.standard_normal(trace[x.value].shape).astype(probe.dtype)
        for x in (term.query, term.table)
    }
    queries, table = (x.stack(given[x.value]) for x in (term.query, term.table))
    by_row = queries @ np.tile(table, (len(queries) // len(table), 1, 1)).swapaxes(1, 2)
    columns = np.nan_to_num(rows).astype(np.int64).clip(0, table.shape[1] - 1)
    wanted = term.scale * np.take_along_axis(by_row, columns, 2)
    found = content.pairs.stack(probe(trace, given) - probe(trace, {}))
    if agree(wanted[visible], found[visible], probe.dtype):
        return True
    earlier = visible & (content.distances(-1) >= 0)
    if agree(wanted[earlier], found[earlier], probe.dtype):
        raise NotFusable(_WRAPS)
    return False
