"""Reads a pickle as inert data.

Nothing that a pickle names is imported or called. Where Python would build an object, this
interpreter writes down the request as a `Record`, so the original source isn't needed either.
"""

import os
import pickletools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from txl_export import limits
from txl_export.checkpoints.formats.stored import damaged, truncated
from txl_export.errors import InputError

MAX_STRING_BYTES = 2**20  # anything longer is an encoded corpus, and is skipped unread

# Data types are all that a checkpoint needs from the standard library. Other names would be as
# inert as these, but a file that has them was made to run code, and its owner should hear of it.
_DATA_MODULES = {"argparse", "array", "collections", "copyreg", "datetime", "pathlib", "re"}
_DATA_BUILTINS = (
    *("bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "getattr", "int"),
    *("list", "long", "object", "range", "set", "slice", "str", "tuple", "unicode"),
)
_DATA_NAMES = {"_codecs.encode", "functools.partial", *(f"builtins.{n}" for n in _DATA_BUILTINS)}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "commands": "subprocess"}
_MAPPINGS = {"collections.OrderedDict", "collections.Counter", "collections.defaultdict"}

_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_LENGTH_BYTES = {
    **dict.fromkeys(("SHORT_BINSTRING", "SHORT_BINUNICODE", "SHORT_BINBYTES"), 1),
    **dict.fromkeys(("BINSTRING", "BINUNICODE", "BINBYTES"), 4),
    **dict.fromkeys(("BINUNICODE8", "BINBYTES8", "BYTEARRAY8"), 8),
}
_LITERALS = {
    "INT",
    "BININT",
    "BININT1",
    "BININT2",
    "LONG1",
    "FLOAT",
    "BINFLOAT",
    "STRING",
    "UNICODE",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A class or function, or a call of one, that the pickle asked for."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None


def fields_of(value: object) -> dict[Any, Any]:
    """A record's attributes or a dict's items; nothing, for any other value."""
    fields = value.state if isinstance(value, Record) else value
    return fields if isinstance(fields, dict) else {}


def read_pickle(file: BinaryIO, path: Path, resolve: Callable[[Any], object] | None = None) -> Any:
    """Read one pickle from where `file` stands. `resolve` turns persistent ids into values."""
    start = file.tell()
    end = file.seek(0, os.SEEK_END)
    file.seek(start)
    try:
        return _Interpreter(file, path, resolve).run()
    except InputError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        if file.tell() >= end:
            raise truncated(path) from error
        raise damaged(path, f"its pickle is malformed at byte {file.tell():,}") from error


class _Interpreter:
    def __init__(self, file: BinaryIO, path: Path, resolve: Callable[[Any], object] | None) -> None:
        self.file, self.path, self.resolve = file, path, resolve
        self.stack: list[Any] = []
        self.marks: list[int] = []

    def run(self) -> Any:
        file, stack = self.file, self.stack
        memo: dict[int, Any] = {}
        # A vocabulary is millions of these first few opcodes.
        for _ in range(limits.MAX_PICKLE_OPCODES):
            opcode = _OPCODES[file.read(1)]
            name = opcode.name
            if name in _LENGTH_BYTES:
                stack.append(self._string(name))
                continue
            argument: Any = opcode.arg and opcode.arg.reader(file)
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("LONG_BINPUT", "BINPUT", "PUT"):
                memo[argument] = stack[-1]
            elif name in ("LONG_BINGET", "BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif name == "STOP":
                return stack.pop()
            else:
                self._step(name, argument)
        raise InputError(
            f"{self.path} is over the limit of {limits.MAX_PICKLE_OPCODES:,} pickle opcodes; "
            "check that it is the right file"
        )

    def _step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self.marks.append(len(stack))
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "POP" | "POP_MARK":
                self._pop(1 if name == "POP" else None)
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(None if name == "TUPLE" else int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(self._pop())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1 if name == "APPEND" else None)
                if not isinstance(stack[-1], Record):
                    stack[-1].extend(items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_mapping(self._pop(None if name == "DICT" else 0)))
            case "SETITEM" | "SETITEMS":
                mapping = _mapping(self._pop(2 if name == "SETITEM" else None))
                if not isinstance(stack[-1], Record):
                    stack[-1].update(mapping)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._named(*(argument.split(" ") if argument else self._pop(2))))
            case "INST":
                stack.append(_call(self._named(*argument.split(" ")), tuple(self._pop())))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(_call(*self._pop(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
            case "BINPERSID" if self.resolve:
                stack.append(self.resolve(stack.pop()))
            case _:
                raise ValueError(name)

    def _pop(self, count: int | None = None) -> list[Any]:
        """The last `count` values, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError(start)
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _string(self, opcode: str) -> str | bytes | Record:
        size = int.from_bytes(self.file.read(_LENGTH_BYTES[opcode]), "little")
        if size > MAX_STRING_BYTES:
            # A length past the end of any file is damage, which the next opcode shows.
            self.file.seek(min(size, 2**40), os.SEEK_CUR)
            return Record("skipped")
        data = self.file.read(size)
        # Python 2's strings are bytes, and the corpora were UTF-8.
        return data if "BYTE" in opcode else data.decode("utf-8", "replace")

    def _named(self, module: str, attribute: str) -> Record:
        if not isinstance(module, str) or not isinstance(attribute, str):
            raise TypeError
        module = _PYTHON_2_MODULES.get(module, module)
        package, name = module.partition(".")[0], f"{module}.{attribute}"
        harmless = name in _DATA_NAMES or (package in _DATA_MODULES and "." not in attribute)
        if package in sys.stdlib_module_names and not harmless:
            shown = f"os.{attribute}" if module in ("posix", "nt") else name
            raise InputError(
                f"{self.path} is a pickle that names {shown[:80]!r}, which no checkpoint needs; "
                "nothing was run, but don't trust this file: get it from its publisher"
            )
        return Record(name)


def _call(function: Record, args: tuple[Any, ...]) -> object:
    if not isinstance(args, tuple):
        raise TypeError
    if function.name == "copyreg._reconstructor":
        return Record(args[0].name)
    if function.name not in _MAPPINGS:
        return Record(function.name, args)
    content = args[0] if args else None
    if isinstance(content, list):  # Python 2's OrderedDict
        return _mapping([part for key, value in content for part in (key, value)])
    return content if isinstance(content, dict) else {}


def _mapping(keys_and_values: list[Any]) -> dict[Any, Any]:
    keys = keys_and_values[::2]
    # Hashing nested tuples can take exponential time, or overflow the C stack.
    if any(type(key) is tuple and tuple in map(type, key) for key in keys):
        raise TypeError
    return dict(zip(keys, keys_and_values[1::2], strict=True))
