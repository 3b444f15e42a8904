"""Relative attention in standard operators: over rings of memory, or within one segment."""

from __future__ import annotations

import numpy as np

from txl_export.bundle.contract import LENGTHS, NEW, SEEN, TOKEN_TYPES, Contract
from txl_export.bundle.weights import Weight
from txl_export.bundle.window import MASKED_SCORE, Window
from txl_export.export.layers import norm
from txl_export.export.symbol import FLOAT, INT32, Symbol, Symbols, concat, where


class ProjectedAttention:
    """Projects a layer's input. A subclass's `attend` does the rest."""

    # For `position_scores`: the table's column for each pair, and whether their types differ.
    columns: Symbol
    other_type: Symbol | None = None

    def __init__(self, contract: Contract, segment: Symbol, lengths: Symbol) -> None:
        self.contract, self.config, self.graph = contract, contract.config, segment.graph
        self.batch, self.length = segment.size(0), segment.size(1)
        # Looking the steps up makes a segment that is too long an error in the runtime. Without
        # the Reshape, ONNX Runtime turns that into a Slice, which reports nothing.
        steps = self.length.op("Squeeze").arange().op("Reshape", [-1])
        self.steps = self.graph.literal(range(contract.max_segment_len)).op("Gather", steps, axis=0)
        self.valid = self.steps < lengths
        self.outputs: Symbols = {}  # the new state, by the graph's output names

    def __call__(self, index: int, x: Symbol, w: Symbols) -> Symbol:
        x = self.unpadded(x)
        if self.contract.memory == "kv":
            query, key, value = self.project(x, w).chunk(3, axis=2)
        else:
            query, (key, value) = self.project(x, w), self.keys_and_values(x, w)
        return self.attend(index, query, key, value, w)

    def attend(self, index: int, query: Symbol, key: Symbol, value: Symbol, w: Symbols) -> Symbol:
        """Returns the attended values. The three operands are [batch, length, heads, d_head]."""
        raise NotImplementedError

    def unpadded(self, x: Symbol) -> Symbol:
        return x * self.valid.reshape(-1, 1).to(FLOAT)

    def project(self, x: Symbol, w: Symbols) -> Symbol:
        projected = self.normed(x, w) @ w["project"] + w["project_bias"]
        return projected.reshape(self.batch, self.length, -1, self.config.d_head)

    def keys_and_values(self, states: Symbol, w: Symbols) -> list[Symbol]:
        """Returns those of a memory's hidden states, each [batch, states, heads, d_head]."""
        shape = self.batch, -1, self.config.n_heads, self.config.d_head
        return [(self.normed(states, w) @ w[name]).reshape(*shape) for name in ("key", "value")]

    def normed(self, x: Symbol, w: Symbols) -> Symbol:
        x = norm(self.config, x.to(FLOAT), w, "attention") if self.config.pre_norm else x
        return x.to(w["output"].dtype)

    def with_one(self, query: Symbol, table: Symbol) -> Symbol:
        """Returns queries by head, each followed by a 1 that picks up the table's row of biases.

        That row also holds the mask, which saves two passes over the scores.
        """
        assert isinstance(table.operand, Weight)
        padding = [0] * 7 + [table.operand.shape[1] - self.config.d_head]
        return query.transpose(0, 2, 1, 3).op("Pad", padding, 1.0, mode="constant")

    def position_scores(self, query: Symbol, w: Symbols) -> Symbol:
        """Returns each pair's score less query times key, [batch, heads, length, keys]."""
        by_distance = self.with_one(query, w["positions"]) @ w["positions"]
        by_key = by_distance.op("GatherElements", self.columns, axis=3)
        if self.other_type is None:
            return by_key
        return by_key + self.other_type.to(query.dtype) * by_distance.slice(3, -1, 2**31 - 1)

    def weighted(self, query: Symbol, keys: Symbol, values: Symbol, bias: Symbol) -> Symbol:
        """Returns the softmax's mean of values. They and the keys are [batch, heads, n, d_head]."""
        fused = self.graph.fused_attention(query, keys, values, bias, self.config.n_heads)
        if fused is not None:
            return fused
        scores = query.transpose(0, 2, 1, 3) @ keys.transpose(0, 1, 3, 2) + bias
        weights = scores.to(FLOAT).op("Softmax", axis=-1)
        return (weights.to(values.dtype) @ values).transpose(0, 2, 1, 3)


