"""The ONNX graphs that the builder parses, written from export's layers with other attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from txl_export.backends.cuda.pool import HIDDEN, SLOTS, TARGETS
from txl_export.backends.cuda.weights import is_quantized, padded, position_tables
from txl_export.bundle import Contract
from txl_export.bundle.contract import LENGTHS, NEW, SEEN, TOKEN_TYPES
from txl_export.bundle.operator import AttentionSpec
from txl_export.bundle.weights import Weight, Weights
from txl_export.bundle.window import Window
from txl_export.export import layers
from txl_export.export.attention import ProjectedAttention
from txl_export.export.builder import onnx_type
from txl_export.export.graphs import model_outputs
from txl_export.export.symbol import FLOAT, INT32, Symbol, Symbols, concat, where
from txl_export.tensorrt.lowering import TensorRtBuilder
from txl_export.tensorrt.manifest import NLL, STATES, BodyLayout, whole_io


@dataclass(frozen=True)
class PluginOptions:
    sm: int
    in_place: bool = True  # whether a ring's output has to be bound to its input


def whole_graph(contract: Contract, weights: Weights, plugin: PluginOptions | None = None) -> bytes:
    """Returns model.onnx's function, with losses. With `plugin`, that does the attention."""
    builder, (taken, given) = TensorRtBuilder(is_quantized(contract)), whole_io(contract)
    inputs = {spec.name: builder.input(spec) for spec in taken}
    kinds = _PluginAttention, _PluginAttention.within_segment
    attentions = [partial(kind, plugin) for kind in kinds] if plugin else []
    outputs = model_outputs(contract, inputs, weights, *attentions)
    if TARGETS in inputs:
        picked = outputs["log_probs"].op("GatherElements", inputs[TARGETS].unsqueeze(2), axis=2)
        outputs[NLL] = picked.op("Squeeze", [2]).op("Neg")
    for spec in given:
        builder.output(outputs[spec.name], spec)
    return builder.serialized()


def body_graph(
    contract: Contract, weights: Weights, layout: BodyLayout, plugin: PluginOptions | None = None
) -> bytes:
    """Returns the model from ids to hidden states, over the backend's rings and its tables."""
    builder, config = TensorRtBuilder(is_quantized(contract)), contract.config
    inputs = {spec.name: builder.input(spec) for spec in layout.inputs}
    builder.tables = {table: inputs[name] for name, table in layout.tables.items()}
    attention: ProjectedAttention
    if plugin is None:
        attention = _ReadOnlyAttention(layout.contract, inputs)
    else:
        attention = _PluginAttention(replace(plugin, in_place=True), layout.contract, inputs)
    rows = layers.forward(config, inputs[contract.input], attention, weights)
    if missing := padded(config.hidden_width) - config.hidden_width:
        rows = rows.op("Pad", [0, 0, 0, missing])
    outputs = {HIDDEN: rows.reshape(attention.batch, attention.length, padded(config.hidden_width))}
    outputs |= attention.outputs
    if plugin is None:
        states = [outputs[name].op("Reshape", [0, 0, -1]) for name in contract.memory_names]
        outputs[STATES] = concat([each.unsqueeze(0) for each in states], axis=0)
    for spec in layout.outputs:
        builder.output(outputs[spec.name].to(onnx_type(spec.dtype)), spec)
    return builder.serialized()


class _PluginAttention(ProjectedAttention):
    """The plugin over rings of keys and values, which it writes too, or else within a segment."""

    graph: TensorRtBuilder

    def __init__(self, plugin: PluginOptions, contract: Contract, inputs: Symbols) -> None:
        segment, self.spec = inputs[contract.input], AttentionSpec.of(contract)
        super().__init__(contract, segment, inputs[LENGTHS])
        rows = self.batch.op("Squeeze").arange().unsqueeze(1)
        self.plugin, self.shared = plugin, {SLOTS: rows, TOKEN_TYPES: segment * 0, **inputs}
        if SEEN in inputs:
            self.outputs = {NEW + SEEN: inputs[SEEN] + inputs[LENGTHS]}
        else:
            self.spec = replace(self.spec, capacity=0, key_mask=True, sees_itself=True)

    @classmethod
    def within_segment(
        cls,
        plugin: PluginOptions,
        contract: Contract,
        ids: Symbol,
        mask: Symbol,
        types: Symbol | None,
    ) -> _PluginAttention:
        """Returns one for a model with no memory, which takes a tokenizer's mask."""
        inputs = {contract.input: ids, LENGTHS: ids.size(1).unsqueeze(0), "key_mask": mask}
        return cls(plugin, contract, inputs | ({TOKEN_TYPES: types} if types else {}))

    def unpadded(self, x: Symbol) -> Symbol:
        """The kernel reads no padding."""
        return x

    def attend(self, index: int, query: Symbol, key: Symbol, value: Symbol, w: Symbols) -> Symbol:
        table, operands = w["positions"].operand, {"query": query, "key": key, "value": value}
        assert isinstance(table, Weight)
        for name, values in position_tables(self.contract, table, "float32").items():
            operands[name] = self.graph.literal(values, onnx_type(self.spec.dtype))
        names = self.contract.memory_names_of(index) if self.spec.capacity else []
        rings = dict(zip(("key_ring", "value_ring"), names, strict=False))
        operands |= self.shared | {ring: self.shared[name] for ring, name in rings.items()}
        in_place = self.plugin.in_place and bool(rings)
        found = self.graph.plugin(self.spec, operands, self.plugin.sm, in_place)
        self.outputs |= {NEW + name: found[NEW + ring] for ring, name in rings.items()}
        return found["attended"].to(query.dtype)


