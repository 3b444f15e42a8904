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
from txl_export.backends.cuda import attention
from txl_export.backends.cuda.compiler import AMPERE, KernelSpec, Tile
from txl_export.backends.cuda.device import Buffer, Device, Work
from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.pool import (
    HIDDEN,
    SLOTS,
    DevicePool,
    Rings,
    hidden_output,
    step_inputs,
)
from txl_export.backends.cuda.weights import (
    Matrix,
    Norm,
    Part,
    Rows,
    Tables,
    compute_dtype,
    is_quantized,
    multiply,
    pad,
    padded,
    parts_table,
    position_tables,
    read,
    ring_contract,
)
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.contract import LENGTHS, SEEN, TOKEN_TYPES
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import AttentionSpec
from txl_export.bundle.weights import Weight, Weights
from txl_export.errors import UnavailableError
from txl_export.model import Dense

_SMALL_TILES = Tile(16, 32, 32), Tile(16, 16, 16, warps=8)


class FusedCudaBackend(Backend):
    name = "fused-cuda"
    on_gpu = True

    def __init__(self, bundle: Bundle | Contract, weights: Weights | None = None) -> None:
        """Opens a bundle, or a contract with weights that belong to no bundle."""
        contract = bundle.contract if isinstance(bundle, Bundle) else bundle
        device = Device()
        sm, self.contract, self.device = device.gpu.sm, contract, device.gpu.name
        reason = attention.why_no_attention(contract.config.d_head, sm)
        if reason is None and contract.precision == "bf16" and sm < AMPERE:
            reason = f"SM {sm} has no bf16 arithmetic"
        if reason:
            raise UnavailableError(f"fused-cuda can't run this: {reason}; run: txl-export doctor")
        with device.in_use():
            self.pool = _FusedPool(contract, device, weights or Weights.of(bundle))


class _Layer:
    """One layer's weights on the GPU."""

    def __init__(self, device: Device, contract: Contract, w: Mapping[str, Weight]) -> None:
        memory = [w[name] for name in ("key", "value") if name in w]
        self.project = Matrix.of(device, [w["project"], *memory], w["project_bias"])
        self.project_memory = Matrix.of(device, memory) if memory else None
        self.output, self.expand, self.contract = (
            Matrix.of(device, [w[name]], w.get(f"{name}_bias"))
            for name in ("output", "expand", "contract")
        )
        tables = position_tables(contract, w["positions"], compute_dtype(contract))
        self.n_positions, self.positions = tables[0].shape[1], list(map(device.store, tables))
        names = "attention", "feed_forward"
        self.norms = [Norm.of(device, contract, w, name) for name in names]
        self.gates = [
            [
                Matrix.of(device, [w[f"{name}_gate_{part}"]], w.get(f"{name}_gate_{part}_bias"))
                for part in ("branch", "stream", "reset")
                if contract.config.gated
            ]
            for name in names
        ]


