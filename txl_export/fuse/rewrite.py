"""Writes the operator beside a site, and takes it only if both give the same for random operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from txl_export.bundle.operator import FOLLOWS_LENGTH, UNLIMITED, AttentionSpec
from txl_export.export.operator import NodeBuilder, portable_attention
from txl_export.export.symbol import BOOL, INT64, Symbol, concat, where
from txl_export.fuse.graphs import (
    NotFusable,
    Region,
    Trace,
    ancestors,
    depends_on_data,
    inputs_of,
    made_by,
)
from txl_export.fuse.layouts import Layout, agree, layouts
from txl_export.fuse.masks import (
    Mask,
    TokenTypes,
    check_shift,
    copies_of_mask,
    explain_mask,
    explain_types,
    random_padding,
)
from txl_export.fuse.scores import HIDDEN, Content, Probe, Scores, Term, explain_scores
from txl_export.fuse.sites import ELEMENTWISE, Site

_END = 2**62


@dataclass(frozen=True)
class _Reading:
    """All that has been learnt or guessed of a site."""

    scores: Scores
    types: TokenTypes | None
    mask: Mask | None  # None: the original graph's own is added to the scores
    values: Layout
    attended: Layout
    # What a query that sees no key gives: "mean" of all values, "zeros", or "any" if there is none.
    blind: str


def fused_output(
    model: ir.Model, site: Site, traces: Sequence[Trace]
) -> tuple[ir.Value, Mask | None, Scores]:
    """Returns a new value that equals the site's output, and what was learnt of its mask and scores."""
    if traces[0][site.attended].dtype not in (np.float32, np.float16):
        raise NotFusable("the operator takes float32 and float16 only")
    for reading in _readings(model, site, traces):
        output = _Writer(model, site, reading, traces).attended()
        with suppress(NotFusable):  # a wrong reading may not even run
            if _is_same(model, site, reading, output, traces):
                return output, reading.mask, reading.scores
    raise NotFusable("the operator doesn't reproduce how it masks its weights or mixes its values")


def _readings(model: ir.Model, site: Site, traces: Sequence[Trace]) -> Iterator[_Reading]:
    probe = Probe(model, site, traces)
    for scores in explain_scores(probe):
        pairs, key = scores.content.pairs, scores.content.key
        types = explain_types(model, probe, scores) if scores.types else None
        check_shift(site, scores, types)
        masks: list[Mask | None] = [None]
        if mask := explain_mask(model, probe, scores.content):
            # Padded queries may also be masked after the softmax.
            may_hide = mask.keys and not mask.hides_queries
            masks = [mask, replace(mask, hides_queries=True), None] if may_hide else [mask, None]
        for each, values, attended in itertools.product(
            masks,
            layouts(site.values, traces, key.counts, key.rows, key.columns),
            layouts(site.attended, traces, pairs.counts, pairs.rows, key.columns),
        ):
            for blind in _blind_choices(site, each):
                ends = values.folded_like(pairs), attended.folded_like(pairs)
                yield _Reading(scores, types, each, *ends, blind)


def _blind_choices(site: Site, mask: Mask | None) -> list[str]:
    """The sample may have no query that sees nothing, so the graph's structure says which is first."""
    if mask and not mask.hides_queries:
        sees_all = mask.two_way and mask.window == UNLIMITED
        if sees_all or mask.sees_itself or mask.keys is None:
            return ["any"]
    before = set(ancestors([site.scores], lambda x: x in site.path))
    replaced = {x in before for x in site.path if made_by(x, ["Where"])}
    first = "zeros" if False in replaced else "mean" if replaced or mask else "any"
    return list(dict.fromkeys([first, "mean", "zeros"]))