class _ReadOnlyAttention(ProjectedAttention):
    """TensorRT's own attention, over rings that it only reads.

    model.onnx writes the segment into each ring and then attends, for which TensorRT copies the
    ring twice. Here the keys are the old ring and then the segment, and only their scores are put
    together. The backend writes the segment afterwards, in place.
    """

    def __init__(self, contract: Contract, inputs: Symbols) -> None:
        super().__init__(contract, inputs[contract.input], inputs[LENGTHS])
        config, window, seen, t = self.config, Window.of(contract), inputs[SEEN], self.steps
        self.inputs, self.capacity = inputs, BodyLayout.read_only_capacity(contract)
        ring, positions = self.capacity - 1, self.graph.literal(range(self.capacity))
        ages = (seen % ring + (ring - 1) - positions + ring) % ring + 1
        remembered = config.mem_len if config.zero_start else seen.op("Min", config.mem_len)
        known = concat([(ages <= remembered) & (positions < ring), self.valid], axis=1)
        times = concat([ages * -1, t + seen * 0], axis=1)
        distance = (t.unsqueeze(1) - times.unsqueeze(1)).to(INT32)
        unseen = window.clamp + 1
        ahead = (distance * -1).op("Min", window.ahead) + unseen
        columns = where(distance < 0, ahead, distance.op("Min", window.clamp))
        columns = where(known.unsqueeze(1) & (distance <= window.furthest), columns, unseen)
        self.columns = columns.unsqueeze(1).op("Expand", [1, config.n_heads, 1, 1])
        if types := inputs.get(TOKEN_TYPES):
            key_types = types.op("Pad", [0, self.capacity, 0, 0]).unsqueeze(1, 2)
            self.other_type = types.unsqueeze(1, 3).equals(key_types).op("Not")

    def __call__(self, index: int, x: Symbol, w: Symbols) -> Symbol:
        if self.contract.memory == "hidden":
            (name,) = self.contract.memory_names_of(index)
            self.outputs[name] = self.unpadded(x).reshape(self.batch, self.length, -1)
        return super().__call__(index, x, w)

    def attend(self, index: int, query: Symbol, key: Symbol, value: Symbol, w: Symbols) -> Symbol:
        names = self.contract.memory_names_of(index)
        rings = [self.inputs[name] for name in names]
        if self.contract.memory == "kv":
            self.outputs |= dict(zip(names, (key, value), strict=True))
        else:
            made = self.keys_and_values(rings[0].reshape(-1, self.config.d_model), w)
            rings = [each.transpose(0, 2, 1, 3) for each in made]
        q, k, v = (each.to(rings[0].dtype).transpose(0, 2, 1, 3) for each in (query, key, value))
        # Keys times queries, because TensorRT would copy the ring to transpose it.
        old = (rings[0] @ q.transpose(0, 1, 3, 2)).transpose(0, 1, 3, 2)
        scores = concat([old, q @ k.transpose(0, 1, 3, 2)], axis=3).to(query.dtype)
        scores += self.position_scores(query, w)
        weights = scores.to(FLOAT).op("Softmax", axis=-1).to(q.dtype)
        attended = weights.slice(3, 0, self.capacity) @ rings[1]
        attended += weights.slice(3, self.capacity, 2**31 - 1) @ v
        return attended.to(query.dtype).transpose(0, 2, 1, 3)
