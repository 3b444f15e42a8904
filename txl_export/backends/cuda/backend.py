"""`fused-cuda`: the whole step in our own kernels, five to a layer, with no TensorRT and no torch.

A norm is never a launch of its own. It waits for the product that reads its rows, which also stores
the normed rows if the residual stream needs them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from txl_export.backends.backend import Backend
from txl_export.backends.cuda import pool, weights
from txl_export.backends.cuda.attention import Program, Strides, why_no_attention
from txl_export.backends.cuda.compiler import AMPERE, KernelSpec, Tile
from txl_export.backends.cuda.device import Buffer, Device, Work
from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.weights import Matrix, Rows, multiply, pad, padded, read, upload_norm
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import AttentionSpec
from txl_export.bundle.weights import Weight, Weights
from txl_export.errors import UnavailableError
from txl_export.model import Dense

_SMALL_TILES = Tile(16, 32, 32), Tile(16, 16, 16, warps=8)
_BRANCHES, _GATE = ("attention", "feed_forward"), ("branch", "stream", "reset")


class FusedCudaBackend(Backend):
    name = "fused-cuda"
    on_gpu = True

    def __init__(self, model: Bundle | tuple[Contract, Weights]) -> None:
        device = Device()
        contract = model.contract if isinstance(model, Bundle) else model[0]
        stored = Weights.of(model) if isinstance(model, Bundle) else model[1]
        sm, self.contract, self.device = device.gpu.sm, contract, device.gpu.name
        reason = why_no_attention(contract.config.d_head, sm)
        if contract.precision == "bf16" and sm < AMPERE:
            reason = f"SM {sm} has no bf16 arithmetic"
        if reason:
            raise UnavailableError(f"fused-cuda can't run this: {reason}; run: txl-export doctor")
        with device.in_use():
            self.pool = _FusedPool(contract, device, stored)


class _Layer:
    """One layer's weights on the GPU."""

    def __init__(self, device: Device, contract: Contract, w: Mapping[str, Weight]) -> None:
        matrix, dtype = functools.partial(Matrix.of, device, w), contract.memory_dtype
        self.project = matrix("project", "key", "value")
        self.project_memory = matrix("key", "value") if "key" in w else None
        self.output, self.expand, self.contract = map(matrix, ("output", "expand", "contract"))
        tables = weights.position_tables(contract, w["positions"], dtype)
        self.positions = {name: device.store(table) for name, table in tables.items()}
        self.n_positions = tables["positions"].shape[1]
        self.norms = [upload_norm(device, contract, w, name) for name in _BRANCHES]
        parts = _GATE if contract.config.gated else ()
        self.gates = [{part: matrix(f"{name}_gate_{part}") for part in parts} for name in _BRANCHES]


