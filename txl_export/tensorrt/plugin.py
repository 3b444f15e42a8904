"""The plugin as a Python `IPluginV3`. Its compiled kernels are serialized into the engine."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from txl_export.backends.cuda.kernels.binary import Program
from txl_export.backends.cuda.launcher import Launcher
from txl_export.bundle.memory import ONNX_TYPES
from txl_export.bundle.operator import ALIASES, COUNTERS, INPUTS, NAME, NAMESPACE, OUTPUTS, VERSION

_DTYPES = {number: name for name, number in ONNX_TYPES.items()}
_SHAPED_LIKE = [INPUTS.index(ALIASES.get(output, "query")) for output in OUTPUTS]


@functools.cache
def register(trt: Any) -> Any:
    """Call this with the `tensorrt` or `tensorrt_rtx` module before parsing or deserializing.

    The classes derive from that module's, so they can only be defined here. The registry doesn't
    own the creators; the cache keeps them alive.
    """

    class Plugin(
        trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime
    ):
        def __init__(self, packed: bytes, in_place: bool = True) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_namespace, self.plugin_name, self.plugin_version = NAMESPACE, NAME, VERSION
            self.num_outputs = len(OUTPUTS)
            self.packed, self.program = packed, _unpacked(packed)
            self._in_place = in_place
            self._operands = INPUTS + OUTPUTS

        def get_capability_interface(self, capability: Any) -> Plugin:
            return self

        def clone(self) -> Plugin:
            return Plugin(self.packed, self._in_place)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[index] for index in _SHAPED_LIKE]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[index]) for index in _SHAPED_LIKE]

        def supports_format_combination(self, position: int, tensors: Any, n_inputs: int) -> bool:
            counter = self._operands[position] in COUNTERS
            dtype = "int64" if counter else _DTYPES[self.program.element_type]
            tensor = tensors[position].desc
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type == getattr(trt, dtype)

        def get_aliased_input(self, output: int) -> int:
            return _SHAPED_LIKE[output] if self._in_place and OUTPUTS[output] in ALIASES else -1

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return self.program.schedule.workspace_bytes

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """The kernels serve every batch and length."""

        def set_tactic(self, tactic: int) -> None:
            """There is one tactic: the schedule chooses the kernel from the shapes."""

        def get_fields_to_serialize(self) -> Any:
            # TensorRT reads these after this method returns, and the fields don't own their data.
            self._field = trt.PluginField("program", self.packed, trt.PluginFieldType.UNKNOWN)
            self._fields = trt.PluginFieldCollection([self._field])
            return self._fields

        def attach_to_context(self, context: Any) -> Plugin:
            return self.clone()

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            """TensorRT calls this before the first `enqueue`, which then has nothing to load."""
            self._launcher = _launcher(self.packed)

        def enqueue(
            self, input_descs: Any, output_descs: Any, inputs: list[int], outputs: list[int],
            workspace: int, stream: int,
        ) -> None:  # fmt: skip
            pointers = dict(zip(self._operands, [*inputs, *outputs], strict=True))
            query, ring = input_descs[0].dims, input_descs[INPUTS.index("key_ring")].dims
            self._launcher.enqueue(pointers, query[0], query[1], ring[0], workspace, stream)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.plugin_namespace, self.name, self.plugin_version = NAMESPACE, NAME, VERSION
            self._each = [
                trt.PluginField("program", np.array([], np.int8), trt.PluginFieldType.INT8),
                trt.PluginField("in_place", np.array([], np.int64), trt.PluginFieldType.INT64),
            ]
            self._fields = trt.PluginFieldCollection(self._each)
            self.field_names = self._fields

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
            """From a node's attributes while building, and from the serialized fields later."""
            given = {field.name: field.data for field in fields}
            return Plugin(given["program"].tobytes(), bool(given.get("in_place", [1])[0]))

    creator = Creator()
    trt.get_plugin_registry().register_creator(creator, NAMESPACE)
    return creator


_unpacked = functools.cache(Program.unpack)


@functools.cache
def _launcher(packed: bytes) -> Launcher:
    return Launcher(_unpacked(packed))