@np.errstate(all="ignore")
def _is_same(
    model: ir.Model, site: Site, reading: _Reading, output: ir.Value, traces: Sequence[Trace]
) -> bool:
    """Real operands could make a term too small to notice, so these give each a size of about 1."""
    scores, mask, random = reading.scores, reading.mask, np.random.default_rng(0)
    content, region = scores.content, None
    keys_and_values = content.key.value, site.values
    for run, trace in enumerate(traces):
        given: Trace = {x: random.standard_normal(trace[x].shape) for x in keys_and_values}
        length, d_head = content.query.rows[run], content.query.columns[run]
        shape = content.batches[run], content.heads, length, d_head
        queries = random.standard_normal(shape) / (content.scale * math.sqrt(d_head))
        given[content.query.value] = content.query.unstack(np.concatenate(queries), trace)
        for term in filter(None, (scores.position, scores.types)):
            shifted, table = term.gain * queries + term.offset, term.table
            given[term.query.value] = term.query.unstack(np.concatenate(shifted), trace)
            count = min(table.counts[run], content.heads)
            rows = random.standard_normal((count, table.rows[run], d_head))
            rows /= term.scale * math.sqrt(d_head) * shifted.std()
            repeated = np.tile(rows, (table.counts[run] // count, 1, 1))
            given[table.value] = table.unstack(repeated, trace)
        if mask and (keys := mask.keys):
            given[keys.value] = keys.unstack(random_padding(keys, run) == mask.real, trace)
        if reading.types and (keys := reading.types.keys):
            given[keys.value] = random.integers(3, size=trace[keys.value].shape)
        region = region or Region(model, [site.attended, output], given, trace)
        wanted, found = region(trace, given)
        if wanted.shape != found.shape or not agree(wanted, found, wanted.dtype):
            return False
    return True


def mask_shortcuts(
    model: ir.Model, mask: Mask, content: Content, traces: Sequence[Trace]
) -> dict[ir.Value, ir.Value]:
    """Returns replacements for tensors that reduce a length by length mask back to the keys' own."""
    assert mask.keys is not None
    keys, graph = mask.keys, NodeBuilder(model.graph, model.opset_imports[""], "txl/")
    replacements = {}
    for layout, value_if_true in copies_of_mask(model, keys, content, traces):
        flags = Symbol(graph, keys.value, INT64).op("Cast", to=int(INT64)).equals(value_if_true)
        flags = flags.transpose(*keys.order)
        batch, n = flags.size(len(keys.order) - 2), flags.size(len(keys.order) - 1)
        flags = flags.reshape(*[1] * (len(layout.order) - 2), batch, n)
        flags = flags.transpose(*np.argsort(layout.order).tolist())
        replacements[layout.value] = graph.value(flags.operand)
    return replacements


class _Writer:
    """Adds the operator to the graph, with the nodes that adapt the site's tensors to it."""

    def __init__(
        self, model: ir.Model, site: Site, reading: _Reading, traces: Sequence[Trace]
    ) -> None:
        self.model, self.site, self.reading, self.traces = model, site, reading, traces
        self.graph = NodeBuilder(model.graph, model.opset_imports[""], "txl/")
        self.content = content = reading.scores.content
        self.key_heads = content.key.counts[0] // content.batches[0]
        self.query = self._by_head(content.query, content.heads)
        self.key = self._by_head(content.key, self.key_heads)
        self.dtype, self.length, self.keys = self.query.dtype, self.query.size(2), self.key.size(2)

    def attended(self) -> ir.Value:
        reading, content, mask = self.reading, self.content, self.reading.mask
        two_way = mask is None or mask.two_way
        values = self._by_head(reading.values, self.key_heads)
        tables = [(reading.scores.position, self._by_distance(two_way))]
        inputs: dict[str, Symbol] = {}
        if reading.types and (term := reading.scores.types):
            rows, other = self._table(term), reading.types.other_row
            difference = rows.slice(1, other, other + 1) - rows.slice(1, 1 - other, 2 - other)
            tables.append((term, difference))
            inputs["token_types"] = self._for_all_keys(self._per_token(reading.types.keys), 0)
        if mask is None:
            inputs["score_bias"] = self._dense_bias()
        elif mask.keys:
            is_real = self._per_token(mask.keys).equals(mask.real).to(INT64)
            inputs["key_mask"] = self._for_all_keys(is_real, 1)
        spec = AttentionSpec(
            self.dtype.numpy().name,
            content.heads,
            self.key_heads,
            content.query.columns[0],
            two_way,
            window=mask.window if mask else UNLIMITED,
            ahead=FOLLOWS_LENGTH if two_way else 0,
            sees_itself=bool(mask and mask.sees_itself),
            **dict.fromkeys(inputs, True),
        )
        operands = {"query": self.query * content.scale, "key": self.key, "value": values}
        inputs |= {name: x.transpose(0, 2, 1, 3) for name, x in operands.items()}
        scaled = [rows * (t.scale * t.gain / content.scale) for t, rows in tables]
        inputs["positions"] = concat(scaled, 1)
        offsets = [
            rows @ self.graph.literal(t.scale * t.offset.swapaxes(1, 2), self.dtype)
            for t, rows in tables
        ]
        inputs["position_bias"] = concat(offsets, 1).op("Squeeze", [2])
        attended = portable_attention(self.model, spec, inputs).transpose(0, 2, 1, 3)
        attended = self._with_blind_rows(attended, values, inputs)
        return self.graph.value(self._as_the_site(attended).operand)

    def _symbol(self, value: ir.Value) -> Symbol:
        return Symbol(self.graph, value, ir.DataType.from_numpy(self.traces[0][value].dtype))

    def _by_head(self, layout: Layout, heads: int) -> Symbol:
        """Returns [batch, heads, rows, columns]."""
        x, order = self._symbol(layout.value).transpose(*layout.order), layout.order
        if layout.heads_first:
            return x.reshape(heads, -1, x.size(1), layout.columns[0]).transpose(1, 0, 2, 3)
        if len(order) == 4 and all(t[layout.value].shape[order[1]] == heads for t in self.traces):
            return x
        return x.reshape(-1, heads, x.size(len(order) - 2), layout.columns[0])

    def _as_the_site(self, attended: Symbol) -> Symbol:
        order = self.reading.attended.order
        if self.reading.attended.heads_first:
            attended = attended.transpose(1, 0, 2, 3)
        outer = np.array([t[self.site.attended].shape for t in self.traces])[:, list(order[:-2])]
        sizes = [int(each[0]) if len(set(each)) == 1 else -1 for each in outer.T]
        if len(order) != 4 or sizes[1] != self.content.heads:
            attended = attended.reshape(*sizes, self.length, self.content.query.columns[0])
        return attended.transpose(*np.argsort(order).tolist())

    def _table(self, term: Term) -> Symbol:
        """Returns [heads, rows, d_head]."""
        heads = self.content.heads
        rows = self._by_head(term.table, min(term.table.counts[0], heads)).to(self.dtype)
        rows = rows.op("Gather", self.graph.literal(0), axis=0)
        return rows if term.table.counts[0] >= heads else rows.op("Expand", [heads, 1, 1])

    def _by_distance(self, two_way: bool) -> Symbol:
        """Returns a row for each distance that this call has, from the lowest up."""
        table, shift = self._table(self.reading.scores.position), self.reading.scores.shift
        rows, zero = table.size(1), self.graph.literal([0])
        sizes = {"rows": rows, "middle": rows.op("Div", 2), "none": zero}
        sizes |= {"keys": self.keys, "length": self.length}
        lowest = (zero - self.length + 1 if two_way else zero).op("Squeeze")
        distances = lowest.op("Range", self.keys.op("Squeeze"), 1)
        index = distances * shift.step + (sizes[shift.anchor] + shift.start)
        return table.op("Gather", index.op("Max", 0).op("Min", rows - 1), axis=1)

    def _per_token(self, layout: Layout) -> Symbol:
        x = self._symbol(layout.value).to(INT64).transpose(*layout.order)
        return x.reshape(self.query.size(0), -1)

    def _for_all_keys(self, x: Symbol, earlier: int) -> Symbol:
        return x.op("Pad", [0, self.keys - x.size(1), 0, 0], earlier)

    def _dense_bias(self) -> Symbol:
        """Returns the original scores with every product zero, [batch, 1, length, keys]."""
        order, batch = self.content.pairs.order, self.query.size(0)
        bias = self._without_products(self.site.scores)
        bias = bias.op("Expand", [1] * len(order)).transpose(*order)
        last = bias.size(len(order) - 2), bias.size(len(order) - 1)
        stack = bias.reshape(-1, *last)
        first_head = stack.reshape(stack.size(0).op("Min", batch), -1, *last).slice(1, 0, 1)
        return first_head.to(self.dtype).op("Expand", [batch, 1, self.length, self.keys])

    def _without_products(self, value: ir.Value) -> Symbol:
        node = value.producer()
        if value not in self.site.path or node is None:
            return Symbol(self.graph, value, self.dtype)
        if node.op_type not in ELEMENTWISE:
            return self.graph.literal(0, self.dtype)
        others = [x for x in inputs_of(node) if x not in self.site.path]
        if node.op_type in ("Mul", "Div") and depends_on_data(others):
            raise NotFusable("an input scales its scores")
        inputs = [x and self.graph.value(self._without_products(x).operand) for x in node.inputs]
        (output,) = self.graph.node(node.op_type, inputs, node.attributes, "", 1)
        return Symbol(self.graph, output, self._symbol(self.site.scores).dtype)

    def _with_blind_rows(
        self, attended: Symbol, values: Symbol, inputs: dict[str, Symbol]
    ) -> Symbol:
        """Exporters differ on what a query that sees no key gives, and later layers may read it."""
        mask, blind = self.reading.mask, self.reading.blind
        if blind == "any":
            return attended
        if mask is None:
            sees = self.graph.reduce_max(inputs["score_bias"]) >= HIDDEN
        elif mask.hides_queries:
            own = inputs["key_mask"].slice(1, self.keys - self.length, _END)
            sees = own.to(BOOL).unsqueeze(1, 3)
        else:  # the operator gives exact zeros for these
            sees = self.graph.reduce_max(attended.op("Abs")).to(BOOL)
        if blind == "zeros":
            return where(sees, attended, 0.0)
        shares = self.graph.literal(1, self.dtype).op("Div", self.keys.to(self.dtype))
        mean = shares.op("Expand", [1, self.keys]) @ values
        groups = np.arange(self.content.heads) * self.key_heads // self.content.heads
        return where(sees, attended, mean.op("Gather", groups.tolist(), axis=1))
