"""Describes a model to the fused backend, from the weights that the graphs use, as rounded for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from txl_export.bundle import Contract, files
from txl_export.bundle.window import Window
from txl_export.export.fused_file import STRIP, FusedFile, Kind, int4_strips, padded, strips_of
from txl_export.export.weights import Weight

Weights = Mapping[str, Weight]

# The smallest memories that cost the trained models next to nothing: see docs/precision.md.
_DEFAULT_MEMORY = {
    "fp32": Kind.FLOAT32, "fp16": Kind.FLOAT16, "bf16": Kind.BFLOAT16,
    "int8": Kind.SCALED_INT8, "int4": Kind.SCALED_INT8,
}  # fmt: skip
_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "tanh")
_KINDS = {
    ir.DataType.FLOAT: (Kind.FLOAT32, "<f4"),
    ir.DataType.FLOAT16: (Kind.FLOAT16, "<f2"),
    ir.DataType.BFLOAT16: (Kind.BFLOAT16, "<u2"),
    ir.DataType.INT8: (Kind.INT8, "i1"),
    ir.DataType.INT4: (Kind.INT4, "u1"),
}
_IDS_AT_ONCE = 128 * STRIP


def write_fused(
    contract: Contract, shared: Weights, layers: Sequence[Weights], folder: Path
) -> None:
    """Nothing is written for hidden-state memories, which the backend refuses."""
    if contract.memory != "kv":
        return
    with (folder / files.FUSED).open("wb") as stream:
        file = FusedFile(stream)
        _write_sizes(file, contract)
        for index, weights in enumerate(layers):
            _write_layer(file, contract, weights, files.layer_scope(index))
        _write_ends(file, contract, shared)
        _write_vocabulary(file, contract, shared)
        file.close()


def _write_sizes(file: FusedFile, contract: Contract) -> None:
    config, window = contract.config, Window.of(contract)
    same = (
        "n_layers", "d_model", "d_inner", "n_heads", "d_head", "mem_len", "segment_len",
        "pre_norm", "gated", "zero_start", "bidirectional",
    )  # fmt: skip
    file.integers(
        **{name: getattr(config, name) for name in same},
        max_segment_len=contract.max_segment_len,
        furthest=window.furthest,
        clamp=window.clamp,
        ahead=window.ahead,
        memory_format=_DEFAULT_MEMORY[contract.precision],
        activation=_ACTIVATIONS.index(config.activation),
    )
    file.floats("norm_eps", config.norm_eps)
    file.floats("embedding_scale", config.d_model**0.5 if config.scale_embeddings else 1)


def _write_layer(file: FusedFile, contract: Contract, weights: Weights, scope: str) -> None:
    config, window = contract.config, Window.of(contract)
    file.integers(
        scope,
        attention_activation=config.attention_relu,
        feed_forward_activation=config.feed_forward_relu,
    )
    for name, weight in weights.items():
        if len(weight.shape) == 1:
            file.floats(scope + name, _floats(weight.data))
        elif name != "positions":
            _write_matrix(file, scope + name, weight)
    table = _floats(weights["positions"].data)[:, : config.d_head + 1].transpose(0, 2, 1)
    later = window.clamp + 2
    falling = table[:, [*range(window.clamp, -1, -1), *range(later, later + window.ahead)]]
    file.floats(f"{scope}positions", falling[..., :-1])
    file.floats(f"{scope}position_bias", padded(falling[..., -1], 1, 16))
    if config.token_types:
        file.floats(f"{scope}type_keys", table[:, -1])


def _write_ends(file: FusedFile, contract: Contract, shared: Weights) -> None:
    config, takes_ids = contract.config, contract.input == "tokens"
    file.integers(
        input_width=0 if takes_ids else contract.input_width, side_inputs=config.side_inputs
    )
    for end, chain in ("input", config.input_layers), ("output", config.output_layers):
        file.integers("", **{f"n_{end}s": len(chain)})
        for i, dense in enumerate(chain):
            scope, activation = f"{end}_{i}/", _ACTIVATIONS.index(dense.activation)
            file.integers(scope, width=dense.outputs, activation=activation)
            _write_matrix(file, f"{scope}matrix", shared[f"{end}_{i}"])
            file.floats(f"{scope}matrix_bias", _floats(shared[f"{end}_{i}_bias"].data))
    for name in ("final_norm_scale", "final_norm_shift") if config.final_norm else ():
        file.floats(name, _floats(shared[name].data))


def _write_vocabulary(file: FusedFile, contract: Contract, shared: Weights) -> None:
    config, written = contract.config, dict[Weight, str]()
    file.integers(n_clusters=len(config.clusters), has_head=contract.output == "log_probs")

    def table(name: str, stored: str) -> None:
        if (weight := shared.get(stored)) and written.setdefault(weight, name) != name:
            file.alias(name, written[weight])
        elif weight:
            _write_table(file, name, weight)

    for i, ids in enumerate(config.clusters):
        scope = f"cluster_{i}/"
        file.integers(scope, count=len(ids), width=config.width_of(i))
        table(f"{scope}embedding", f"embed_table_{i}")
        table(f"{scope}embedding_projection", f"embed_projection_{i}")
        table(f"{scope}head", f"head_table_{i}")
        if projection := shared.get(f"head_projection_{i}"):
            _write_matrix(file, f"{scope}head_projection", projection)
        if bias := shared.get(f"head_bias_{i}"):
            file.floats(f"{scope}head_bias", _floats(bias.data))
    table("tails", "tails_table")
    if bias := shared.get("tails_bias"):
        file.floats("tails_bias", _floats(bias.data))


def _write_matrix(file: FusedFile, name: str, weight: Weight) -> None:
    """One that is stored as [inputs, outputs]."""
    (rows, columns), (kind, _), values = weight.shape, _KINDS[weight.data.dtype], _read(weight.data)
    if kind == Kind.INT4:
        assert weight.scales is not None
        scales = _floats(weight.scales)
        file.matrix(name, kind, (rows, columns), [int4_strips(values, scales)])
        by_block = values.reshape(len(scales), -1, columns).sum(1, dtype=np.float64)
        file.floats(f"{name}_sums", (by_block * scales).sum(0))
        return
    file.matrix(name, kind, (rows, columns), [strips_of(values, kind)])
    if weight.scales is not None:
        _write_scales(file, name, weight.scales, values.sum(0, dtype=np.int64))


def _write_table(file: FusedFile, name: str, weight: Weight) -> None:
    """One that is stored as [outputs, inputs]. A vocabulary may be huge, so it goes in pieces."""
    (columns, rows), (kind, _), sums = weight.shape, _KINDS[weight.data.dtype], []

    def pieces() -> Iterator[NDArray[Any]]:
        for start in range(0, columns, _IDS_AT_ONCE):
            values = _read(weight.data, range(start, min(start + _IDS_AT_ONCE, columns)))
            if weight.scales is not None:
                sums.append(values.sum(1, dtype=np.int64))
            yield strips_of(values.T, kind)

    file.matrix(name, kind, (rows, columns), pieces())
    if weight.scales is not None:
        _write_scales(file, name, weight.scales, np.concatenate(sums))


def _write_scales(file: FusedFile, name: str, stored: ir.TensorProtocol, sums: Any) -> None:
    scales = _floats(stored)
    file.floats(f"{name}_scales", scales)
    file.floats(f"{name}_sums", sums * scales)


def _read(tensor: ir.TensorProtocol, rows: range | None = None) -> NDArray[Any]:
    """Read, not mapped, so that export doesn't end up holding the whole file."""
    assert isinstance(tensor, ir.ExternalTensor)
    (kind, dtype), (height, *rest) = _KINDS[tensor.dtype], tensor.shape.numpy()
    rows, per_row, start = rows or range(height), math.prod(rest), tensor.offset or 0
    if kind == Kind.INT4:
        packed = np.fromfile(tensor.path, np.int8, height * per_row // 2, offset=start)
        return (np.stack([packed << 4, packed], axis=-1) >> 4).reshape(height, *rest)
    start += rows.start * per_row * np.dtype(dtype).itemsize
    return np.fromfile(tensor.path, dtype, len(rows) * per_row, offset=start).reshape(-1, *rest)


def _floats(tensor: ir.TensorProtocol) -> NDArray[np.float32]:
    return _read(tensor).view(tensor.dtype.numpy()).astype(np.float32, copy=False)
