"""Loads a graph that we didn't write, walks it, and runs all or part of it in ONNX Runtime."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from txl_export.errors import InputError
from txl_export.machine.onnx_runtime import FATAL_ONLY, load_onnxruntime

Array = NDArray[Any]
Inputs = dict[str, Array]
Trace = dict[ir.Value, Array]  # the values that some tensors took in one run of the model

SHAPE_OPS = ("Shape", "Size")


class NotFusable(Exception):
    """It looks like Transformer-XL's attention, and the message says why it is left alone."""


def load_model(path: Path) -> ir.Model:
    """Returns the model, whose external weights stay on disk."""
    damaged = InputError(f"{path} is not an ONNX model, or is truncated; export it again")
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    except Exception as error:  # protobuf and onnx_ir each have their own
        raise damaged from error
    if not model.graph.outputs or "" not in model.opset_imports:
        raise damaged
    return model


def read_sample(path: Path, model: ir.Model) -> Inputs:
    """Returns an array for each of the model's inputs, checked against its type and shape."""
    wanted = {str(x.name): x for x in model.graph.inputs if not x.is_initializer()}
    remedy = f"write it with numpy.savez(FILE, {', '.join(f'{name}=...' for name in wanted)})"
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            sample = {name: np.asarray(file[name]) for name in file}
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}; {remedy}") from error
    except Exception as error:  # zip, zlib and NumPy's header parser each have their own
        raise InputError(f"{path} is not an intact .npz file ({error}); {remedy}") from error
    if sample.keys() != wanted.keys():
        raise InputError(
            f"{path} holds {list(sample)}, and the model takes {list(wanted)}; {remedy}"
        )
    for name, value in wanted.items():
        array = sample[name]
        dtype = value.dtype.numpy() if value.dtype else array.dtype
        shape = value.shape or array.shape
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(isinstance(n, int) and n != m for n, m in sizes):
            raise InputError(f"{path}: {name} has shape {list(array.shape)}; give {shape}")
        converts = array.dtype.kind in "biuf" and (
            dtype.kind == "f" or np.array_equal(array, array.astype(dtype))
        )
        if not converts:
            raise InputError(f"{path}: {name} holds {array.dtype}; give {dtype}")
        sample[name] = array.astype(dtype, copy=False)
    return sample


def open_graph(graph: Path | bytes, threads: int = 0, weights: Path | None = None) -> Any:
    """Returns a CPU session. `weights` is the folder of external data, for a graph given as bytes."""
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, threads
    # Another session may run next, and needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime 1.32 crashes on some fp16 graphs when it optimizes them for a second time.
    options.add_session_config_entry("session.graph_optimizations_loop_level", "0")
    if weights:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(weights))
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def reason_of(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Returns its inputs, and the outer values that its branches or its loop read."""
    found = [value for value in node.inputs if value is not None]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            found += [x for inner in graph for x in inputs_of(inner) if x.graph is not graph]
    return found


def ancestors(values: Iterable[ir.Value], enters: Callable[[ir.Value], bool]) -> list[ir.Value]:
    """Returns these values and those that they come from, nearest first, as far as `enters` says."""
    found = list(dict.fromkeys(values))
    known = set(found)
    for value in found:
        if (node := value.producer()) is not None and enters(value):
            new = [x for x in dict.fromkeys(inputs_of(node)) if x not in known]
            found += new
            known.update(new)
    return found


def made_by(value: ir.Value, op_types: Collection[str]) -> bool:
    return (node := value.producer()) is not None and node.op_type in op_types


def sources(values: Iterable[ir.Value], cuts: Collection[ir.Value] = ()) -> list[ir.Value]:
    """Returns the tensors whose elements reach these values, short of the cuts."""
    found = ancestors(values, lambda x: x not in cuts and not made_by(x, SHAPE_OPS))
    return [value for value in found if value not in cuts]


def depends_on_data(values: Iterable[ir.Value], cuts: Collection[ir.Value] = ()) -> bool:
    """Whether they depend on more of the inputs than their shapes, other than through the cuts."""
    return any(x.is_graph_input() and not x.is_initializer() for x in sources(values, cuts))


def constant_of(value: ir.Value) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


class Region:
    """The part of a graph from some tensors to others, which can be run on chosen numbers."""

    def __init__(
        self, model: ir.Model, outputs: list[ir.Value], inputs: Collection[ir.Value], trace: Trace
    ) -> None:
        def is_given(x: ir.Value) -> bool:
            is_known = x.is_graph_input() or made_by(x, SHAPE_OPS)
            return x in inputs or (is_known and x in trace)

        values = ancestors(outputs, lambda x: not is_given(x))
        self._inputs = [value for value in values if is_given(value)]
        inner = [value for value in values if not is_given(value)]
        helper, nodes = onnx.helper, dict.fromkeys(filter(None, (x.producer() for x in inner)))
        types = {str(x.name): helper.np_dtype_to_tensor_dtype(trace[x].dtype) for x in self._inputs}
        graph = helper.make_graph(
            [ir.to_proto(node) for node in nodes],  # ONNX Runtime puts them in order
            "region",
            [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()],
            [helper.make_empty_tensor_value_info(str(value.name)) for value in outputs],
            [
                onnx.numpy_helper.from_array(x.const_value.numpy(), x.name)
                for x in inner
                if x.is_initializer() and x.const_value is not None
            ],
        )
        proto = helper.make_model(
            graph,
            ir_version=model.ir_version,
            opset_imports=[helper.make_opsetid(*each) for each in model.opset_imports.items()],
            functions=[ir.to_proto(function) for function in model.functions.values()],
        )
        with _refused_on_failure():
            self._session = open_graph(proto.SerializeToString(), threads=1)

    def __call__(self, trace: Trace, given: Mapping[ir.Value, Array]) -> list[Array]:
        """Returns its outputs. An input that isn't given has the value that it had in the trace."""
        feed = {
            x.name: np.asarray(given.get(x, trace[x]), trace[x].dtype, order="C")
            for x in self._inputs
        }
        with _refused_on_failure():
            return self._session.run(None, feed)


@contextmanager
def _refused_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
        raise NotFusable(f"it can't be run by itself ({reason_of(error)})") from error
