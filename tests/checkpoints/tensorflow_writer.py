"""Writes a tiny checkpoint as the authors' TensorFlow code would have saved it."""

import struct

import google_crc32c
import torch

TENSORFLOW = {"norm_eps": 1e-12, "inclusive_window": True, "zero_start": True}

_LAYER = {
    "rel_attn/r/kernel": "attention.position.weight",
    "rel_attn/o/kernel": "attention.output.weight",
    "rel_attn/LayerNorm/gamma": "norm.weight",
    "rel_attn/LayerNorm/beta": "norm.bias",
    "ff/layer_1/kernel": "feed_forward.expand.weight",
    "ff/layer_1/bias": "feed_forward.expand.bias",
    "ff/layer_2/kernel": "feed_forward.contract.weight",
    "ff/layer_2/bias": "feed_forward.contract.bias",
    "ff/LayerNorm/gamma": "feed_forward.norm.weight",
    "ff/LayerNorm/beta": "feed_forward.norm.bias",
}


def tensorflow_variables(checkpoint):
    config, weights = checkpoint.config, checkpoint.weights
    found = {
        "r_w_bias": weights["content_bias"].squeeze(0),
        "r_r_bias": weights["position_bias"].squeeze(0),
    }
    for i in range(config.n_layers):
        parts = [weights[f"layers.{i}.attention.{part}.weight"] for part in ("query", "key_value")]
        found[f"layer_{i}/rel_attn/qkv/kernel"] = torch.cat(parts).t()
        found |= {f"layer_{i}/{k}": weights[f"layers.{i}.{v}"].t() for k, v in _LAYER.items()}
    for i, projected in enumerate(config.embed_projections):
        scope = "adaptive_embed" if config.div_val == 1 else f"adaptive_embed/cutoff_{i}"
        found[f"{scope}/lookup_table"] = weights[f"embedding.tables.{i}"]
        if projected:
            found[f"{scope}/proj_W"] = weights[f"embedding.projections.{i}"].t()
    softmax = checkpoint.model().softmax
    for i, kind in enumerate(config.output_projections):
        _, bias, projection = softmax.weights_of(i)
        found[f"adaptive_softmax/cutoff_{i}/b" if config.cutoffs else "adaptive_softmax/bias"] = (
            bias
        )
        if kind == "own":
            found[f"adaptive_softmax/cutoff_{i}/proj"] = projection.t()
    if config.cutoffs:
        found["adaptive_softmax/cutoff_0/cluster_W"] = weights["softmax.cluster_weight"]
        found["adaptive_softmax/cutoff_0/cluster_b"] = weights["softmax.cluster_bias"]
    return {f"transformer/{name}": tensor for name, tensor in found.items()}


def write_bundle(prefix, variables, *, shards=1, edit_block=lambda block: block):
    data, entries = [b""] * shards, [(b"", _number(1, shards))]
    for i, (name, tensor) in enumerate(sorted(variables.items())):
        values, shard = tensor.numpy().tobytes(), i % shards
        dtype = {torch.float32: 1, torch.float64: 2, torch.int64: 9}[tensor.dtype]
        shape = b"".join(_nested(2, _number(1, size)) for size in tensor.shape)
        place = _number(3, shard) + _number(4, len(data[shard])) + _number(5, len(values))
        entry = _number(1, dtype) + _nested(2, shape) + place + b"\x35" + _crc(values)
        entries.append((name.encode(), entry))
        data[shard] += values
    table = bytearray()

    def add(block):
        handle = _varint(len(table)) + _varint(len(block))
        table.extend(block + b"\0" + _crc(block + b"\0"))
        return handle

    groups = [entries[start : start + 16] for start in range(0, len(entries), 16)]
    directory = [(group[-1][0], add(edit_block(_block(group)))) for group in groups]
    footer = (add(_block([])) + add(_block(directory))).ljust(40, b"\0")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(f"{prefix.name}.index").write_bytes(
        table + footer + bytes.fromhex("57fb808b247547db")
    )
    for shard, content in enumerate(data):
        prefix.with_name(f"{prefix.name}.data-{shard:05d}-of-{shards:05d}").write_bytes(content)
    return prefix


def _block(entries):
    block, previous = b"", b""
    for key, value in entries:
        shared = max(n for n in range(len(previous) + 1) if key.startswith(previous[:n]))
        block += b"".join(map(_varint, (shared, len(key) - shared, len(value))))
        block += key[shared:] + value
        previous = key
    return block + struct.pack("<II", 0, 1)


def _crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _varint(value // 128)


def _number(field, value):
    return _varint(field << 3) + _varint(value) if value else b""


def _nested(field, data):
    return _varint(field << 3 | 2) + _varint(len(data)) + data
