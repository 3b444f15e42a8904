"""config.pbtxt for Triton Inference Server."""

import json
from typing import Any, NamedTuple

from txl_export.bundle.contract import BATCH, LENGTH, NEW, Contract, TensorSpec
from txl_export.tensorrt.manifest import EngineManifest

# The Python form's tensors: a name, a type and a size.
_INPUTS = ("text", "string", 1), ("ids", "int64", LENGTH), ("options", "string", 1)
_OUTPUTS = (
    ("nll", "float32", LENGTH),
    ("generated_ids", "int64", LENGTH),
    ("generated_text", "string", 1),
    ("unknown_words", "int64", 1),
)
_QUEUE = {"max_queue_delay_microseconds": 200}
# The server parks a stream that finds no slot, without a word, and a refused stream keeps its slot
# until it ends or idles. With slots to spare, a stream over the cap gets the model's error instead.
_SPARE_SLOTS = 16_384
_WITHOUT_TF32 = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}  # fp32 means fp32
_ENUMS = ("data_type", "kind")  # fields whose values are written without quotes


class Batching(NamedTuple):
    max_batch: int
    max_streams: int
    idle_seconds: int


def native_config(
    name: str, graph: Contract | EngineManifest, batching: Batching, gpu: bool, threads: int
) -> str:
    """The server's sequence batcher holds every input that has a `new_` output as state."""
    produced = {spec.name for spec in graph.outputs}
    states = [spec for spec in graph.inputs if NEW + spec.name in produced]
    config = _common(name, batching, {"intra_op_thread_count": threads} if threads else {})
    config["input"] = [_tensor(spec) for spec in graph.inputs if spec not in states]
    config["output"] = [_tensor(spec) for spec in graph.outputs if not spec.name.startswith(NEW)]
    config["sequence_batching"]["state"] = [
        # Without an initial state, a new stream would start from whatever the buffer held.
        {"input_name": spec.name, "output_name": NEW + spec.name, **_form(spec)}
        | {"initial_state": {"name": "zeros", **_form(spec), "zero_data": True}}
        for spec in states
    ]
    if not states:
        config |= {"sequence_batching": [], "dynamic_batching": _QUEUE}
    if isinstance(graph, EngineManifest):
        # Unless they are listed, the server uses only an engine's first profile.
        profiles = [str(index) for index in range(len(graph.profiles))]
        config["instance_group"] |= {"kind": "KIND_GPU", "profile": profiles}
        return _text({"backend": "tensorrt"} | config)
    if gpu:
        config["instance_group"]["kind"] = "KIND_GPU"
        accelerators = {"gpu_execution_accelerator": _WITHOUT_TF32}
        config["optimization"] = {"execution_accelerators": accelerators}
    return _text({"backend": "onnxruntime"} | config)


def python_config(
    name: str, backend: str, threads: int, batching: Batching, streaming: bool
) -> str:
    settings = {"backend": backend, "threads": threads, **batching._asdict()}
    config = _common(name, batching, settings, _SPARE_SLOTS)
    inputs, outputs = (
        [_tensor(TensorSpec(key, dtype, (BATCH, size))) for key, dtype, size in side]
        for side in (_INPUTS, _OUTPUTS)
    )
    config["input"] = [each | {"allow_ragged_batch": -1 in each["dims"]} for each in inputs]
    config |= {"output": outputs, "model_transaction_policy": [{"decoupled": True}] * streaming}
    return _text({"backend": "python"} | config)


def _common(
    name: str, batching: Batching, settings: dict[str, Any], spare: int = 0
) -> dict[str, Any]:
    return {
        "name": name,
        "max_batch_size": batching.max_batch,
        "sequence_batching": {
            "max_sequence_idle_microseconds": batching.idle_seconds * 1_000_000,
            "oldest": {"max_candidate_sequences": batching.max_streams + spare, **_QUEUE},
        },
        "instance_group": {"count": 1, "kind": "KIND_CPU"},  # the streams live in one process
        "parameters": [{"key": k, "value": {"string_value": str(v)}} for k, v in settings.items()],
    }


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, **_form(spec)}


def _form(spec: TensorSpec) -> dict[str, Any]:
    dtype = spec.dtype.replace("bfloat", "bf").replace("float", "fp").upper()
    dims = tuple(-1 if isinstance(size, str) else size for size in spec.shape[1:])
    return {"data_type": f"TYPE_{dtype}", "dims": dims}


def _text(message: dict[str, Any], indent: str = "") -> str:
    """Writes Protocol Buffers' text format. A list is a repeated field, and a tuple holds numbers."""
    lines = []
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                lines.append(f"{indent}{key} {{\n{_text(value, indent + '  ')}{indent}}}\n")
            else:
                lines.append(f"{indent}{key}: {value if key in _ENUMS else json.dumps(value)}\n")
    return "".join(lines)
