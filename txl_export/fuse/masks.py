"""Learns which keys a site's queries see, and their token types, from tensors with one per token.

A mask that is made from one value for each key, and from the distance, needs no length by length
tensor. Any other is computed as the original graph did, and added to the scores.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from txl_export.bundle.operator import UNLIMITED
from txl_export.fuse.graphs import (
    SHAPE_OPS,
    Array,
    NotFusable,
    Region,
    Trace,
    constant_of,
    depends_on_data,
    sources,
)
from txl_export.fuse.layouts import Layout, layouts
from txl_export.fuse.scores import HIDDEN, Content, Probe, Scores, anchors, rows_read
from txl_export.fuse.sites import Site

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Clip", "Min", "Max")
_ARITHMETIC = ("Add", "Sub", "Div", "Mod", "Trilu")


@dataclass(frozen=True)
class Mask:
    two_way: bool
    window: int
    keys: Layout | None  # [batch, keys], or [batch, queries] if all earlier keys are real
    real: int = 1  # the value there of a token that isn't padding
    sees_itself: bool = False
    hides_queries: bool = False  # a query that is padding sees nothing


@dataclass(frozen=True)
class TokenTypes:
    keys: Layout  # as a mask's; earlier keys have type 0
    other_row: int  # the table's row for a key whose type isn't the query's


@np.errstate(all="ignore")
def explain_mask(model: ir.Model, probe: Probe, content: Content) -> Mask | None:
    """Returns None for a mask of any other kind."""
    site, traces = probe.site, probe.traces
    for keys in (None, *_per_token(site, traces, content)):
        cuts = [keys.value] if keys else []
        if depends_on_data(site.masks, cuts) or unreached_lengths(site.masks, cuts, content):
            continue
        if keys is None:
            return _fit_mask(probe, content, None, 1)
        if all(np.isin(trace[keys.value], (0, 1)).all() for trace in traces):
            cut = Probe(model, site, traces, cuts)
            if mask := _fit_mask(cut, content, keys, 1) or _fit_mask(cut, content, keys, 0):
                return mask
    return None


@np.errstate(all="ignore")
def explain_types(model: ir.Model, probe: Probe, scores: Scores) -> TokenTypes:
    site, traces, content, trace = probe.site, probe.traces, scores.content, probe.traces[-1]
    assert scores.types is not None
    for keys in _per_token(site, traces, content):
        if depends_on_data(site.indices, [keys.value]) or trace[keys.value].dtype.kind != "i":
            continue
        types = np.random.default_rng(0).integers(3, size=(keys.rows[-1], keys.columns[-1]))
        given = {keys.value: keys.unstack(types, trace)}
        rows = rows_read(Probe(model, site, traces, given), content, scores.types, trace, given)
        types = _for_all_keys(types, 0, content, -1).repeat(content.heads, 0)
        differ = types[:, -content.pairs.rows[-1] :, None] != types[:, None]
        for other_row in (1, 0):
            if ((rows == other_row) == differ)[np.isfinite(rows)].all():
                return TokenTypes(keys, other_row)
    raise NotFusable("its third term doesn't say whether two tokens have the same type")


def copies_of_mask(
    model: ir.Model, keys: Layout, content: Content, traces: Sequence[Trace]
) -> Iterator[tuple[Layout, int]]:
    """Yields each tensor that is reduced from the mask, and is true just where the mask has a value."""
    only_mask, reduced, cut = [keys.value], dict[ir.Value, None](), [keys.value]
    for value in only_mask:
        for node in (each for each in value.consumers() if each.op_type not in SHAPE_OPS):
            new = [x for x in node.outputs if x not in only_mask and not depends_on_data([x], cut)]
            only_mask += new
            if node.op_type.startswith("Reduce") or value in reduced:
                reduced |= dict.fromkeys(new)
    booleans = (x for x in reduced if x.dtype == ir.DataType.BOOL)
    flags = [x for x in booleans if not unreached_lengths([x], cut, content)]
    if not flags:
        return
    region, tried = Region(model, flags, cut, traces[0]), []
    for run, trace in enumerate(traces):
        given = {keys.value: keys.unstack(random_padding(keys, run), trace)}
        tried.append(given | dict(zip(flags, region(trace, given), strict=True)))
    for flag, value_if_true in itertools.product(flags, (0, 1)):
        for layout in layouts(flag, tried, keys.counts, keys.rows, keys.columns):
            if all(
                (layout.stack(t[flag]) == (keys.stack(t[keys.value]) == value_if_true)).all()
                for t in tried
            ):
                yield layout, value_if_true


def check_shift(site: Site, scores: Scores, types: TokenTypes | None) -> None:
    """What the sample shows of the shift has to hold for every input."""
    cuts, pairs = [types.keys.value] if types else [], scores.content.pairs
    if depends_on_data(site.indices, cuts):
        raise NotFusable(
            "its distances depend on the inputs' values, and not only on their lengths"
        )
    rows, shift = scores.position.table.rows[-1], scores.shift
    start = anchors(rows, pairs.columns[-1], pairs.rows[-1])[shift.anchor] + shift.start
    edges = start, rows - 1 - start, rows  # the operator keeps within the table too
    for length in unreached_lengths(site.indices, cuts, scores.content):
        if min(abs(length - edge) for edge in edges) > 1:
            raise NotFusable(f"its shift may change past {length} tokens; give a longer sample")


def unreached_lengths(
    values: Sequence[ir.Value], cuts: Collection[ir.Value], content: Content
) -> list[int]:
    """Returns the constants behind these values that could be a window longer than any that ran."""
    found, longest = [], max(content.pairs.columns) - 1
    for value in sources(values, cuts):
        if (array := constant_of(value)) is None:
            continue
        readers = _COMPARISONS + (_ARITHMETIC if array.dtype.kind == "i" else ())
        if array.size == 1 and any(node.op_type in readers for node in value.consumers()):
            found.append(abs(array.item()))
        elif array.ndim >= 2 and min(array.shape[-2:]) > longest + 1:  # a stored mask, to be cut
            found.append(min(array.shape[-2:]))
    return [int(length) for length in found if longest <= length < UNLIMITED]


def _per_token(site: Site, traces: Sequence[Trace], content: Content) -> Iterator[Layout]:
    pairs = content.pairs
    for value in site.per_token:
        for columns in (pairs.columns, pairs.rows)[: 1 + (pairs.rows != pairs.columns)]:
            yield from layouts(value, traces, [1] * len(traces), content.batches, columns)


def _for_all_keys(values: Array, earlier: int, content: Content, run: int) -> Array:
    missing = content.pairs.columns[run] - values.shape[1]
    return np.pad(values, [(0, 0), (missing, 0)], constant_values=earlier)


def _fit_mask(probe: Probe, content: Content, keys: Layout | None, real: int) -> Mask | None:
    def visible(run: int, is_real: Array) -> Array | None:
        trace = probe.traces[run]
        given = {keys.value: keys.unstack(np.where(is_real, real, 1 - real), trace)} if keys else {}
        base = content.pairs.stack(probe(trace, given))
        return None if base[base > HIDDEN].any() else base > HIDDEN

    runs = range(len(probe.traces))
    unpadded = [each for run in runs if (each := visible(run, np.array(True))) is not None]
    if len(unpadded) < len(runs) or not all(each.any() for each in unpadded):
        return None
    seen = np.concatenate([content.distances(run)[unpadded[run][0]] for run in runs])
    window = int(seen.max()) if seen.max() < max(content.pairs.columns) - 1 else UNLIMITED
    two_way = bool(seen.min() < 0)

    def within_reach(run: int) -> Array:
        return (content.distances(run) <= window) & (two_way | (content.distances(run) >= 0))

    if not all((unpadded[run] == within_reach(run)).all() for run in runs):
        return None
    if keys is None:
        return Mask(two_way, window, None)
    is_real = random_padding(keys, -1)
    found = visible(-1, is_real)
    by_key = _for_all_keys(is_real, 1, content, -1).repeat(content.heads, 0)
    by_query, own = by_key[:, -content.pairs.rows[-1] :, None], content.distances(-1) == 0
    for sees_itself, hides_queries in (False, False), (False, True), (True, False):
        wanted = (by_key[:, None] | (own & sees_itself)) & (by_query | (not hides_queries))
        if found is not None and (found == (wanted & within_reach(-1))).all():
            return Mask(two_way, window, keys, real, sees_itself, hides_queries)
    return None


def random_padding(keys: Layout, run: int) -> Array:
    """Returns which tokens are real, with padding at the start, the end and in between."""
    is_real = np.random.default_rng(0).random((keys.rows[run], keys.columns[run])) < 0.6
    is_real[0, 0], is_real[-1, -1], is_real[:, keys.columns[run] // 2] = False, False, True
    return is_real
