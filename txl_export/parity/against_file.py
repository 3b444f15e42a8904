"""Reads the .npz file that --against names."""

from __future__ import annotations

import math
import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends.validation import check_embeddings, check_ids, check_token_types
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats
from txl_export.errors import InputError
from txl_export.parity.against import OwnOutputs

Arrays = dict[str, NDArray[Any]]

_REMEDY = "write it with numpy.savez(FILE, ids=..., nll=..., segment_len=...)"
_MAX_POSITIONS = 2**20


def read_against(path: str | os.PathLike[str], contract: Contract) -> OwnOutputs:
    arrays = _read_arrays(Path(path))
    try:
        return _interpret(os.fspath(path), arrays, contract)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read_arrays(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_fits(f"reading {path}", 4 * unpacked, "record fewer tokens")
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}; check the path") from error
    except Exception as error:  # zip, zlib and NumPy's header parser each have their own
        raise InputError(
            f"{path} is not a whole .npz file of numbers ({error}); {_REMEDY}"
        ) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is a zip file, but not NumPy's; {_REMEDY}")
    return arrays


def _interpret(name: str, arrays: Arrays, contract: Contract) -> OwnOutputs:
    segment_len = _scalar(arrays, "segment_len")
    if not float(segment_len).is_integer():
        raise InputError(f"segment_len is {segment_len}; give a whole number")
    segment_len = limits.check_range("segment_len", int(segment_len), 1, limits.MAX_SEGMENT_LEN)
    inputs = _inputs(arrays, contract)
    predicts = (contract.input, contract.output) == ("tokens", "log_probs")
    if predicts and ("nll" in arrays or "outputs" not in arrays):
        own = OwnOutputs.of_losses(name, inputs, _losses(arrays, inputs.shape), segment_len)
    else:
        own = OwnOutputs(name, inputs, None, *_outputs(arrays, inputs, contract), segment_len)
    types, tolerance = arrays.get("token_types"), None
    if types is not None:
        types = check_token_types(contract, np.atleast_2d(types), inputs.shape[:2])[:, : own.length]
    if "tolerance" in arrays and not 0 < (tolerance := _scalar(arrays, "tolerance")) < math.inf:
        raise InputError(f"its tolerance is {tolerance}; give a positive number")
    return replace(
        own, segment_len=min(segment_len, own.length), token_types=types, tolerance=tolerance
    )


def _inputs(arrays: Arrays, contract: Contract) -> NDArray[Any]:
    inputs: NDArray[Any]
    if contract.input == "tokens":
        key, axes = "inputs" if "inputs" in arrays and "ids" not in arrays else "ids", 1
        inputs = check_ids(_numbers(arrays, key), contract.config.vocab_size)
    else:
        key, axes = "inputs", 2
        inputs = check_embeddings(_numbers(arrays, key), contract.input_width)
    if inputs.ndim not in (axes, axes + 1) or not inputs.size:
        wanted = "[n] or [rows, n]" if axes == 1 else "[n, width] or [rows, n, width]"
        raise InputError(f"{key} has shape {list(inputs.shape)}; give {wanted}")
    inputs = inputs[None] if inputs.ndim == axes else inputs
    limits.check_range("the number of positions", math.prod(inputs.shape[:2]), 1, _MAX_POSITIONS)
    return inputs


def _losses(arrays: Arrays, shape: tuple[int, ...]) -> Floats:
    nll, (rows, n) = _numbers(arrays, "nll"), shape
    if n < 2:
        raise InputError("each row of ids has only 1 token; give [rows, n], with n at least 2")
    if np.atleast_2d(nll).shape != (rows, n - 1):
        raise InputError(
            f"nll has shape {list(nll.shape)}; give {[rows, n - 1]}: the loss of each token after "
            "the first, row by row, with no mean taken"
        )
    return np.atleast_2d(nll).astype(np.float32)


def _outputs(
    arrays: Arrays, inputs: NDArray[Any], contract: Contract
) -> tuple[Floats, NDArray[np.bool_]]:
    """All as `outputs`, or each head under its name; for every position, or for the last."""
    rows, n, width = *inputs.shape[:2], contract.output_width
    heads = {key: span for key, span in contract.config.named_outputs.items() if key in arrays}
    limits.check_fits("holding its outputs", 16 * rows * n * width, "record fewer positions")
    values, known = np.zeros((rows, n, width), np.float32), np.zeros((rows, n, width), bool)
    for key, columns in (heads or {"outputs": slice(0, width)}).items():
        given, size = _numbers(arrays, key), columns.stop - columns.start
        for positions, count in (slice(None), n), (slice(-1, None), 1):
            if _long_axes(given.shape) == _long_axes((rows, count, size)):
                values[:, positions, columns] = given.reshape(rows, count, size)
                known[:, positions, columns] = True
                break
        else:
            raise InputError(
                f"{key} has shape {list(given.shape)}; give {[rows, n, size]}, or {[rows, size]} "
                "for each row's last position"
            )
    return values, known


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _numbers(arrays: Arrays, key: str) -> NDArray[Any]:
    if key not in arrays:
        raise InputError(f"it has {list(arrays)!r:.80} but no {key!r}; give savez {key}=...")
    if arrays[key].dtype.kind not in "iuf":
        raise InputError(f"{key} holds {arrays[key].dtype}; give numbers")
    if not np.isfinite(arrays[key]).all():
        raise InputError(f"{key} holds NaN or infinity; record it again, in float32")
    return arrays[key]


def _scalar(arrays: Arrays, key: str) -> float:
    if (array := _numbers(arrays, key)).size != 1:
        raise InputError(f"{key} has shape {list(array.shape)}; give one number")
    return array.item()
