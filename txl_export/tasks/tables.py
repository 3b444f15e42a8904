"""Users' files as rows: tables, JSON, lines of text, whole texts and arrays."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.storage.jsonfile import parse_json
from txl_export.streams.inputs import map_array
from txl_export.tasks.documents import TEXT_KEYS
from txl_export.tasks.predictor import Predictor
from txl_export.text import TextFile

DELIMITED = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".feather")

_DELIMITERS = (",", "\t", ";", "|")
_TITLE_LINES = 20  # that may stand above the header
_COLUMN_NAME = re.compile(r"(\w[\w .()/:-]{0,40})?")
_MAPPED_BYTES = 2**24  # an array is mapped afresh this often, so that read pages don't pile up


class TableRow(NamedTuple):
    place: str  # such as "reviews.csv:3"
    cells: dict[str, Any]  # what goes into the output beside the result
    document: dict[str, Any] | InputError


def read_table(
    predictor: Predictor, path: str, field: str | None, lines: bool
) -> Iterator[TableRow]:
    """Yields a file's rows. `field` names the columns of the texts, with commas between them."""
    file, keys = TextFile(path), _Keys(field, predictor.task.kind)
    if file.suffix == ".npy":
        return _array_rows(predictor, path)
    if file.suffix in WORKBOOKS:
        raise InputError(f"{path} is not a text file; save the table as CSV, TSV or JSON Lines")
    if file.is_json() or re.match(r'\s*\[\s*"([^"\\]|\\.)*"\s*[,\]]', file.start()):
        return (keys.row(place, record) for place, record in _json_records(file))
    top = file.start().split("\n")[: _TITLE_LINES + 1]
    is_table = (
        bool(field) or (file.suffix in DELIMITED and not lines) or _looks_like_table(top, lines)
    )
    if is_table and any(top):
        return _delimited_rows(file, keys, *_find_header(file.name, top, keys))
    # To some tokenizers, the blanks and the line break that end a text would be tokens.
    trim = str.rstrip if predictor.encoder.subwords else lambda text: text.removesuffix("\n")
    if not lines:
        text = trim(file.read(limits.MAX_DOCUMENT_CHARACTERS))
        return iter([TableRow(file.name, {}, {"text": text})] if text else [])
    texts = ({"text": trim(line)} for line in file.lines())
    return (TableRow(f"{file.name}:{n}", text, text) for n, text in enumerate(texts, 1))


class _Keys:
    """Finds a row's texts. A column's name may differ in case, and in the blanks around it."""

    def __init__(self, field: str | None, kind: str) -> None:
        self._field, self._kind = field, kind

    def among(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns the column for each key of a document, or nothing if one is missing."""
        columns = {name.strip().casefold(): name for name in names} | {name: name for name in names}
        if self._field:
            wanted = [self._field] if self._field in columns else self._field.split(",")
            found = [columns.get(name, columns.get(name.strip().casefold())) for name in wanted]
            if self._kind == "choose" and len(found) > 2:
                return {} if None in found else {"text": found[0], "choices": found[1:]}
            if len(found) > 2:
                raise InputError("this model reads one text or two; name at most two in --field")
            return {} if None in found else dict(zip(TEXT_KEYS[0], found, strict=False))
        is_asked = "question" in columns and columns.keys() & {"context", "choices"}
        usual = TEXT_KEYS[0] if "text" in columns else TEXT_KEYS[1] if is_asked else ()
        return {key: columns[key] for key in (*usual, "choices") if usual and key in columns}

    def row(self, place: str, cells: Any, texts: dict[str, Any] | None = None) -> TableRow:
        """`texts` has the cells as the model reads them, where that differs."""
        if isinstance(cells, TableRow):
            return cells
        cells = cells if isinstance(cells, dict) else {"text": cells}
        texts, columns = texts or cells, self.among(cells)
        if self._field and not columns:
            return TableRow(place, cells, self.missing(place, list(cells)))
        document = {
            key: [texts[name] for name in column] if isinstance(column, list) else texts[column]
            for key, column in columns.items()
        }
        is_json = texts is cells and not self._field
        return TableRow(place, cells, (cells if is_json else {"id": cells.get("id")}) | document)

    def missing(self, place: str, columns: Sequence[str]) -> InputError:
        return InputError(
            f"{place} has no column {self._field or 'text'!r} among {list(columns)!r:.200}; "
            "name the text's column with --field, or give --lines for plain lines of text"
        )


def _json_records(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Reads JSON Lines a line at a time, and one list or indented object whole."""
    if re.match(r"\s*(\[|\{\s*\n)", file.start()):
        whole = parse_json(f'{{"": {file.read()}}}', file.name)[""]
        records = whole if isinstance(whole, list) else _by_rows(whole)
        yield from ((f"{file.name}[{i}]", record) for i, record in enumerate(records))
        return
    for number, line in enumerate(file.lines(), start=1):
        place = f"{file.name}:{number}"
        try:
            record = line.strip() and parse_json(line, place, "give one JSON object on each line")
        except InputError as error:
            yield place, TableRow(place, {"unread": line.rstrip("\n")}, error)
        else:
            yield from ((place, each) for each in (_by_rows(record) if record != "" else ()))


def _by_rows(record: dict[str, Any]) -> list[Any]:
    """Unless told otherwise, pandas saves a table as an object for each column."""
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        names = list(map(str, record["columns"]))
        return [
            dict(zip(names, r, strict=False)) if isinstance(r, list) else r for r in record["data"]
        ]
    if record and all(isinstance(column, dict) for column in record.values()):
        index = next(iter(record.values()))
        return [{name: column.get(i) for name, column in record.items()} for i in index] or [record]
    return [record]


def _looks_like_table(top: list[str], lines: bool) -> bool:
    """Prose has a space after each comma, and its first two lines rarely have as many of them."""
    delimiter = max(_DELIMITERS, key=top[0].count)
    names, *rows = [_cells(line, delimiter) for line in top[:2]]
    if len(names) < 2:
        return names == ["text"] and not lines
    fits = rows and (len(rows[0]) == len(names) or top[1].count('"') % 2)
    is_header = all(map(_COLUMN_NAME.fullmatch, names))
    return is_header and bool({"text", "context"} & set(names) or (fits and not lines))


def _find_header(name: str, top: list[str], keys: _Keys) -> tuple[int, str, list[str]]:
    """Returns the first line that names the texts' columns, its delimiter, and all of its names."""
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            names = _cells(line, delimiter)
            if keys.among(names) and (len(names) > 1 or not any(top[:index])):
                # In a table of one column, spreadsheets don't always quote a comma.
                return index, delimiter if len(names) > 1 else "\x1f", names
    raise keys.missing(name, _cells(top[0], max(_DELIMITERS, key=top[0].count)))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))


