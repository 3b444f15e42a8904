"""What the user's own code gave for some inputs, and the .npz file that holds it."""

import difflib
import math
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends import Backend
from txl_export.backends.validation import check_embeddings, check_ids, check_token_types
from txl_export.bundle import Contract
from txl_export.bundle.contract import ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.storage import Location
from txl_export.streams.inputs import naming
from txl_export.streams.segments import Row, read_segment

Arrays = dict[str, NDArray[Any]]

_REMEDY = "write it with numpy.savez(FILE, ids=..., nll=..., segment_len=...)"
_MAX_POSITIONS = 2**20
_KEYS = ("ids", "inputs", "nll", "outputs", "segment_len", "token_types", "tolerance")
_TRANSFORMERS_NAMES = {INPUT_IDS: "ids", TOKEN_TYPE_IDS: "token_types"}
_TRANSFORMERS_NAMES |= {"logits": "outputs", "last_hidden_state": "outputs"}


@dataclass(frozen=True)
class OwnOutputs:
    """Each row is a stream of its own, from a fresh memory."""

    name: str  # for reports
    inputs: NDArray[Any]  # ids [rows, n], or vectors [rows, n, width]
    targets: Ints | None  # [rows, n], if the values are their losses
    values: Floats  # [rows, n, width]; the width of losses is 1
    known: NDArray[np.bool_]  # which of the values were given
    segment_len: int
    token_types: Ints | None = None
    tolerance: float | None = None  # for code that is less exact than fp32
    lengths: Ints | None = None  # each row's, if padding follows it

    @property
    def length(self) -> int:
        return self.values.shape[1]

    @property
    def scale(self) -> float:
        """Losses are compared in nats. Large outputs round more, so theirs is their RMS."""
        if self.targets is not None:
            return 1.0
        return max(1.0, float(np.sqrt(np.square(self.values[self.known], dtype=np.float64).mean())))

    def segments(self, backend: Backend, index: int) -> Iterator[tuple[slice, Floats]]:
        """Yields what the backend gives for a row, a segment at a time."""
        length = self.length if self.lengths is None else self.lengths[index]
        arrays = self.inputs, self.targets, self.token_types
        inputs, targets, types = (None if a is None else a[index, :length] for a in arrays)
        row, want = Row(inputs, targets, types), backend.contract.output
        while row.left:
            start = row.read
            read_segment(backend.pool, [row], self.segment_len, want if targets is None else "nll")
            yield slice(start, row.read), row.parts.pop().reshape(row.read - start, -1)

    def run(self, backend: Backend) -> Floats:
        got = np.zeros_like(self.values)
        for row in range(len(got)):
            for span, values in self.segments(backend, row):
                got[row, span] = values
        return got

    @np.errstate(all="ignore")
    def errors(self, got: Floats, at: Any = ...) -> Floats:
        """Returns absolute errors, with 0 where no value was given. NaN counts as infinite."""
        errors = np.nan_to_num(np.abs(got - self.values[at]), nan=np.inf, posinf=np.inf)
        return np.where(self.known[at], errors, np.float32(0))


def read_against(path: Location, contract: Contract) -> OwnOutputs:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_fits(f"reading {path}", 4 * unpacked, "record fewer tokens")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: np.asarray(array) for name, array in file.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}; check the path") from error
    except Exception as error:  # zip, zlib and NumPy's header parser each have their own
        problem = f"{path} is not an intact .npz file of numbers ({error})"
        raise InputError(f"{problem}; {_REMEDY}") from error
    with naming(os.fspath(path)):
        return _interpret(os.fspath(path), arrays, contract)