class _FusedPool(pool.DevicePool):
    _max_batch = 64

    def __init__(self, contract: Contract, device: Device, stored: Weights) -> None:
        super().__init__(contract, device)
        config, w, own = contract.config, stored.shared, weights.ring_contract(contract)
        self.rings = pool.Rings(device, own, contract.capacity, first=8)
        self.inputs, self.results = pool.step_inputs(own, slots=True), [pool.hidden_output(own)]
        self.layers = [_Layer(device, own, each) for each in stored.layers]
        self.input_layers = self._dense_layers(w, "input", config.input_layers)
        self.output_layers = self._dense_layers(w, "output", config.output_layers)
        tables = weights.upload_tables(device, contract, w)
        if contract.input == "tokens":
            self.embeddings = self._embeddings(w, tables)
        else:
            shape = *self.inputs[0].shape[:2], padded(contract.input_width)
            self.inputs[0] = replace(self.inputs[0], shape=shape)
        # The norms that the last layer's rows still need. The head applies the last one itself.
        self.last_norms = [self.layers[-1].norms[1]] * (not config.pre_norm)
        self.last_norms += [upload_norm(device, own, w, "final")] if config.final_norm else []
        self.norm = self.last_norms.pop() if self.last_norms and not self.output_layers else None
        self.head, self.attention = DeviceHead(device, contract, w, tables), self._attention(own)
        # Steps of about one size share each role's memory, so padding between rows stays zero.
        self.scratch = functools.cache(lambda role, n_bytes: device.allocate(n_bytes))

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Buffer]) -> Work:
        return _Forward(weakref.proxy(self), batch, length, tensors)

    def _attention(self, contract: Contract) -> Program:
        """Queries, keys and values lie side by side, as do those made from hidden memories."""
        spec, width = AttentionSpec.of(contract), contract.config.d_attention
        pitches = {"query": padded(3 * width), "key": padded(3 * width), "attended": padded(width)}
        strides, absent = replace(Strides.of(spec), **pitches), list[str]()
        if contract.memory == "hidden":
            row = padded(2 * width)
            strides = replace(strides, slot=spec.capacity * row, head=spec.d_head, position=row)
            absent = ["slots", "new_key_ring", "new_value_ring"]
        return Program.compile(spec, self.device.gpu.sm, STRIDES=strides, **dict.fromkeys(absent))

    def _embeddings(self, w: Mapping[str, Weight], tables: dict[str, Matrix]) -> weights.Parts:
        parts = []
        for i, ids in enumerate(self.contract.config.clusters):
            projection = None
            if stored := w.get(f"embed_projection_{i}"):
                rows = read(stored.data, self.rings.contract.memory_dtype)
                projection = self.device.store(pad(pad(rows).T).T)
            parts.append((tables[f"embed_table_{i}"], projection, ids.start, 0))
        return weights.Parts(self.device, parts)

    def _dense_layers(self, w: Mapping[str, Weight], end: str, layers: list[Dense]) -> list[Any]:
        """Returns each one's matrix, its matrix for side inputs if it has one, and its activation."""
        found = []
        for i, dense in enumerate(layers):
            rows, side = read(w[f"{end}_{i}"].data).T, None
            if dense.side and i:  # these columns go over the whole input row, whose last they read
                rows, own = np.split(rows, [dense.inputs - dense.side], axis=1)
                before = self.contract.input_width - dense.side
                side = Matrix(self.device, "float32", np.pad(own, [(0, 0), (before, 0)]))
            matrix = Matrix(self.device, "float32", rows, bias=w[f"{end}_{i}_bias"])
            found.append((matrix, side, dense.activation))
        return found


