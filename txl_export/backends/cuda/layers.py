"""The body in PyTorch, on folded weights, with our kernel as its attention.

Products run in the weights' type. Norms, GELU, gates and the residual stream stay in fp32.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Span, Work
from txl_export.backends.cuda.kernels.jit import relative_attention
from txl_export.backends.cuda.pool import Body
from txl_export.backends.cuda.rings import Rings
from txl_export.backends.cuda.torch_device import view
from txl_export.bundle import Contract, files
from txl_export.bundle.operator import COUNTERS, Geometry
from txl_export.model import Dense
from txl_export.model.reference.blocks import ACTIVATIONS
from txl_export.tensorrt.manifest import HIDDEN

Tensors = Mapping[str, Tensor]

_MAX_BATCH = 64


class Layers(Body):
    def __init__(
        self, contract: Contract, head: DeviceHead, weights: Tensors, multiprocessors: int
    ) -> None:
        super().__init__(contract, head, _MAX_BATCH, side_by_side=False)
        self._config, self._geometry = contract.config, Geometry.of(contract)
        self._multiprocessors = multiprocessors
        self._ends = {name: weight for name, weight in weights.items() if "/" not in name}
        self._layers = [self._arranged(weights, i) for i in range(self._config.n_layers)]

    def prepare(self, batch: int, length: int, tensors: Mapping[str, Span], rings: Rings) -> Work:
        contract = self.contract
        x = {
            spec.name: view(tensors[spec.name], spec.dtype).view(spec.sized(batch, length))
            for spec in self.inputs + self.results
        }
        shape = contract.memory_shape(contract.capacity)
        memories = [view(span, contract.memory_dtype).view(-1, *shape) for span in rings.spans]
        segment, counters = x[contract.input], {name: x[name] for name in COUNTERS}

        def step() -> None:
            rows = self._first_values(segment.flatten(0, 1))
            for w, keys, values in zip(self._layers, memories[::2], memories[1::2], strict=True):
                rows = self._layer(rows, w, {**counters, "key_ring": keys, "value_ring": values})
            if self._config.final_norm:
                rows = self._norm(rows, self._ends, "final")
            rows = self._chain(rows, self._config.output_layers, "output")
            x[HIDDEN].copy_(rows.view(batch, length, -1))

        return step

    def _layer(self, x: Tensor, w: Tensors, memory: Tensors) -> Tensor:
        """x is [batch * length, d_model]. The kernel reads no padding, so that may hold anything."""
        config, dtype = self._config, w["output"].dtype
        rows = (self._norm(x, w, "attention") if config.pre_norm else x).to(dtype)
        projected = torch.baddbmm(w["project_bias"], rows.expand(3, -1, -1), w["project"])
        query, key, value = projected.view(
            3, len(memory["seen"]), -1, config.n_heads, config.d_head
        )
        operands = {"query": query, "key": key, "value": value, **memory}
        operands |= {name: w[name] for name in ("positions", "position_bias")}
        attended = relative_attention(self._geometry, operands, self._multiprocessors)
        y = attended.view(len(x), -1) @ w["output"]
        y = y + w["output_bias"] if "output_bias" in w else y
        x = self._join(x, y.relu() if config.attention_relu else y, w, "attention")

        rows = (self._norm(x, w, "feed_forward") if config.pre_norm else x).to(dtype)
        inner = ACTIVATIONS[config.activation](torch.addmm(w["expand_bias"], rows, w["expand"]))
        y = torch.addmm(w["contract_bias"], inner, w["contract"])
        return self._join(x, y.relu() if config.feed_forward_relu else y, w, "feed_forward")

    def _join(self, x: Tensor, y: Tensor, w: Tensors, name: str) -> Tensor:
        """The stream and a branch, through a sum or a gate, and then the norm if it comes last."""

        def times(rows: Tensor, matrix: str) -> Tensor:
            weight = w[f"{name}_gate_{matrix}"]
            return (rows.to(weight.dtype) @ weight).float()

        if self._config.gated:
            r, z, h = (times(y, "branch") + w[f"{name}_gate_branch_bias"]).chunk(3, dim=1)
            r_x, z_x = times(x, "stream").chunk(2, dim=1)
            h = (h + times((r + r_x).sigmoid() * x, "reset")).tanh()
            x = torch.lerp(x, h, (z + z_x).sigmoid())
        else:
            x = x + y
        return x if self._config.pre_norm else self._norm(x, w, name)

    def _norm(self, x: Tensor, w: Tensors, name: str) -> Tensor:
        scale, shift = w[f"{name}_norm_scale"], w.get(f"{name}_norm_shift")
        return F.layer_norm(x, scale.shape, scale, shift, self._config.norm_eps)

    def _first_values(self, segment: Tensor) -> Tensor:
        config, w = self._config, self._ends
        if segment.is_floating_point():
            return self._chain(segment, config.input_layers, "input")
        chosen = None
        for i, ids in enumerate(config.clusters):
            rows = F.embedding(
                segment.clamp(ids.start, ids.stop - 1) - ids.start, w[f"embed_table_{i}"]
            )
            if f"embed_projection_{i}" in w:
                rows = F.linear(rows, w[f"embed_projection_{i}"])
            chosen = (
                rows if chosen is None else torch.where(segment[:, None] >= ids.start, rows, chosen)
            )
        assert chosen is not None
        return chosen.float() * config.d_model**0.5 if config.scale_embeddings else chosen.float()

    def _chain(self, x: Tensor, layers: list[Dense], end: str) -> Tensor:
        kept = x.shape[1] - sum(dense.side for dense in layers)
        x, skipping = x[:, :kept], x[:, kept:]
        for i, dense in enumerate(layers):
            x = torch.cat([x, skipping], dim=1) if dense.side else x
            x = torch.addmm(self._ends[f"{end}_{i}_bias"], x, self._ends[f"{end}_{i}"])
            x = ACTIVATIONS[dense.activation](x)
        return x

    def _arranged(self, weights: Tensors, layer: int) -> Tensors:
        """The kernel wants the query, key and value each contiguous, and a row for each distance."""
        scope, d_head = files.layer_scope(layer), self._config.d_head
        w = {k.removeprefix(scope): v for k, v in weights.items() if k.startswith(scope)}
        table = w["positions"][:, :, : self._geometry.clamp + 1].mT
        return w | {
            "project": w["project"].unflatten(1, (3, -1)).transpose(0, 1).contiguous(),
            "project_bias": w["project_bias"].view(3, 1, -1),
            "positions": table[..., :d_head].contiguous(),
            "position_bias": table[..., d_head].contiguous(),
        }
