"""NumPy's arrays and scalars, from the records that a pickle leaves of them."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from txl_export.checkpoints.formats.pickles import LongString, Record
from txl_export.checkpoints.formats.stored import is_count

_NUMBERS = re.compile(r"b1|[iu][1248]|f[248]")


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


def array_of(value: object) -> NDArray[Any] | None:
    """A small array or a scalar, if that is what `value` stands for."""
    array = pickled_array(value)
    return array.values(array.data) if array and isinstance(array.data, bytes) else None


def python_value(value: Any) -> Any:
    """NumPy's numbers as Python's, and any other value as it is."""
    array = array_of(value)
    return value if array is None else array.tolist()