def _delimited_rows(
    file: TextFile, keys: _Keys, skipped: int, delimiter: str, names: list[str]
) -> Iterator[TableRow]:
    columns = list[str]()
    for name in names:  # pandas numbers repeated names in the same way
        candidates = chain([name], (f"{name}.{n}" for n in range(1, len(names) + 1)))
        columns.append(next(candidate for candidate in candidates if candidate not in columns))
    lines = islice(enumerate(file.lines(), start=1), skipped + 1, None)
    for number, cells in _delimited_records(lines, delimiter, len(columns)):
        place, extra = f"{file.name}:{number}", delimiter.join(cells[len(columns) :])
        row = dict(zip(columns, chain(cells, [""] * len(columns)), strict=False))
        if extra.strip(delimiter + " "):
            cause = f"{place} has {len(cells)} cells under {len(columns)} columns; quote its text"
            yield TableRow(place, row | {"unread": extra}, InputError(cause))
        elif len(cells) > 1 or "".join(cells).strip() or len(columns) == 1:
            yield keys.row(place, row, {name: cell.rstrip() for name, cell in row.items()})


def _delimited_records(
    lines: Iterator[tuple[int, str]], delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """A quotation mark that doesn't enclose a cell is text, and takes no later row with it."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_DOCUMENT_CHARACTERS))
    returned, taken = deque[tuple[int, str]](), list[tuple[int, str]]()

    def take() -> Iterator[str]:
        while line := returned.popleft() if returned else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            cells = next(csv.reader(take(), delimiter=delimiter, strict=True), None)
        except csv.Error:
            cells = None
        if not taken:
            return
        if cells is None or (len(taken) > 1 and len(cells) != width):
            cells = taken[0][1].rstrip("\n").split(delimiter)
            returned.extendleft(reversed(taken[1:]))
        yield taken[0][0], cells
        taken.clear()


def _array_rows(predictor: Predictor, path: str) -> Iterator[TableRow]:
    array, contract = map_array(Path(path)), predictor.model.bundle.contract
    takes_ids, pad_id = contract.input == "tokens", predictor.task.pad_id
    rank, axes = (1, "length") if takes_ids else (2, f"length, {contract.input_width}")
    if array.ndim not in (rank, rank + 1) or not array.size:
        raise InputError(f"{path} has shape {list(array.shape)}; give [{axes}] or [rows, {axes}]")
    many = array.ndim > rank
    for row in range(len(array) if many else 1):
        if row and not row % max(_MAPPED_BYTES // array[0].nbytes, 1):
            array = map_array(Path(path))
        values, mask = np.array(array[row] if many else array), None
        if takes_ids and pad_id is not None and values.dtype.kind in "iu":
            real = values != pad_id  # an array's short rows have padding at one end or the other
            mask = np.logical_or.accumulate(real) & np.logical_or.accumulate(real[::-1])[::-1]
        yield TableRow(
            f"{path}[{row}]" if many else path, {}, {"ids": values, "attention_mask": mask}
        )