class RingAttention(ProjectedAttention):
    """Token p of a stream lies at index p mod ring. Padding writes zeros to the place after them."""

    def __init__(self, contract: Contract, inputs: Symbols) -> None:
        super().__init__(contract, inputs[contract.input], inputs[LENGTHS])
        config, window, t, seen = self.config, Window.of(contract), self.steps, inputs[SEEN]
        self.inputs, self.outputs = inputs, {NEW + SEEN: seen + inputs[LENGTHS]}
        self.capacity = inputs[contract.memory_names[0]].size(2 if contract.memory == "kv" else 1)
        ring = self.capacity.op("Squeeze") - 1
        start = seen % ring
        index = (start + t) % ring
        key_index = self.capacity.op("Squeeze").to(INT32).arange()
        in_ring = key_index < ring.to(INT32)

        def wrapped(steps: Symbol) -> Symbol:
            return where(steps < 0, steps + ring.to(INT32), steps)

        remembered = seen.like(config.mem_len) if config.zero_start else seen
        history = remembered.op("Min", config.mem_len) + t
        furthest = history.op("Min", window.furthest).to(INT32).unsqueeze(-1)
        distance = wrapped(index.to(INT32).unsqueeze(-1) - key_index)
        unseen = window.clamp + 1
        columns = where((distance <= furthest) & in_ring, distance.op("Min", window.clamp), unseen)

        # Each key's place in the segment, [batch, capacity], and whether it is one of its tokens.
        place = wrapped(key_index - start.to(INT32))
        in_segment = (place < inputs[LENGTHS].to(INT32)) & in_ring
        if config.bidirectional:
            ahead = place.unsqueeze(1) - t.to(INT32).unsqueeze(-1)
            later = in_segment.unsqueeze(1) & (ahead >= 1)
            columns = where(later, ahead.op("Min", window.ahead) + unseen, columns)
        # The position table's column for each pair, [batch, heads, length, capacity].
        self.columns = columns.unsqueeze(1).op("Expand", [1, config.n_heads, 1, 1])
        if types := inputs.get(TOKEN_TYPES):
            found = types.op("GatherElements", where(in_segment, place, 0), axis=1)
            key_types = where(in_segment, found, 0).unsqueeze(1, 2)
            self.other_type = types.unsqueeze(1, 3).equals(key_types).op("Not")
        self.writes = self._scatter_indices(where(self.valid, index, ring))

    def __call__(self, index: int, x: Symbol, w: Symbols) -> Symbol:
        if self.contract.memory == "kv":
            return super().__call__(index, x, w)
        config, x = self.config, self.unpadded(x)
        (name,), query = self.contract.memory_names_of(index), self.project(x, w)
        states = x.to(w["output"].dtype).reshape(self.batch, self.length, config.d_model)
        ring = self.write(name, states).reshape(-1, config.d_model)
        keys, values = (each.transpose(0, 2, 1, 3) for each in self.keys_and_values(ring, w))
        return self.weighted(query, keys, values, self.position_scores(query, w))

    def attend(self, index: int, query: Symbol, key: Symbol, value: Symbol, w: Symbols) -> Symbol:
        keys, values = map(self.write, self.contract.memory_names_of(index), (key, value))
        return self.weighted(query, keys, values, self.position_scores(query, w))

    def write(self, name: str, states: Symbol) -> Symbol:
        """Returns the new ring. A runtime with one buffer for it and the old one copies nothing."""
        self.outputs[NEW + name] = self.inputs[name].op("ScatterND", self.writes, states)
        return self.outputs[NEW + name]

    def _scatter_indices(self, written: Symbol) -> Symbol:
        rows, heads = self.batch.op("Squeeze").arange(), self.config.n_heads
        if self.contract.memory == "kv":
            index = [rows.unsqueeze(1, 2), rows.like(range(heads)), written.unsqueeze(2)]
            index = [part.op("Expand", [self.batch, self.length, heads]) for part in index]
        else:
            index = [rows.unsqueeze(1).op("Expand", [self.batch, self.length]), written]
        return concat([part.unsqueeze(-1) for part in index], axis=-1)


class SegmentAttention(ProjectedAttention):
    """For a model with no memory. As in transformers, padding is hidden from all but itself."""

    def __init__(self, contract: Contract, ids: Symbol, mask: Symbol, types: Symbol | None) -> None:
        super().__init__(contract, ids, ids.size(1).unsqueeze(0))
        queries, keys = self.steps.unsqueeze(1), self.steps
        self.visible = (mask >= 1).unsqueeze(1, 2) | queries.equals(keys)
        self.same_type = types and types.unsqueeze(1, 3).equals(types.unsqueeze(1, 2))
        window, longest = Window.of(contract), contract.max_segment_len
        falling = np.arange(longest - 1, -longest - 1, -1)
        ahead = window.clamp + 1 + np.minimum(-falling, window.ahead)
        self.falling = self.graph.literal(
            np.where(falling < 0, ahead, falling.clip(0, window.clamp))
        )

    def unpadded(self, x: Symbol) -> Symbol:
        return x

    def attend(self, index: int, query: Symbol, key: Symbol, value: Symbol, w: Symbols) -> Symbol:
        table, n, middle = w["positions"], self.length, self.contract.max_segment_len
        queries = self.with_one(query, table)
        # The runtime gathers once, when it loads. Column c is then distance length - 1 - c.
        falling = table.op("Gather", self.falling, axis=2).slice(2, n * -1 + middle, n + middle)
        flat = (queries @ falling).op("Reshape", [0, 0, -1]).slice(2, n - 1, n * n * 2 - 1)
        bias = flat.reshape(self.batch, self.config.n_heads, n, n * 2 - 1).slice(3, 0, n)
        if self.same_type:
            other = queries @ table.slice(2, -1, 2**31 - 1)
            bias = bias + self.same_type.op("Not").to(query.dtype) * other
        bias = where(self.visible, bias, MASKED_SCORE)
        return self.weighted(query, key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3), bias)