def _interpret(name: str, arrays: Arrays, contract: Contract) -> OwnOutputs:
    heads = contract.config.named_outputs
    arrays = {k if k in heads else _TRANSFORMERS_NAMES.get(k, k): v for k, v in arrays.items()}
    inputs = _inputs(arrays, contract)
    if contract.tokenizer_inputs:  # transformers reads a batch as one segment
        arrays.setdefault("segment_len", np.array(inputs.shape[1]))
    given = _scalar(arrays, "segment_len")
    segment_len = int(given) if given == int(given) else given
    segment_len = limits.check_range("segment_len", segment_len, 1, limits.MAX_SEGMENT_LEN)
    starts, lengths = _real_tokens(arrays, inputs.shape[:2])
    targets = types = tolerance = None
    if "token_types" in arrays:
        types = check_token_types(contract, np.atleast_2d(arrays["token_types"]), inputs.shape[:2])
    predicts = (contract.input, contract.output) == ("tokens", "log_probs")
    if predicts and ("nll" in arrays or "outputs" not in arrays):
        values, targets, lengths = _losses(arrays, inputs.shape), inputs[:, 1:], lengths - 1
        known = np.ones(values.shape, bool)
    else:
        values, known = _outputs(arrays, inputs, starts + lengths - 1, contract)
    if "tolerance" in arrays and (tolerance := _scalar(arrays, "tolerance")) <= 0:
        raise InputError(f"its tolerance is {tolerance}; give a positive number")
    for key in arrays.keys() - {*_KEYS, ATTENTION_MASK, *heads}:
        if meant := difflib.get_close_matches(key, (*_KEYS, ATTENTION_MASK), 1, 0.8):
            raise InputError(f"nothing would read its {key!r}; name it {meant[0]!r}, or remove it")
    steps = np.arange(length := values.shape[1])

    def moved(array: Any) -> Any:
        """Puts each row's padding last."""
        places = np.arange(len(starts))[:, None], (starts[:, None] + steps) % length
        return None if array is None else array[places]

    known = moved(known) & (steps < lengths[:, None])[..., None]
    rest = min(segment_len, length), moved(types), tolerance, lengths
    return OwnOutputs(name, moved(inputs), moved(targets), moved(values), known, *rest)


def _real_tokens(arrays: Arrays, shape: tuple[int, ...]) -> tuple[Ints, Ints]:
    """Returns where each row's tokens start, and how many it has."""
    mask = np.atleast_2d(arrays.get(ATTENTION_MASK, np.ones(shape))) == 1
    if mask.shape != shape:
        raise InputError(f"{ATTENTION_MASK} has shape {list(mask.shape)}; give {list(shape)}")
    starts, lengths = mask.argmax(1), mask.sum(1)
    if (starts + lengths + mask[:, ::-1].argmax(1) != shape[1]).any():
        raise InputError(f"{ATTENTION_MASK} has a gap or an empty row; pad each row at its ends")
    return starts, lengths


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
    limits.check_range("the number of ids in a row", n, 2, _MAX_POSITIONS)
    if np.atleast_2d(nll).shape != (rows, n - 1):
        wanted = f"{[rows, n - 1]}: the loss of each token after the first, with no mean taken"
        raise InputError(f"nll has shape {list(nll.shape)}; give {wanted}")
    return np.atleast_2d(nll).astype(np.float32)[..., None]


def _outputs(
    arrays: Arrays, inputs: NDArray[Any], last: Ints, contract: Contract
) -> tuple[Floats, NDArray[np.bool_]]:
    """They come as `outputs` or under each head's name, for every token or for each row's last."""
    rows, n, width = *inputs.shape[:2], contract.output_width
    heads = {key: span for key, span in contract.config.named_outputs.items() if key in arrays}
    limits.check_fits("holding its outputs", 16 * rows * n * width, "record fewer positions")
    values, known = np.zeros((rows, n, width), np.float32), np.zeros((rows, n, width), bool)
    for key, columns in (heads or {"outputs": slice(0, width)}).items():
        given, size = _numbers(arrays, key), columns.stop - columns.start
        for positions, count in (np.s_[:, :], n), ((np.arange(rows)[:, None], last[:, None]), 1):
            if given.squeeze().shape == tuple(axis for axis in (rows, count, size) if axis != 1):
                values[(*positions, columns)] = given.reshape(rows, count, size)
                known[(*positions, columns)] = True
                break
        else:
            wanted = f"{[rows, n, size]}, or {[rows, size]} for each row's last position"
            raise InputError(f"{key} has shape {list(given.shape)}; give {wanted}")
    return values, known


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
