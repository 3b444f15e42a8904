"""config.pbtxt for Triton Inference Server."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from txl_export.bundle.contract import NEW, Contract, TensorSpec
from txl_export.tensorrt.manifest import EngineManifest

# The Python form's tensors, by name: the type and the size, where -1 is any.
_INPUTS = {"text": ("string", 1), "ids": ("int64", -1), "options": ("string", 1)}
_OUTPUTS = {"nll": ("float32", -1), "generated_ids": ("int64", -1), "generated_text": ("string", 1)}
_OUTPUTS |= {"unknown_words": ("int64", 1)}
_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "int64": "INT64",
    "string": "STRING",
}
_QUEUE = {"max_queue_delay_microseconds": 200}
# The server parks a stream that finds no slot, without a word, and a refused stream keeps its slot
# until it ends or idles. With slots to spare, a stream over the cap gets the model's error instead.
_SPARE_SLOTS = 16_384
_WITHOUT_TF32 = {  # fp32 means fp32
    "execution_accelerators": {
        "gpu_execution_accelerator": {
            "name": "cuda",
            "parameters": {"key": "use_tf32", "value": "0"},
        }
    }
}


@dataclass(frozen=True)
class Batching:
    max_batch: int
    max_streams: int
    idle_seconds: int


class _Enum(str):
    """A name that is written without quotes."""


def onnx_config(name: str, contract: Contract, batching: Batching, gpu: bool, threads: int) -> str:
    return _text(
        {
            "name": name,
            "backend": "onnxruntime",
            **_stateful(contract.inputs, contract.outputs, batching),
            "instance_group": {"count": 1, "kind": _Enum("KIND_GPU" if gpu else "KIND_CPU")},
            "optimization": [_WITHOUT_TF32] if gpu else [],
            "parameters": _parameters({"intra_op_thread_count": threads} if threads else {}),
        }
    )


def engine_config(name: str, engine: EngineManifest, batching: Batching) -> str:
    # Unless they are listed, the server uses only an engine's first profile.
    profiles = [str(index) for index in range(len(engine.profiles))]
    return _text(
        {
            "name": name,
            "backend": "tensorrt",
            **_stateful(engine.inputs, engine.outputs, batching),
            "instance_group": {"count": 1, "kind": _Enum("KIND_GPU"), "profile": profiles},
        }
    )


def _stateful(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], batching: Batching
) -> dict[str, Any]:
    """The server's sequence batcher holds every input that has a `new_` output as state."""
    produced = {spec.name for spec in outputs}
    states = [spec for spec in inputs if NEW + spec.name in produced]
    sequences = _sequences(batching, batching.max_streams)
    sequences["state"] = [
        {
            "input_name": spec.name,
            "output_name": NEW + spec.name,
            **_form(spec.dtype, spec.shape[1:]),
            # Without this, a new stream would start from whatever the buffer held.
            "initial_state": {
                "name": "zeros",
                **_form(spec.dtype, spec.shape[1:]),
                "zero_data": True,
            },
        }
        for spec in states
    ]
    return {
        "max_batch_size": batching.max_batch,
        "input": [
            {"name": s.name, **_form(s.dtype, s.shape[1:])} for s in inputs if s not in states
        ],
        "output": [
            {"name": s.name, **_form(s.dtype, s.shape[1:])}
            for s in outputs
            if not s.name.startswith(NEW)
        ],
        **({"sequence_batching": sequences} if states else {"dynamic_batching": _QUEUE}),
    }


def python_config(
    name: str, backend: str, threads: int, batching: Batching, streaming: bool = False
) -> str:
    settings = {
        "backend": backend,
        "threads": threads,
        "max_streams": batching.max_streams,
        "idle_seconds": batching.idle_seconds,
    }
    return _text(
        {
            "name": name,
            "backend": "python",
            "max_batch_size": batching.max_batch,
            "input": [
                {"name": key, **_form(dtype, [size]), "allow_ragged_batch": size < 0}
                for key, (dtype, size) in _INPUTS.items()
            ],
            "output": [
                {"name": key, **_form(dtype, [size])} for key, (dtype, size) in _OUTPUTS.items()
            ],
            "sequence_batching": _sequences(batching, batching.max_streams + _SPARE_SLOTS),
            "model_transaction_policy": [{"decoupled": True}] if streaming else [],
            # The streams live in one process, so there must be just one.
            "instance_group": {"count": 1, "kind": _Enum("KIND_CPU")},
            "parameters": _parameters(settings),
        }
    )


def _parameters(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"string_value": str(value)}} for key, value in settings.items()]


def _sequences(batching: Batching, slots: int) -> dict[str, Any]:
    return {
        "max_sequence_idle_microseconds": batching.idle_seconds * 1_000_000,
        "oldest": {"max_candidate_sequences": slots, **_QUEUE},
    }


def _form(dtype: str, shape: Sequence[int | str]) -> dict[str, Any]:
    return {
        "data_type": _Enum(f"TYPE_{_TYPES[dtype]}"),
        "dims": tuple(-1 if isinstance(n, str) else n for n in shape),
    }


def _text(message: dict[str, Any], indent: str = "") -> str:
    """Protocol Buffers' text format. A list is a repeated field, and a tuple is a list of numbers."""
    lines = []
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                lines.append(f"{indent}{key} {{\n{_text(value, indent + '  ')}{indent}}}\n")
            else:
                lines.append(f"{indent}{key}: {_scalar(value)}\n")
    return "".join(lines)


def _scalar(value: Any) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    if type(value) is str:
        return json.dumps(value)  # every name is checked to be plain ASCII
    return str(value).lower() if isinstance(value, bool) else str(value)
