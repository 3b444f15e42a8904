"""Reads a pickle as inert data.

Nothing that a pickle names is imported or called. Where Python would build an object, this
interpreter writes down the request as a `Record`, so the original source isn't needed either.
"""

import codecs
import os
import pickletools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.checkpoints.formats import damaged, is_count, truncated
from txl_export.errors import InputError

MAX_STRING_BYTES = 2**20  # anything longer is a corpus or an array, and stays in the file
MAX_NAME_LENGTH = 512

_MAX_DEPTH = 8
_MAX_LIST = 16  # a longer one is data, not a tuple such as (model, optimizer)
_NUMBERS = re.compile(r"b1|[iu][1248]|f[248]")

# These would be as inert as any other name. But a file that has one was made to run code, to
# start a program or to reach a network, and its owner should hear of it.
_HOSTILE = re.compile(
    r"builtins\.(eval|exec|execfile|compile|open|__import__|breakpoint)"
    r"|(.*\.)?_?os\.(system|popen|exec\w+|\w*spawn\w*|fork\w*|kill\w*|remove\w*|unlink|rmdir)"
    r"|subprocess\.(Popen|run|call|check_\w+|get\w+)|importlib\.(import_module|__import__)"
    r"|_?(pickle|marshal)\.loads?|_?socket\.(socket|create_\w+)|urllib\.request\.url\w+"
    r"|(code|pdb|pty|runpy|shutil|timeit|webbrowser)\.[a-z_].*"
)
_OTHER_NAMES = {
    "__builtin__": "builtins",
    "commands": "subprocess",
    "copy_reg": "copyreg",
    "nt": "os",
    "posix": "os",
}
_MAPPINGS = {"collections.OrderedDict", "collections.Counter", "collections.defaultdict"}

_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_LENGTH_BYTES = {
    **dict.fromkeys(("SHORT_BINSTRING", "SHORT_BINUNICODE", "SHORT_BINBYTES"), 1),
    **dict.fromkeys(("BINSTRING", "BINUNICODE", "BINBYTES"), 4),
    **dict.fromkeys(("BINUNICODE8", "BINBYTES8", "BYTEARRAY8"), 8),
}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A class or function, or a call of one, that the pickle asked for."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] | None = None  # of a subclass of dict


@dataclass(frozen=True)
class LongString:
    """Where a string lies that was too long to read in passing."""

    start: int
    size: int


def fields_of(value: object) -> dict[Any, Any]:
    """A record's attributes and items, or a dict's items; nothing, for any other value."""
    if not isinstance(value, Record):
        return value if isinstance(value, dict) else {}
    # A class with slots has a pair of dicts for its state.
    parts = value.state if isinstance(value.state, tuple) else (value.state,)
    found = [part for part in (*parts, value.items) if isinstance(part, dict)]
    return found[0] if len(found) == 1 else {k: v for part in found for k, v in part.items()}


def is_module(value: object) -> bool:
    return isinstance(value, Record) and "_modules" in fields_of(value)


def walk(root: object) -> Iterator[tuple[str, Any]]:
    """Yields each container and object under its dotted path, shallowest first."""
    queue, seen = [("", root, 0)], {id(root)}
    for path, value, depth in queue:
        yield path, value
        if depth == _MAX_DEPTH or is_module(value):
            continue
        items = value if isinstance(value, list | tuple) and len(value) <= _MAX_LIST else ()
        for key, child in chain(enumerate(items), fields_of(value).items()):
            if not isinstance(child, Record | dict | list | tuple) or id(child) in seen:
                continue
            if not isinstance(key, str | int) or len(path) + len(str(key)) > MAX_NAME_LENGTH:
                continue
            # A tensor has no children, and tied ones are one object under several names.
            if not isinstance(child, Record) or fields_of(child):
                seen.add(id(child))
            queue.append((f"{path}{key}.", child, depth + 1))


@dataclass(frozen=True)
class PickledArray:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]
    data: bytes | LongString
    as_text: bool  # before protocol 3, bytes are saved as a Latin-1 string

    def values(self, data: bytes) -> NDArray[Any] | None:
        """None if `data`, which is `self.data` once read, doesn't fit."""
        try:
            data = data.decode().encode("latin-1") if self.as_text else data
            return np.frombuffer(data, self.dtype).reshape(self.shape, order=self.order)
        except ValueError:
            return None


