"""The plugin as a Python `IPluginV3`. Its compiled kernels are serialized into the engine."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from txl_export.plugin import binary
from txl_export.plugin.geometry import (
    ALIASES,
    COUNTERS,
    INPUTS,
    NAME,
    NAMESPACE,
    OUTPUTS,
    VERSION,
    Geometry,
)
from txl_export.plugin.launcher import Launcher
from txl_export.plugin.schedule import PLANNED, workspace_bytes

_GEOMETRY = [field.name for field in dataclasses.fields(Geometry)]
_SHAPED_LIKE = [INPUTS.index(ALIASES.get(output, "query")) for output in OUTPUTS]


@functools.cache
def register(trt: Any) -> Any:
    """Call this with the `tensorrt` or `tensorrt_rtx` module before parsing or deserializing.

    The classes derive from that module's, so they can only be defined here. The registry doesn't
    own the creator; the cache keeps it alive.
    """

    class Plugin(
        trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime
    ):
        def __init__(self, geometry: Geometry, kernels: bytes) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_namespace, self.plugin_name, self.plugin_version = NAMESPACE, NAME, VERSION
            self.num_outputs = len(OUTPUTS)
            self.geometry, self.kernels = geometry, kernels

        def get_capability_interface(self, capability: Any) -> Plugin:
            return self

        def clone(self) -> Plugin:
            return Plugin(self.geometry, self.kernels)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[index] for index in _SHAPED_LIKE]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[index]) for index in _SHAPED_LIKE]

        def supports_format_combination(self, position: int, tensors: Any, n_inputs: int) -> bool:
            dtype = "int64" if (INPUTS + OUTPUTS)[position] in COUNTERS else self.geometry.dtype
            tensor = tensors[position].desc
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type == getattr(trt, dtype)

        def get_aliased_input(self, output: int) -> int:
            return _SHAPED_LIKE[output] if OUTPUTS[output] in ALIASES else -1

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return workspace_bytes(self.geometry)

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """The kernels serve every batch and length."""

        def set_tactic(self, tactic: int) -> None:
            """There is one tactic: `schedule.plan` chooses the kernel from the shapes."""

        def get_fields_to_serialize(self) -> Any:
            # TensorRT reads these after this method returns, and the fields don't own their data.
            self._values = {k: np.array([v], np.int64) for k, v in self.geometry.to_dict().items()}
            self._fields = trt.PluginFieldCollection(
                [trt.PluginField(k, v, trt.PluginFieldType.INT64) for k, v in self._values.items()]
                + [trt.PluginField("kernels", self.kernels, trt.PluginFieldType.UNKNOWN)]
            )
            return self._fields

        def attach_to_context(self, context: Any) -> Plugin:
            return self.clone()

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            """TensorRT calls this before the first `enqueue`, which then has nothing to load."""
            self._launcher = _launcher(self.geometry, self.kernels)

        def enqueue(
            self, input_descs: Any, output_descs: Any, inputs: list[int], outputs: list[int],
            workspace: int, stream: int,
        ) -> None:  # fmt: skip
            pointers = dict(zip(INPUTS + OUTPUTS, [*inputs, *outputs], strict=True))
            query = input_descs[0].dims
            self._launcher.enqueue(pointers, query[0], query[1], workspace, stream)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.plugin_namespace, self.name, self.plugin_version = NAMESPACE, NAME, VERSION
            integer = trt.PluginFieldType.INT64
            self._fields = trt.PluginFieldCollection(
                [trt.PluginField(k, np.array([], np.int64), integer) for k in (*_GEOMETRY, "sm")]
            )
            self.field_names = self._fields

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
            """From a node's attributes while building, and from the serialized fields later."""
            given = {field.name: field.data for field in fields}
            geometry = Geometry(**{key: int(given[key][0]) for key in _GEOMETRY})
            if "kernels" in given:
                return Plugin(geometry, given["kernels"].tobytes())
            return Plugin(geometry, _compiled(geometry, int(given["sm"][0])))

    creator = Creator()
    trt.get_plugin_registry().register_creator(creator, NAMESPACE)
    return creator


@functools.cache
def _compiled(geometry: Geometry, sm: int) -> bytes:
    from txl_export.plugin.compiler import compile_kernel

    return binary.pack({variant: compile_kernel(geometry, variant, sm) for variant in PLANNED})


@functools.cache
def _launcher(geometry: Geometry, kernels: bytes) -> Launcher:
    return Launcher(geometry, binary.unpack(kernels))
