"""Documents from users' files, one at a time, and results into a file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, AnyStr

import numpy as np

from txl_export import limits
from txl_export.bundle import Bundle
from txl_export.errors import InputError
from txl_export.streams import sources
from txl_export.tasks.documents import Document, Source, read_document, text_tokenizer
from txl_export.tasks.predictor import Result
from txl_export.text import HuggingFaceTokenizer

_MAPPED_BYTES = 2**24  # an array is mapped afresh this often, so that read pages don't pile up


def read_file(
    bundle: Bundle, path: str, *, lines: bool = False, jsonl: bool = False,
    field: str | None = None, pad_id: int | None = None,
) -> Iterator[Document]:  # fmt: skip
    found: Iterable[tuple[str, Source]]
    if path.lower().endswith(".npy"):
        found = _rows(bundle, path, pad_id)
    elif jsonl or field or path.lower().endswith((".jsonl", ".ndjson")):
        found = ((place, _with_field(r, field, place)) for place, r in sources.records(path))
    elif lines:
        numbered = sources.numbered_lines(path)
        found = ((place, _trimmed(bundle, line)) for place, line in numbered if line.strip())
    else:
        found = [(sources.name_of(path), _whole_text(bundle, path))]
    return (read_document(bundle, source, place) for place, source in found)


def write_lines(file: IO[str], results: Iterable[Result], *, outputs: bool) -> None:
    """Outputs are written if they are asked for, or are all that there is."""
    for result in results:
        record: dict[str, Any] = {"name": result.name, **result.labels}
        if outputs or not result.labels:
            record["outputs"] = result.outputs.tolist()
        file.write(json.dumps(record) + "\n")
        file.flush()


def write_array(file: IO[bytes], results: Iterable[Result]) -> tuple[int, ...]:
    """One row for each result. Returns the array's shape."""
    if not file.seekable():
        raise InputError("a .npy file's size is written last, so it can't be a pipe; name a file")
    count, shape = 0, tuple[int, ...]()

    def write_header() -> None:  # NumPy leaves room in it for the first axis to grow
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, *shape)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    for result in results:
        if not count:
            shape = result.outputs.shape
            write_header()
        if result.outputs.shape != shape:
            raise InputError(
                f"{result.name} has {len(result.outputs):,} positions and those before it have "
                f"{shape[0]:,}, so they make no array; choose a --pooling, or write JSON Lines"
            )
        file.write(result.outputs.astype("<f4").tobytes())
        count += 1
    write_header()
    return count, *shape


def _with_field(record: dict[str, Any], field: str | None, place: str) -> Source:
    """Two keys, with a comma between them, name a pair of texts."""
    if field is None:
        return record
    keys = [field] if field in record else field.split(",", 1)
    if missing := [key for key in keys if key not in record]:
        raise InputError(
            f"{place} has no {missing[0]!r} (its keys are {list(record)!r:.80}); mend --field"
        )
    texts = zip(("text", "text_pair"), (record[key] for key in keys), strict=False)
    return {"id": record.get("id"), **dict(texts)}


def _whole_text(bundle: Bundle, path: str) -> str | bytes:
    pieces: list[Any] = []
    length = 0
    for piece in sources.read_text(path, text_tokenizer(bundle)):
        pieces.append(piece)
        if (length := length + len(piece)) > limits.MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{sources.name_of(path)} is over the limit of {limits.MAX_DOCUMENT_CHARACTERS:,} "
                "characters for one document; split it, or give --lines"
            )
    return _trimmed(bundle, pieces[0][:0].join(pieces) if pieces else "")


def _trimmed(bundle: Bundle, text: AnyStr) -> AnyStr:
    """To such a tokenizer, the blanks and the line break that end a text would be tokens."""
    return text.strip() if isinstance(bundle.tokenizer, HuggingFaceTokenizer) else text


def _rows(bundle: Bundle, path: str, pad_id: int | None) -> Iterator[tuple[str, Source]]:
    array = sources.map_array(Path(path))
    takes_ids = bundle.contract.input == "tokens"
    rank, axes = (1, "length") if takes_ids else (2, f"length, {bundle.contract.input_width}")
    if array.ndim not in (rank, rank + 1) or not array.size:
        raise InputError(f"{path} has shape {list(array.shape)}; give [{axes}] or [rows, {axes}]")
    many = array.ndim > rank
    for row in range(len(array) if many else 1):
        if row and not row % max(_MAPPED_BYTES // array[0].nbytes, 1):
            array = sources.map_array(Path(path))
        values = np.array(array[row] if many else array)
        mask = _unpadded(values, pad_id) if takes_ids else None
        yield f"{path}[{row}]" if many else path, {"ids": values, "attention_mask": mask}


def _unpadded(ids: Any, pad_id: int | None) -> Any:
    """An array can't hold rows of different lengths, so it has padding at one end or the other."""
    if pad_id is None or ids.dtype.kind not in "iu":
        return None
    real = ids != pad_id
    return np.logical_or.accumulate(real) & np.logical_or.accumulate(real[::-1])[::-1]