def pickled_array(value: object) -> PickledArray | None:
    if not isinstance(value, Record) or not value.name.startswith("numpy."):
        return None
    shape: Any
    match value.name.rpartition(".")[2], value.args, value.state:
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            pass
        case "_frombuffer", (data, dtype, shape, order, *_), _:
            fortran = order == "F"
        case "scalar", (dtype, data), _:
            shape, fortran = (), False
        case _:
            return None
    as_text = isinstance(data, Record) and data.name == "_codecs.encode"
    if isinstance(data, Record) and data.args:
        data = data.args[0]
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogatepass" if as_text else "surrogateescape")
    if not isinstance(data, bytes | LongString) or not isinstance(shape, tuple):
        return None
    match dtype:
        case Record(args=(str(code), *_), state=(_, "<" | ">" | "|" as ends, *_)):
            if _NUMBERS.fullmatch(code) and all(map(is_count, shape)):
                return PickledArray(
                    shape, np.dtype(ends + code), "F" if fortran else "C", data, as_text
                )
    return None


def python_value(value: Any) -> Any:
    """Returns NumPy's scalars and small arrays as Python's, and any other value as it is."""
    array = pickled_array(value)
    values = array.values(array.data) if array and isinstance(array.data, bytes) else None
    return value if values is None else values.tolist()


def read_pickle(file: BinaryIO, path: Path, resolve: Callable[[Any], object] | None = None) -> Any:
    """Reads one pickle from where `file` stands. `resolve` turns persistent ids into values."""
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
            if name == "STRING":  # Python 2's, in quotation marks
                stack.append(_text(codecs.escape_decode(file.readline().strip()[1:-1])[0]))
                continue
            argument: Any = opcode.arg and opcode.arg.reader(file)
            if name in _LITERALS or name == "UNICODE":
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
                if isinstance(target := stack[-1], Record):
                    target.items = target.items or {}
                    target = target.items
                target.update(mapping)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._named(*(argument.split(" ") if argument else self._pop(2))))
            case "INST":
                stack.append(_call(self._named(*argument.split(" ")), tuple(self._pop())))
            case "OBJ":
                function, *args = self._pop()
                stack.append(_call(function, tuple(args)))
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

    def _string(self, opcode: str) -> str | bytes | LongString:
        size = int.from_bytes(self.file.read(_LENGTH_BYTES[opcode]), "little")
        if size > MAX_STRING_BYTES:
            string = LongString(self.file.tell(), size)
            # A length past the end of any file is damage, which the next opcode shows.
            self.file.seek(min(size, 2**40), os.SEEK_CUR)
            return string
        data = self.file.read(size)
        if "UNICODE" in opcode:
            return data.decode("utf-8", "surrogatepass")
        return data if "BYTE" in opcode else _text(data)

    def _named(self, module: str, attribute: str) -> Record:
        if not isinstance(module, str) or not isinstance(attribute, str):
            raise TypeError
        name = f"{_OTHER_NAMES.get(module, module)}.{attribute}"
        if _HOSTILE.fullmatch(name[:200]):
            raise InputError(
                f"{self.path} is a pickle that names {name[:80]!r}, which no checkpoint needs; "
                "nothing was run, but don't trust this file: get it from its publisher"
            )
        return Record(name)


def _text(data: bytes) -> str:
    """Python 2's strings are bytes. Those that aren't UTF-8 must stay distinct."""
    return data.decode("utf-8", "surrogateescape")


def _call(function: Record, args: tuple[Any, ...]) -> object:
    if not isinstance(args, tuple):
        raise TypeError
    if function.name == "copyreg._reconstructor":
        return Record(args[0].name, items=args[2] if isinstance(args[2], dict) else None)
    if function.name.endswith(".OptimizedModule") and args:  # torch.compile's wrapper
        return Record(function.name, state={"_modules": {"_orig_mod": args[0]}})
    if function.name not in _MAPPINGS:
        return Record(function.name, args)
    content = args[0] if args else None
    if isinstance(content, list):  # Python 2's OrderedDict
        return _mapping([part for key, value in content for part in (key, value)])
    return content if isinstance(content, dict) else {}


def _mapping(keys_and_values: list[Any]) -> dict[Any, Any]:
    keys = [key if _is_flat(key) else Record("key", (key,)) for key in keys_and_values[::2]]
    return dict(zip(keys, keys_and_values[1::2], strict=True))


def _is_flat(key: object) -> bool:
    """Sets are read as lists, which have no hash; that of nested tuples can take forever."""
    parts = key if type(key) is tuple else (key,)
    return not any(isinstance(part, tuple | list | dict) for part in parts)
