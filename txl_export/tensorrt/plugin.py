"""The attention operator as a TensorRT plugin, in Python and as a C++ library.

The engine carries the compiled kernels, and either form launches them.
"""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from txl_export import resources
from txl_export.backends.cuda.attention import Program
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.operator import NAME, NAMESPACE, VERSION
from txl_export.errors import InputError, UnavailableError
from txl_export.storage import Location
from txl_export.storage.atomic import new_file
from txl_export.tensorrt.libraries import OLDEST_TENSORRT
from txl_export.tensorrt.manifest import PLUGIN_LIBRARY

FLAGS = ("-std=c++17", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden")

_HEADER = "NvInferRuntime.h"
_RELEASE = "#include <NvInferVersion.h>\nNV_TENSORRT_MAJOR NV_TENSORRT_MINOR\n"
_FIRST_NOT_RTX = (5, 0)  # TensorRT-RTX counts its own releases from 1.0
_DTYPE_NAMES = {dtype.onnx: name for name, dtype in DTYPES.items()}

_run = functools.partial(subprocess.run, capture_output=True, text=True, errors="replace")
_unpacked = functools.cache(Program.unpack)  # all layers have the same program


@functools.cache
def register(trt: Any) -> Any:
    """Registers the Python plugin with the `tensorrt` or `tensorrt_rtx` module, unless it has one.

    Call it before loading an engine. The classes derive from that module's, so they can only be
    defined here. The registry doesn't own the creator; the cache keeps it alive.
    """
    registry = trt.get_plugin_registry()
    if (known := registry.get_creator(NAME, VERSION, NAMESPACE)) is not None:
        return known

    class Plugin(
        trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime
    ):
        def __init__(self, packed: bytes, in_place: bool) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_namespace, self.plugin_name, self.plugin_version = NAMESPACE, NAME, VERSION
            self.packed, self.program, self._in_place = packed, _unpacked(packed), in_place
            names = list(self.program.inputs)
            self._like = [names.index(name) for name in self.program.outputs.values()]
            self.num_outputs = len(self._like)

        def get_capability_interface(self, capability: Any) -> Plugin:
            return self

        def clone(self) -> Plugin:
            return Plugin(self.packed, self._in_place)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[index] for index in self._like]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[index]) for index in self._like]

        def supports_format_combination(self, position: int, tensors: Any, n_inputs: int) -> bool:
            index = position if position < n_inputs else self._like[position - n_inputs]
            dtype = _DTYPE_NAMES[list(self.program.inputs.values())[index]]
            tensor = tensors[position].desc
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type == getattr(trt, dtype)

        def get_aliased_input(self, output: int) -> int:
            return self._like[output] if self._in_place and output > 0 else -1

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return self.program.workspace_bytes

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """The kernels serve every shape."""

        on_shape_change = configure_plugin

        def set_tactic(self, tactic: int) -> None:
            """There is one tactic: the program chooses its kernel from the shapes."""

        def get_fields_to_serialize(self) -> Any:
            # TensorRT reads these after this method returns, and the fields don't own their data.
            self._field = trt.PluginField("program", self.packed, trt.PluginFieldType.UNKNOWN)
            self._fields = trt.PluginFieldCollection([self._field])
            return self._fields

        def attach_to_context(self, context: Any) -> Plugin:
            return self.clone()

        def enqueue(
            self,
            input_descs: Any,
            output_descs: Any,
            inputs: list[int],
            outputs: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            names = [*self.program.inputs, *self.program.outputs]
            addresses = dict(zip(names, [*inputs, *outputs], strict=True))
            shapes = dict(zip(names, (tuple(each.dims) for each in input_descs), strict=False))
            self.program.enqueue(addresses, shapes, workspace, stream)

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
            """Makes one from a node's attributes while building, and from serialized fields later."""
            given = {field.name: field.data for field in fields}
            return Plugin(given["program"].tobytes(), bool(given.get("in_place", [1])[0]))

    creator = Creator()
    registry.register_creator(creator, NAMESPACE)
    return creator


def load_plugin_library(trt: Any, path: Path) -> None:
    """Registers the C++ plugin with the `tensorrt` or `tensorrt_rtx` module."""
    if not path.is_file():
        raise InputError(f"there is no plugin library at {path}; make one with: txl-export plugin")
    registry = trt.get_plugin_registry()
    registry.load_library(str(path.resolve()))
    if registry.get_creator(NAME, VERSION, NAMESPACE) is None:
        raise UnavailableError(
            f"TensorRT {trt.__version__} can't load {path} as this release's plugin; "
            "compile it on this machine, with: txl-export plugin"
        )


def compile_plugin_library(
    output: Location = PLUGIN_LIBRARY, include: Location | None = None
) -> dict[str, Any]:
    """Compiles the C++ plugin, and returns its `path` and the release of its `tensorrt_headers`.

    `include` holds TensorRT's headers, or is its SDK. By default the compiler finds them.
    """
    if sys.platform != "linux":
        raise UnavailableError("the plugin library is for Linux; use the Python plugin")
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise UnavailableError(f"there is no C++ compiler {command[0]!r}; install g++, or set CXX")
    command += ["-I", str(resources.PLUGIN_SOURCE / "include")]
    if include is not None:
        folder = Path(include) if Path(include, _HEADER).is_file() else Path(include, "include")
        if not (folder / _HEADER).is_file():
            raise InputError(
                f"{include} has no {_HEADER}; give the include folder of TensorRT's SDK"
            )
        command += ["-isystem", str(folder.absolute())]
    release = _release_of_headers(command)
    sources = sorted(map(str, resources.PLUGIN_SOURCE.glob("*.cc")))
    # The linker seeks in its output, and can't say that a disk is full as we do.
    with new_file(Path(output)) as draft, tempfile.TemporaryDirectory() as scratch:
        linked = Path(scratch, PLUGIN_LIBRARY)
        ended = _run([*command, *FLAGS, "-shared", *sources, "-ldl", "-o", str(linked)])
        if ended.returncode:
            lines = ended.stderr.strip().splitlines() or [f"status {ended.returncode}"]
            first = next((line for line in lines if "error" in line), lines[-1])
            raise UnavailableError(
                f"{command[0]} can't compile the plugin against TensorRT {release} ({first[:300]}); "
                "set CXX to a C++17 compiler"
            )
        draft.write_bytes(linked.read_bytes())
    return {"path": str(output), "tensorrt_headers": release}


def _release_of_headers(compiler: list[str]) -> str:
    ended = _run([*compiler, "-E", "-P", "-x", "c++", "-"], input=_RELEASE)
    numbers = ended.stdout.split()[-2:]
    if ended.returncode or not numbers or not all(map(str.isdigit, numbers)):
        raise UnavailableError(
            "the compiler finds no TensorRT headers, and pip's packages have none; "
            "install libnvinfer-headers-dev, or give --include with TensorRT's SDK"
        )
    release = ".".join(numbers)
    if _FIRST_NOT_RTX <= tuple(map(int, numbers)) < OLDEST_TENSORRT:
        raise UnavailableError(f"these headers are TensorRT {release}'s; use 10.3 or later")
    return release