class _FusedPool(DevicePool):
    _max_batch = 64

    def __init__(self, contract: Contract, device: Device, weights: Weights) -> None:
        super().__init__(contract, device)
        config, shared, tables = contract.config, weights.shared, Tables(device, contract)
        self._rings = Rings(device, ring_contract(contract), contract.capacity, first=8)
        self._inputs = step_inputs(contract.with_lengths, slots=True)
        self._results = [hidden_output(contract)]
        self.layers = [_Layer(device, contract, w) for w in weights.layers]
        self.output_layers = self._dense_layers(shared, "output", config.output_layers)
        self.embeddings = self._embeddings(shared, tables) if contract.input == "tokens" else []
        self.embedding_table = parts_table(device, self.embeddings)
        if contract.input == "embeddings":
            shape = *self._inputs[0].shape[:2], padded(contract.input_width)
            self._inputs[0] = replace(self._inputs[0], shape=shape)
        self.input_layers = self._dense_layers(shared, "input", config.input_layers)

        # The norms that the last layer's rows still need. The head applies the last one itself.
        self.last_norms = [self.layers[-1].norms[1]] * (not config.pre_norm)
        self.last_norms += [Norm.of(device, contract, shared, "final")] if config.final_norm else []
        self._norm = self.last_norms.pop() if self.last_norms and not self.output_layers else None
        self.head = DeviceHead(device, contract, shared, tables)
        self._scratch: dict[tuple[str, int], Buffer] = {}

    def scratch(self, role: str, n_bytes: int) -> Buffer:
        """Returns memory that steps of about this size share. Padding between rows stays zero."""
        key = role, 1 << (n_bytes - 1).bit_length()
        if key not in self._scratch:
            self._scratch[key] = self.device.allocate(key[1])
        return self._scratch[key]

    def _prepare(self, batch: int, length: int, tensors: Mapping[str, Buffer]) -> Work:
        return _Forward(weakref.proxy(self), self._rings, batch, length, tensors)

    def _embeddings(self, w: Mapping[str, Weight], tables: Tables) -> list[Part]:
        dtype = compute_dtype(self.contract)

        @functools.cache
        def projection(weight: Weight | None) -> Buffer | None:
            return weight and self.device.store(pad(pad(read(weight.data, dtype)).T).T)

        return [
            Part(
                tables[w[f"embed_table_{i}"]], ids.start, projection(w.get(f"embed_projection_{i}"))
            )
            for i, ids in enumerate(self.contract.config.clusters)
        ]

    def _dense_layers(
        self, w: Mapping[str, Weight], end: str, layers: list[Dense]
    ) -> list[tuple[Matrix, Matrix | None, str]]:
        """Returns each one's matrix, its matrix for side inputs if it has one, and its activation."""
        found = []
        for i, dense in enumerate(layers):
            rows, side = read(w[f"{end}_{i}"].data).T, None
            if dense.side and i:  # these columns go over the whole input row, whose last they read
                before = self.contract.input_width - dense.side
                rows, own = np.split(rows, [dense.inputs - dense.side], axis=1)
                side = Matrix.of_rows(self.device, "float32", np.pad(own, [(0, 0), (before, 0)]))
            bias = self.device.store(read(w[f"{end}_{i}_bias"].data))
            matrix = replace(Matrix.of_rows(self.device, "float32", rows), bias=bias)
            found.append((matrix, side, dense.activation))
        return found


