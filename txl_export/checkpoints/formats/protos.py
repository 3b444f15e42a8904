"""Protocol buffers by field number, which needs no schema."""

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

Message = defaultdict[int, list[Any]]


def parse(data: bytes) -> Message:
    message: Message = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(data)):
        message[field.field_number].append(field.data)
    return message


def number(message: Message, field: int, default: int = 0) -> int:
    value = (message[field] or [default])[-1]
    if not isinstance(value, int):
        raise TypeError(field)
    return value
