"""An ONNX file that `fuse` wrote, on its way to the builder."""

from __future__ import annotations

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import onnx_ir as ir
from google.protobuf.message import DecodeError

from txl_export.bundle.contract import BATCH, LENGTH, TensorSpec
from txl_export.bundle.operator import NAME, NAMESPACE, SAMPLE_SHAPES, AttentionSpec
from txl_export.errors import InputError
from txl_export.tensorrt.lowering import plugin_attributes
from txl_export.tensorrt.manifest import Shapes
from txl_export.tensorrt.profiles import BuildProfile


class FusedOnnx:
    """Its first input's first axis counts as the batch, and every other free axis as a length."""

    def __init__(self, path: Path) -> None:
        try:
            self._model = model = ir.load(path)
        except (DecodeError, OSError, ValueError) as error:
            raise InputError(f"{path} can't be read as an ONNX model; check the path") from error
        nodes = [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == (NAMESPACE, NAME)]
        if not nodes or SAMPLE_SHAPES not in model.metadata_props:
            raise InputError(
                f"{path} has no fused attention; give a bundle, or run: txl-export fuse"
            )
        self.operators = {node: _attention_of(node) for node in nodes}
        self.d_head = max(spec.d_head for spec in self.operators.values())
        dtype = self.operators[nodes[0]].dtype
        self.precision = dtype.replace("bfloat", "bf").replace("float", "fp")
        self.sample: dict[str, list[int]] = json.loads(model.metadata_props[SAMPLE_SHAPES])
        given = [value for value in model.graph.inputs if value.name in self.sample]
        self._batch = (given[0].shape or [None])[0]
        self.inputs = [self._spec(value) for value in given]
        self.outputs = [self._spec(value) for value in model.graph.outputs]

    def shapes(self, profile: BuildProfile) -> Shapes:
        """By default, lengths run from an eighth of the sample's longest to four times it."""
        axes = (zip(spec.shape, self.sample[spec.name], strict=True) for spec in self.inputs)
        lengths = [n for each in axes for axis, n in each if axis == LENGTH]
        best = profile.opt_length or max(lengths, default=1)
        most = profile.max_length or 4 * best
        least = profile.min_length or max(1, min(best, most) // 8)
        if least > most:
            raise InputError(f"min_length is {least}, over max_length of {most}; raise max_length")
        best = max(least, min(best, most))
        return Shapes(profile.opt_batch, profile.max_batch, best, most, least)

    def graph(self, sm: int) -> bytes:
        """Returns it with each operator as the plugin, and no portable body to fall back on."""
        for node, spec in self.operators.items():
            node.overload = ""
            node.attributes.clear()
            for attribute in ir.convenience.convert_attributes(plugin_attributes(spec, sm, False)):
                node.attributes.add(attribute)
        for key in [key for key in self._model.functions if key[0] == NAMESPACE]:
            del self._model.functions[key]
        return ir.to_proto(self._model).SerializeToString()

    def _spec(self, value: ir.Value) -> TensorSpec:
        free, dtype = {self._batch: BATCH}, value.dtype.numpy().name if value.dtype else ""
        axes = (n if isinstance(n, int) else free.get(n, LENGTH) for n in value.shape or ())
        return TensorSpec(str(value.name), dtype, tuple(axes))


def _attention_of(node: ir.Node) -> AttentionSpec:
    given = {field: node.attributes[field.name].value for field in fields(AttentionSpec)}
    values: Any = {k.name: bool(v) if k.type == "bool" else v for k, v in given.items()}
    return AttentionSpec(**values)