class _Forward:
    """Calling it queues a step of one shape."""

    def __init__(
        self, model: _FusedPool, batch: int, length: int, tensors: Mapping[str, Buffer]
    ) -> None:
        self._model, self._device, self._tensors = model, model.device, tensors
        self._contract, self._config = model.rings.contract, model.contract.config
        self._batch, self._length, self._dtype = batch, length, self._contract.memory_dtype

    def __call__(self) -> None:
        model, config, norms = self._model, self._config, list(self._model.last_norms)
        result = Rows(self._tensors[pool.HIDDEN], self._batch * self._length, config.hidden_width)
        x, norm = self._first_rows(self._layer_input(0)), None
        for index, layer in enumerate(model.layers):
            out = self._layer_input(index + 1) if config.pre_norm else self._rows("sum")
            is_last = layer is model.layers[-1] and not (norms or model.output_layers)
            x, norm = self._layer(index, layer, x, norm, result if is_last else out), layer.norms[1]
        if self._contract.memory == "hidden":
            model.rings.remember(self._layer_input(0), self._batch, self._length, self._tensors)
        if len(norms) > bool(model.output_layers):  # two in a row
            normed = self._rows("normed") if model.output_layers else result
            multiply(self._device, x, None, normed, norm=norms.pop(0))
            x = normed
        self._dense("output", model.output_layers, x, result, *norms)

    def _layer(self, index: int, w: _Layer, x: Rows, norm: Buffer | None, out: Rows) -> Rows:
        """Queues a layer. Without pre-norm, x still needs `norm`, and `out` will need the next."""
        config, device = self._config, self._device
        first, second = w.norms if config.pre_norm else (norm, w.norms[0])
        normed = self._layer_input(index) if first and not config.pre_norm else None
        projected = self._rows("projected", 3 * config.d_attention, self._dtype)
        multiply(device, x, w.project, projected, norm=first, normed=normed)
        attended, middle = self._attend(index, w, projected), self._rows("middle")
        self._join(normed or x, attended, w.output, config.attention_relu, w.gates[0], middle)

        normed = None if config.pre_norm else self._rows("normed")
        inner = self._rows("inner", config.d_inner, self._dtype)
        multiply(device, middle, w.expand, inner, config.activation, norm=second, normed=normed)
        self._join(normed or middle, inner, w.contract, config.feed_forward_relu, w.gates[1], out)
        return out

    def _join(
        self, x: Rows, branch: Rows, matrix: Matrix, relu: bool, gate: dict[str, Matrix], out: Rows
    ) -> None:
        """Queues a branch's last product, and its sum with the stream x or the gate between them."""
        y, residual = (self._rows("branch"), None) if gate else (out, x)
        multiply(self._device, branch, matrix, y, "relu" if relu else "none", residual=residual)
        if gate:
            types = dict.fromkeys(gate, gate["reset"].dtype)
            spec = KernelSpec.of("linear.gate", *_SMALL_TILES, **types)
            matrices = {name: each.values for name, each in gate.items()}
            self._over_tiles(spec, out, x=x, y=y, bias=gate["branch"].bias, **matrices)

    def _attend(self, index: int, w: _Layer, projected: Rows) -> Rows:
        config, rings, program = self._config, self._model.rings, self._model.attention
        attended = self._rows("attended", config.d_attention, self._dtype)
        third = config.d_attention * DTYPES[self._dtype].itemsize
        if w.project_memory is None:
            keys, values = rings.buffers[2 * index : 2 * index + 2]
        else:  # the memory holds hidden states, whose keys and values are made again
            count, norm = self._batch * rings.capacity, w.norms[0] if config.pre_norm else None
            states = Rows(rings.buffers[index], count, config.d_model, self._dtype, is_padded=False)
            both = self._rows("memory", 2 * config.d_attention, self._dtype, count)
            runs = {"slots": self._tensors[pool.SLOTS], "run": rings.capacity}
            multiply(self._device, states, w.project_memory, both, "none", norm=norm, **runs)
            keys, values = both.buffer, both.buffer.part(third)
        query, key, value = (projected.buffer.part(i * third) for i in range(3))
        operands = {**self._tensors, **w.positions, "query": query, "key": key, "value": value}
        operands |= {"key_ring": keys, "value_ring": values, "attended": attended.buffer}
        operands |= {"new_key_ring": keys, "new_value_ring": values}
        shape = self._batch, self._length, config.n_heads, config.d_head
        shapes = {"query": shape, "key": shape, "positions": (config.n_heads, w.n_positions)}
        workspace = self._model.scratch("splits", program.workspace_bytes)
        shapes["key_ring"] = (rings.n_rows,)
        program.enqueue(operands, shapes, workspace.address, self._device.stream, is_clear=True)
        return attended

    def _first_rows(self, out: Rows) -> Rows:
        model, config, given = self._model, self._config, self._tensors[self._contract.input]
        if self._contract.input == "tokens":
            scale = config.d_model**0.5 if config.scale_embeddings else 1.0
            fixed = {"FLOAT": self._dtype, "QUANTIZED": weights.is_quantized(model.contract)}
            spec = KernelSpec.of("linear.embed", *_SMALL_TILES, SCALE=scale, **fixed)
            parts, n_parts = model.embeddings.buffer, len(config.clusters)
            self._over_tiles(spec, out, tokens=given, parts=parts, n_parts=n_parts)
        elif model.input_layers:
            self._dense("input", model.input_layers, Rows(given, out.count, config.d_input), out)
        else:
            self._device.copy(out.buffer, given)
        return out

    def _dense(
        self, end: str, layers: list[Any], x: Rows, last: Rows, norm: Buffer | None = None
    ) -> None:
        first = x
        for i, (matrix, side, activation) in enumerate(layers):
            out = last if i == len(layers) - 1 else self._rows(f"{end} {i}", matrix.n_outputs)
            if addend := side and self._rows("side", side.n_outputs):
                multiply(self._device, first, side, addend)
            multiply(self._device, x, matrix, out, activation, norm=norm, addend=addend)
            x, norm = out, None

    def _layer_input(self, index: int) -> Rows:
        """Returns where a layer's input goes. Those that become memories are all kept, in order."""
        if self._contract.memory == "kv":
            return self._rows("input")
        count = self._batch * self._length
        every = self._rows("inputs", count=count * (self._config.n_layers + 1))
        return Rows(every.buffer.part(4 * index * count * every.pitch), count, every.width)

    def _rows(self, role: str, width: int = 0, dtype: str = "float32", count: int = 0) -> Rows:
        width, count = width or self._config.d_model, count or self._batch * self._length
        n_bytes = (1 << (count - 1).bit_length()) * padded(width) * DTYPES[dtype].itemsize
        return Rows(self._model.scratch(role, n_bytes), count, width, dtype)

    def _over_tiles(self, spec: KernelSpec, out: Rows, **arguments: Any) -> None:
        kernel = self._device.kernel(spec)
        grid = -(-out.count // kernel.rows), -(-out.pitch // kernel.columns)
        sizes = {"n_rows": out.count, "width": out.width, "pitch": out.pitch}
        self._device.launch(kernel, grid, out=out, **sizes, **arguments)
