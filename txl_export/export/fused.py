"""Writes fused.bin: the graphs' rounded weights, packed as the fused backend's products read them.

It is a safetensors file. Its metadata holds the model's sizes, and for a tied tensor the name that
it is stored under. A matrix's layout is in `backends/cpu/kernels/kernels.h`. It is the same for
every instruction set, so the library maps the file as it lies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.bundle import Contract, files
from txl_export.bundle.tensorfile import write_tensors
from txl_export.bundle.weights import Weight, Weights
from txl_export.bundle.window import Window

Tensors = Iterator[tuple[str, NDArray[Any]]]

VERSION = 2
_STRIP = 64
_IDS_AT_ONCE = 128 * _STRIP
# The library's `Format` of the smallest memory that costs next to nothing: see docs/precision.md.
_DEFAULT_MEMORY = {"fp32": 0, "fp16": 1, "bf16": 2, "int8": 5, "int4": 5}
_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "tanh")
_SIZES = ("n_layers", "d_model", "d_inner", "n_heads", "d_head", "mem_len", "segment_len")
_SWITCHES = ("pre_norm", "gated", "zero_start", "bidirectional")


def write_fused(contract: Contract, weights: Weights, state_id: str, path: Path) -> None:
    metadata = {"version": VERSION, "model": state_id, **_sizes(contract)}

    def tensors() -> Tensors:
        config = contract.config
        yield _floats("norm_eps", config.norm_eps)
        yield _floats("embedding_scale", config.d_model**0.5 if config.scale_embeddings else 1)
        for index, layer in enumerate(weights.layers):
            yield from _layer(contract, layer, files.layer_scope(index))
        yield from _ends(contract, weights.shared)
        yield from _vocabulary(contract, weights.shared, metadata)

    write_tensors(path, tensors(), metadata)


def _sizes(contract: Contract) -> dict[str, int]:
    config, window = contract.config, Window.of(contract)
    sizes = {name: int(getattr(config, name)) for name in (*_SIZES, *_SWITCHES)} | {
        "max_segment_len": contract.max_segment_len,
        "furthest": window.furthest,
        "clamp": window.clamp,
        "ahead": window.ahead,
        "memory_format": _DEFAULT_MEMORY[contract.precision],
        "activation": _ACTIVATIONS.index(config.activation),
        "input_width": 0 if contract.input == "tokens" else contract.input_width,
        "side_inputs": config.side_inputs,
        "n_clusters": len(config.clusters),
        "has_head": int(contract.output == "log_probs"),
    }
    for scope in map(files.layer_scope, range(config.n_layers)):
        sizes[f"{scope}attention_activation"] = int(config.attention_relu)
        sizes[f"{scope}feed_forward_activation"] = int(config.feed_forward_relu)
    for end, chain in ("input", config.input_layers), ("output", config.output_layers):
        sizes[f"n_{end}s"] = len(chain)
        for i, dense in enumerate(chain):
            sizes[f"{end}_{i}/width"] = dense.outputs
            sizes[f"{end}_{i}/activation"] = _ACTIVATIONS.index(dense.activation)
    for i, ids in enumerate(config.clusters):
        sizes |= {f"cluster_{i}/count": len(ids), f"cluster_{i}/width": config.width_of(i)}
    return sizes


def _layer(contract: Contract, weights: Mapping[str, Weight], scope: str) -> Tensors:
    config, window = contract.config, Window.of(contract)
    for name, weight in weights.items():
        if len(weight.shape) == 1:
            yield _floats(scope + name, weight.data.read())
        elif name != "positions":
            yield from _matrix(scope + name, weight)
    table = weights["positions"].data.read()[:, : config.d_head + 1].transpose(0, 2, 1)
    later = window.clamp + 2
    falling = table[:, [*range(window.clamp, -1, -1), *range(later, later + window.ahead)]]
    yield _floats(f"{scope}positions", falling[..., :-1])
    yield _floats(f"{scope}position_bias", _padded(falling[..., -1], 1, 16))
    if config.token_types:
        yield _floats(f"{scope}type_keys", table[:, -1])


def _ends(contract: Contract, shared: Mapping[str, Weight]) -> Tensors:
    config = contract.config
    for end, chain in ("input", config.input_layers), ("output", config.output_layers):
        for i in range(len(chain)):
            yield from _matrix(f"{end}_{i}/matrix", shared[f"{end}_{i}"])
            yield _floats(f"{end}_{i}/matrix_bias", shared[f"{end}_{i}_bias"].data.read())
    for name in ("final_norm_scale", "final_norm_shift") if config.final_norm else ():
        yield _floats(name, shared[name].data.read())


def _vocabulary(contract: Contract, shared: Mapping[str, Weight], ties: dict[str, Any]) -> Tensors:
    tables, biases = {"tails": "tails_table"}, {"tails_bias": "tails_bias"}
    for i in range(len(contract.config.clusters)):
        tables[f"cluster_{i}/embedding"] = f"embed_table_{i}"
        tables[f"cluster_{i}/embedding_projection"] = f"embed_projection_{i}"
        tables[f"cluster_{i}/head"] = f"head_table_{i}"
        biases[f"cluster_{i}/head_bias"] = f"head_bias_{i}"
        if projection := shared.get(f"head_projection_{i}"):
            yield from _matrix(f"cluster_{i}/head_projection", projection)
    yield from (_floats(name, shared[b].data.read()) for name, b in biases.items() if b in shared)
    written: dict[Weight, str] = {}
    for name, weight in (
        (name, shared[table]) for name, table in tables.items() if table in shared
    ):
        if (first := written.setdefault(weight, name)) == name:
            yield from _table(name, weight)
            continue
        for suffix in ("", "_scales", "_sums") if weight.scales else ("",):
            ties[name + suffix] = first + suffix


def _matrix(name: str, weight: Weight) -> Tensors:
    """Packs one that is stored as [inputs, outputs]."""
    values = weight.data.read()
    if weight.scales is None:
        yield name, _strips(values)
    elif weight.is_int4:
        yield from _int4_matrix(name, values.view(np.int8), weight.scales.read())
    else:
        yield name, _strips(values)
        yield from _scales(name, weight.scales.read(), values.sum(0, dtype=np.int64))


def _int4_matrix(name: str, packed: NDArray[np.int8], scales: NDArray[np.float32]) -> Tensors:
    """A column's byte j holds rows j and j + 4 of a line. Each block's scales follow its lines."""
    blocks, columns = scales.shape
    values = (np.stack([packed << 4, packed], axis=-1) >> 4).reshape(-1, columns)
    nibbles = _strips(values.view(np.uint8) & 0xF, depth=8)
    lines = (nibbles[..., :4] | nibbles[..., 4:] << 4).reshape(len(nibbles), blocks, -1)
    by_block = np.ascontiguousarray(_strips(scales)[..., 0]).view(np.uint8)
    yield name, np.concatenate([lines, by_block], axis=-1)
    sums = values.reshape(blocks, -1, columns).sum(1, dtype=np.float64)
    yield _floats(f"{name}_sums", (sums * scales).sum(0))


def _table(name: str, weight: Weight) -> Tensors:
    """Packs one that is stored as [outputs, inputs]. A vocabulary may be huge, so it goes in pieces."""
    sums = []
    for start in range(0, weight.shape[0], _IDS_AT_ONCE):
        values = weight.data.read(range(start, min(start + _IDS_AT_ONCE, weight.shape[0])))
        if weight.scales:
            sums.append(values.sum(1, dtype=np.int64))
        yield name, _strips(values.T)
    if weight.scales:
        yield from _scales(name, weight.scales.read(), np.concatenate(sums))


def _scales(name: str, scales: NDArray[np.float32], sums: NDArray[np.int64]) -> Tensors:
    yield _floats(f"{name}_scales", scales)
    yield _floats(f"{name}_sums", sums * scales)


def _floats(name: str, values: ArrayLike) -> tuple[str, NDArray[np.float32]]:
    return name, _padded(np.ravel(values).astype(np.float32), 0, _STRIP)


def _strips(matrix: NDArray[Any], depth: int | None = None) -> NDArray[Any]:
    """Returns [rows, columns] as [strips, lines, 64, depth]."""
    depth = depth or {"bfloat16": 2, "int8": 4}.get(matrix.dtype.name, 1)
    padded = _padded(_padded(matrix, 0, depth), 1, _STRIP)
    return padded.reshape(-1, depth, padded.shape[1] // _STRIP, _STRIP).transpose(2, 0, 3, 1)


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    if not (missing := -array.shape[axis] % multiple):
        return array
    return np.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)])