class _Forward:
    """Calling it queues a step of one shape."""

    def __init__(
        self, pool: _FusedPool, rings: Rings, batch: int, length: int, tensors: Mapping[str, Buffer]
    ) -> None:
        self._pool, self._device, self._rings, self._tensors = pool, pool.device, rings, tensors
        self._contract, self._config = rings.contract, rings.contract.config
        self._batch, self._length, self._dtype = batch, length, rings.contract.memory_dtype

    def __call__(self) -> None:
        pool, config = self._pool, self._config
        width = self._contract.hidden_width
        result = Rows(
            self._tensors[HIDDEN], "float32", self._batch * self._length, width, padded(width)
        )
        x, norm = self._first_rows(self._layer_input(0)), None
        for index, layer in enumerate(pool.layers):
            is_last = index == config.n_layers - 1
            out = self._layer_input(index + 1) if config.pre_norm else self._rows("sum")
            out = result if is_last and not (pool.last_norms or pool.output_layers) else out
            x = self._layer(index, layer, x, norm, out)
            norm = None if config.pre_norm else layer.norms[1]
        if self._contract.memory == "hidden":
            spec = attention.remember_spec(
                self._contract, "float32", slots=True, capacity=self._rings.capacity
            )
            states, shape = self._layer_input(0).buffer, (self._batch, self._length, x.pitch)
            self._rings.remember(spec, states, shape, self._tensors)

        norms = list(pool.last_norms)
        if len(norms) > bool(pool.output_layers):  # two in a row
            normed = self._rows("normed") if pool.output_layers else result
            multiply(self._device, x, None, None, norm=norms.pop(0), normed=normed.buffer)
            x = normed
        self._dense("output", pool.output_layers, x, result, *norms)

    def _layer(self, index: int, w: _Layer, x: Rows, norm: Norm | None, out: Rows) -> Rows:
        """Queues a layer. Without pre-norm, x still needs `norm`, and `out` will need the next."""
        config = self._config

        def expanded(x: Rows, norm: Norm | None, normed: Rows, *product: Any) -> Rows:
            """Queues a branch's first product, and returns the stream that the branch will join."""
            stores = norm is not None and not config.pre_norm
            matrix, out, activation = product
            multiply(
                self._device,
                x,
                matrix,
                out,
                activation,
                norm=norm,
                normed=normed.buffer if stores else None,
            )
            return normed if stores else x

        first, second = w.norms if config.pre_norm else (norm, w.norms[0])
        projected = self._rows("projected", 3 * config.d_attention, self._dtype)
        x = expanded(x, first, self._layer_input(index), w.project, projected, "none")
        attended = self._attend(index, w, projected)
        x = self._join(
            x, attended, w.output, config.attention_relu, w.gates[0], self._rows("middle")
        )
        inner = self._rows("inner", config.d_inner, self._dtype)
        x = expanded(x, second, self._rows("normed"), w.expand, inner, config.activation)
        return self._join(x, inner, w.contract, config.feed_forward_relu, w.gates[1], out)

    def _join(
        self, x: Rows, branch: Rows, matrix: Matrix, relu: bool, gate: list[Matrix], out: Rows
    ) -> Rows:
        """Queues a branch's last product, and its sum with the stream x or the gate between them."""
        activation = "relu" if relu else "none"
        if not gate:
            multiply(self._device, branch, matrix, out, activation, residual=x.buffer)
            return out
        y = self._rows("branch")
        multiply(self._device, branch, matrix, y, activation)
        matrices = dict(zip(("branch", "stream", "reset"), gate, strict=True))
        rows = {"x": x.buffer, "y": y.buffer, "bias": gate[0].bias, "out": out.buffer}
        types = {name: each.dtype for name, each in matrices.items()} | dict.fromkeys(
            rows, "float32"
        )
        values = {name: each.values for name, each in matrices.items()}
        spec = KernelSpec.of("linear.gate", _SMALL_TILES, **types)
        self._over_tiles(spec, out, width=x.width, **rows, **values)
        return out

    def _attend(self, index: int, w: _Layer, projected: Rows) -> Rows:
        config, device, tensors, rings = self._config, self._device, self._tensors, self._rings
        spec, attended = (
            AttentionSpec.of(self._contract),
            self._rows("attended", config.d_attention, self._dtype),
        )
        third = config.d_attention * DTYPES[self._dtype].itemsize
        changes = dict.fromkeys(("QUERY_PITCH", "KEY_PITCH"), projected.pitch) | {
            "OUT_PITCH": attended.pitch
        }
        if w.project_memory is None:
            keys, values = rings.buffers[2 * index : 2 * index + 2]
        else:  # the memory holds hidden states, whose keys and values are made again
            count = self._batch * rings.capacity
            states = Rows(rings.buffers[index], self._dtype, count, config.d_model, config.d_model)
            both = self._rows("memory", 2 * config.d_attention, self._dtype, count)
            norm = w.norms[0] if config.pre_norm else None
            multiply(
                self._device,
                states,
                w.project_memory,
                both,
                norm=norm,
                rows=tensors[SLOTS],
                group=rings.capacity,
            )
            keys, values = both.buffer, both.buffer.part(third)
            changes |= {"RING_STRIDES": (rings.capacity * both.pitch, config.d_head, both.pitch)}
            changes |= dict.fromkeys((SLOTS, "new_key_ring", "new_value_ring"))

        wide, narrow = attention.kernel_specs(spec, **changes)
        shape = self._batch * config.n_heads, self._length
        multiprocessors = device.gpu.multiprocessors
        is_wide = attention.takes_wide(wide.tiles[0].rows, *shape, multiprocessors)
        kernel, n_keys = device.kernel(wide if is_wide else narrow), config.mem_len + self._length
        splits = 1 if is_wide else attention.splits_of(kernel, *shape, n_keys, multiprocessors)
        device.launch(
            kernel,
            (-(-self._length // kernel.rows) * splits, config.n_heads, self._batch),
            **{
                name: projected.buffer.part(i * third)
                for i, name in enumerate(("query", "key", "value"))
            },
            **dict(zip(("positions", "position_bias"), w.positions, strict=True)),
            **{name: tensors.get(name) for name in (TOKEN_TYPES, LENGTHS, SEEN, SLOTS)},
            **dict.fromkeys(("key_ring", "new_key_ring"), keys),
            **dict.fromkeys(("value_ring", "new_value_ring"), values),
            attended=attended.buffer,
            workspace=self._pool.scratch("splits", attention.workspace_bytes(spec)),
            length=self._length,
            n_keys=self._length,
            n_positions=w.n_positions,
            n_slots=rings.n_rows,
            splits=splits,
        )
        return attended

    def _first_rows(self, out: Rows) -> Rows:
        pool, config, contract = self._pool, self._config, self._contract
        given, width = self._tensors[contract.input], contract.input_width
        if contract.input == "tokens":
            spec = KernelSpec.of(
                "linear.embed",
                _SMALL_TILES,
                tokens="int64",
                parts="int64",
                out="float32",
                SCALE=config.d_model**0.5 if config.scale_embeddings else 1.0,
                FLOAT=self._dtype,
                QUANTIZED=is_quantized(pool.contract),
            )
            parts = {"parts": pool.embedding_table, "n_parts": len(pool.embeddings)}
            self._over_tiles(spec, out, tokens=given, out=out.buffer, **parts)
        elif pool.input_layers:
            self._dense(
                "input",
                pool.input_layers,
                Rows(given, "float32", out.count, width, padded(width)),
                out,
            )
        else:
            self._device.copy(out.buffer, given)
        return out

    def _dense(
        self,
        end: str,
        layers: list[tuple[Matrix, Matrix | None, str]],
        x: Rows,
        last: Rows,
        norm: Norm | None = None,
    ) -> None:
        first = x
        for i, (matrix, side, activation) in enumerate(layers):
            out = last if i == len(layers) - 1 else self._rows(f"{end} {i}", matrix.n_outputs)
            addend = side and self._rows("side", side.n_outputs)
            if addend:
                multiply(self._device, first, side, addend)
            multiply(
                self._device,
                x,
                matrix,
                out,
                activation,
                norm=None if i else norm,
                addend=addend and addend.buffer,
            )
            x = out

    def _layer_input(self, index: int) -> Rows:
        """Returns where a layer's input goes. Those that become memories are all kept, in order."""
        rows = self._rows("input")
        if self._contract.memory == "kv":
            return rows
        size = 4 * rows.count * rows.pitch
        block = self._pool.scratch("inputs", size * (self._config.n_layers + 1))
        return replace(rows, buffer=block.part(index * size))

    def _rows(self, role: str, width: int = 0, dtype: str = "float32", count: int = 0) -> Rows:
        width, count = width or self._config.d_model, count or self._batch * self._length
        buffer = self._pool.scratch(role, count * padded(width) * DTYPES[dtype].itemsize)
        return Rows(buffer, dtype, count, width, padded(width))

    def _over_tiles(self, spec: KernelSpec, rows: Rows, /, **arguments: Any) -> None:
        kernel = self._device.kernel(spec)
        grid = -(-rows.count // kernel.rows), -(-rows.pitch // kernel.columns)
        self._device.launch(kernel, grid, n_rows=rows.count, pitch=rows.pitch, **arguments)
