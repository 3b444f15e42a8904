"""TensorFlow's `checkpoint` file, which names the latest in a folder."""

import json
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.descriptor_pool import DescriptorPool

NAME = "checkpoint"

_MAX_BYTES = 2**20


def latest_index(folder: Path) -> Path | None:
    """None if the folder has no such file, or doesn't hold the checkpoint that it names."""
    path = folder / NAME
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return None
    data, state = path.read_bytes(), _state_class()()
    try:
        text_format.Merge(data.decode(json.detect_encoding(data)), state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError):
        return None
    # The path is from the machine that trained it, so only its last part counts.
    name = f"{PureWindowsPath(state.model_checkpoint_path).name}.index"
    return next((entry for entry in folder.iterdir() if entry.name == name), None)


@cache
def _state_class() -> Any:
    schema = """name: "state.proto" message_type {
        name: "CheckpointState"
        field { name: "model_checkpoint_path" number: 1 type: TYPE_STRING }
    }"""
    pool = DescriptorPool()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("CheckpointState"))
