"""Checks on what is about to reach a runtime, where a bad id would read stray memory or wrap."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import MAX_SEEN, Floats, Ints, Memory
from txl_export.errors import InputError
from txl_export.limits import check_range


def check_ids(values: ArrayLike, vocab_size: int) -> Ints:
    ids = _whole_numbers(values, "ids")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        bad = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise InputError(
            f"id {bad} is outside the vocabulary; give ids from 0 to {vocab_size - 1}, "
            "made with this model's tokenizer"
        )
    return np.asarray(ids, np.int64, order="C")


def check_embeddings(values: ArrayLike, width: int) -> Floats:
    embeddings = _array(values, "embeddings")
    if embeddings.dtype.kind != "f" or embeddings.shape[-1:] != (width,):
        raise InputError(
            f"this model takes embeddings, not {embeddings.dtype} of shape {embeddings.shape}; "
            f"give floats whose last axis is {width}"
        )
    with np.errstate(over="ignore"):
        narrowed = np.ascontiguousarray(embeddings, np.float32)
    if not np.isfinite(narrowed).all():
        raise InputError(
            "the embeddings hold NaN or infinity, which would spoil the memory; remove them"
        )
    return narrowed


def check_inputs(contract: Contract, values: ArrayLike, axes: tuple[str, ...]) -> NDArray[Any]:
    """Ids with these axes, or embeddings with their width after them, as the graph wants."""
    inputs: NDArray[Any]
    if contract.input == "tokens":
        inputs = check_ids(values, contract.config.vocab_size)
    else:
        inputs, axes = check_embeddings(values, contract.input_width), (*axes, "width")
    if inputs.ndim != len(axes):
        raise InputError(
            f"the {contract.input} have shape {inputs.shape}; give [{', '.join(axes)}]"
        )
    return inputs


def check_token_types(contract: Contract, values: ArrayLike, shape: tuple[int, ...]) -> Ints:
    """One for each token. They are only compared, so any small numbers will do."""
    if not contract.config.token_types:
        raise InputError("this model has no token types; leave them out")
    types = _whole_numbers(values, "token types")
    if types.shape != shape or (types.size and not 0 <= types.min() <= types.max() < 2**31):
        raise InputError(
            f"the token types don't fit; give whole numbers from 0 up, of shape {list(shape)}"
        )
    return np.asarray(types, np.int64, order="C")


def check_memory(contract: Contract, memory: Memory) -> None:
    seen = check_range("a memory's count of tokens", memory.seen, 0, MAX_SEEN)
    count, shape = len(contract.memory_names), contract.memory_shape(contract.remembered(seen))
    if len(memory.tensors) != count or any(np.shape(t) != shape for t in memory.tensors):
        raise InputError(
            f"a memory doesn't fit this model; after {seen:,} tokens, give {count} tensors of "
            f"shape {list(shape)}, in the {contract.memory} form"
        )


def _array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(
            f"the {name} have rows of different lengths; give a rectangular array"
        ) from error


def _whole_numbers(values: ArrayLike, name: str) -> NDArray[Any]:
    if isinstance(values, bytes | bytearray):  # NumPy would read a bytearray as numbers
        raise InputError(f"the {name} are bytes, which are text; give whole numbers")
    array = _array(values, name)
    if isinstance(values, list | tuple) and array.ndim == 1:
        # NumPy would take True for 1, and turn a list with one huge integer into floats.
        for value in values:
            if isinstance(value, bool) or (isinstance(value, int) and abs(value) >= 2**63):
                raise InputError(f"the {name} include {value!r:.40}; give whole numbers in range")
    if array.size and array.dtype.kind not in "iu":
        kind = {"U": "strings", "S": "strings", "O": "of mixed types"}.get(array.dtype.kind)
        raise InputError(
            f"the {name} are {kind or array.dtype}, not integers; give whole numbers in an integer type"
        )
    return array
