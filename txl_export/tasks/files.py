"""Runs a model over users' files, and writes their rows again with each one's result."""

import csv
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, tee
from pathlib import Path
from typing import IO, Any

import numpy as np

from txl_export.errors import InputError
from txl_export.progress import Progress, no_progress
from txl_export.storage import Location
from txl_export.storage.atomic import new_file
from txl_export.streams import Model
from txl_export.tasks.documents import PreparedDocument
from txl_export.tasks.predictor import DOCUMENTS_AT_ONCE, Predictor, Result
from txl_export.tasks.tables import DELIMITED, WORKBOOKS, TableRow, read_table
from txl_export.tasks.task import Pooling
from txl_export.text import TextFile

Record = tuple[dict[str, Any], dict[str, Any]]  # a row's own cells, and those that are added

_ERRORS_HELD = 1_000  # at the start, until it is clear that some row can be read
_FORMULA = re.compile(r"(?!-[\d.]+(e[-+]?\d+)?\Z)(\s*[-=+@]|[\t\r])", re.IGNORECASE)


@dataclass
class RunSummary:
    """How many rows there were, how many failed or were cut, and how many words were unknown."""

    rows: int = 0
    failed: int = 0
    truncated: int = 0
    unknown: int = 0
    first_error: str | None = None


def run_files(
    predictor: Predictor,
    inputs: Location | Sequence[Location],
    output: Location | None = None,
    *,
    field: str | None = None,
    lines: bool = False,
    pooling: Pooling | None = None,
    outputs: bool = False,
    batch: int = DOCUMENTS_AT_ONCE,
    progress: Progress = no_progress,
) -> RunSummary:
    """Writes each row of the inputs with its result, in constant memory.

    The inputs are CSV, TSV, JSON, JSON Lines, .npy or text files; "-" is standard input. `field`
    names the text's column, or two with a comma between them. With `lines`, each line of a text
    file is a row. The output's name chooses .csv, .tsv, .json, .npy or else JSON Lines, which goes
    to standard output if there is no name. `outputs` adds the raw outputs beside any labels.

    A bad row gets an "error" in its place. If every row is bad, this raises InputError instead.
    """
    paths = [os.fspath(p) for p in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    suffix, summary = Path(output or "").suffix.lower(), RunSummary()
    if suffix in WORKBOOKS:
        raise InputError(
            f"can't write {suffix} files; name a .csv, .tsv, .json, .jsonl or .npy file"
        )
    rows = chain.from_iterable(read_table(predictor, path, field, lines) for path in paths)
    pairs = _counted(_predicted(predictor, rows, pooling, batch), summary, paths, progress)
    records = ((row.cells, _added(result, outputs)) for row, result in pairs)
    if output is None:
        _write_json(sys.stdout, records, as_list=False)
        return summary
    with new_file(Path(output)) as draft:
        if suffix == ".npy":
            with draft.open("wb") as file:
                _write_array(file, (result for _, result in pairs))
        elif suffix in DELIMITED:
            _write_delimited(draft, records, DELIMITED[suffix])
        else:
            with draft.open("w", encoding="utf-8", newline="\n") as text:
                _write_json(text, records, as_list=suffix == ".json")
    return summary


@dataclass(frozen=True)
class TableComparison:
    """How a model's results on a table differ from a reference's, such as int8's from fp32's.

    `agreement` is the share of rows with the same label, labels, tags, choice or answer, and
    `changed` counts the others. The accuracies are over the `labelled` rows. `largest_error` is of
    any output, and `least_cosine` of any row's outputs. What doesn't apply is None.
    """

    rows: int
    failed: int
    changed: int | None
    agreement: float | None
    labelled: int
    accuracy: float | None
    reference_accuracy: float | None
    largest_error: float
    least_cosine: float


def compare_on_table(
    model: Model,
    reference: Model,
    table: Location,
    *,
    field: str | None = None,
    label: str | None = None,
    max_length: int | None = None,
    batch: int = DOCUMENTS_AT_ONCE,
    progress: Progress = no_progress,
) -> TableComparison:
    """Runs a table through a model and its reference, and says how often they agree and are right.

    `label` names the column of true labels, each a class's name or number; the default is "label",
    "labels" or "answer". Each line of a plain text file is a row.
    """
    ours, theirs = Predictor(model, max_length), Predictor(reference, max_length)
    if model.bundle.manifest.source.fingerprint != reference.bundle.manifest.source.fingerprint:
        raise InputError("these bundles hold different weights; export both from one checkpoint")
    path, summary = os.fspath(table), RunSummary()
    lines = TextFile(path).suffix not in DELIMITED
    rows, again = tee(read_table(ours, path, field, lines))
    wanted = _counted(_predicted(theirs, rows, None, batch), summary, [path], progress)
    counts, error, cosine = Counter[str](), 0.0, 1.0
    for (row, exact), (_, found) in zip(wanted, _predicted(ours, again, None, batch), strict=True):
        if exact.error:
            continue
        decision, truth = _decision(exact), _truth(theirs, row, exact, label)
        counts.update(decided=decision is not None, changed=_decision(found) != decision)
        if truth is not None:
            counts.update(labelled=1, right=_decision(found) == truth, was_right=decision == truth)
        if found.error:
            error, cosine = np.inf, -1.0
        elif found.outputs.shape == exact.outputs.shape:  # an answer may move to another window
            a, b = found.outputs.ravel().astype(float), exact.outputs.ravel().astype(float)
            error = max(error, np.abs(a - b).max())
            cosine = min(cosine, a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30))
    decided, labelled = counts["decided"], counts["labelled"]
    return TableComparison(
        summary.rows,
        summary.failed,
        counts["changed"] if decided else None,
        1 - counts["changed"] / decided if decided else None,
        labelled,
        counts["right"] / labelled if labelled else None,
        counts["was_right"] / labelled if labelled else None,
        float(error),
        float(cosine),
    )


def as_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _predicted(
    predictor: Predictor, rows: Iterable[TableRow], pooling: Pooling | None, batch: int
) -> Iterator[tuple[TableRow, Result]]:
    def prepared(row: TableRow) -> PreparedDocument:
        try:
            if isinstance(row.document, InputError):
                raise row.document
            return predictor.prepare(row.document, row.place)
        except InputError as error:
            return PreparedDocument(row.place, error=str(error))

    rows, ahead = tee(rows)
    return zip(rows, predictor.run_prepared(map(prepared, ahead), pooling, batch), strict=True)


def _counted(
    pairs: Iterable[tuple[TableRow, Result]],
    summary: RunSummary,
    paths: list[str],
    progress: Progress,
) -> Iterator[tuple[TableRow, Result]]:
    total, held = 0 if progress is no_progress else sum(map(_count_lines, paths)), []
    for row, result in pairs:
        summary.rows += 1
        summary.failed += result.error is not None
        summary.truncated += result.truncated
        summary.unknown += result.unknown
        summary.first_error = summary.first_error or result.error
        progress(summary.rows, total and max(total, summary.rows))
        held.append((row, result))
        if summary.failed < summary.rows or summary.rows > _ERRORS_HELD:
            yield from held
            held.clear()
    if summary.failed == summary.rows:
        raise InputError(summary.first_error or "the input holds no documents; check the file")


def _count_lines(path: str) -> int:
    """Estimates a file's rows. A pipe can be read only once, so it has none."""
    with suppress(InputError):
        if Path(path).is_file():
            return sum(block.count(b"\n") for block in TextFile(path).blocks())
    return 0


def _added(result: Result, outputs: bool) -> dict[str, Any]:
    if result.error:
        return {"name": result.name, "error": result.error}
    raw = {"outputs": result.outputs.tolist()} if outputs or not result.labels else {}
    facts = {"truncated": result.truncated, "unknown": result.unknown}
    return {"name": result.name, **result.labels, **raw, **facts}


def _apart(names: Iterable[str], taken: Iterable[str], prefix: str) -> list[str]:
    """Returns the names, with the prefix before each that is taken."""
    names, taken, renamed = list(names), set(taken), list[str]()
    for name in names:
        if name in taken:
            while name in taken or name in names or name in renamed:
                name = prefix + name
        renamed.append(name)
    return renamed


def _write_json(file: IO[str], records: Iterable[Record], *, as_list: bool) -> None:
    """Programs read these by key, so the result's keys stay, and a row's own make way."""
    before = "[\n" if as_list else ""
    for cells, added in records:
        own = zip(_apart(cells, [*added, "error"], "input_"), cells.values(), strict=True)
        file.write(before + json.dumps(dict(own) | added) + ("" if as_list else "\n"))
        file.flush()
        before = ",\n" if as_list else ""
    file.write("\n]\n" if as_list else "")


def _write_delimited(path: Path, records: Iterable[Record], delimiter: str) -> None:
    """The rows wait in a temporary file, since the last of them may bring a new column."""
    own, added, is_ascii = dict[str, Any](), dict[str, Any](), True
    with tempfile.TemporaryFile(
        "w+", encoding="utf-8", errors="surrogatepass", newline="\n"
    ) as spool:
        for cells, result in records:
            flat = dict(_flat(result, named=not cells))
            own, added = own | cells, added | flat
            line = json.dumps([cells, flat], ensure_ascii=False)
            is_ascii &= line.isascii()
            spool.write(line + "\n")
        columns = [name for name in added if name != "error"] + ["error"]
        spool.seek(0)
        encoding = "utf-8" if is_ascii else "utf-8-sig"  # without the mark, Excel garbles accents
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(map(as_cell, [*own, *_apart(columns, own, "predicted_")]))
            for cells, flat in map(json.loads, spool):
                values = [*map(cells.get, own), *map(flat.get, columns)]
                writer.writerow(
                    json.dumps(v, ensure_ascii=False) if isinstance(v, list | dict) else as_cell(v)
                    for v in values
                )


def _flat(result: dict[str, Any], *, named: bool) -> Iterator[tuple[str, Any]]:
    for key, value in result.items():
        if key == "probabilities":
            yield from ((f"score_{label}", score) for label, score in value.items())
        elif key == "outputs" and not isinstance(value[0], list):
            yield from ((f"output_{i}", number) for i, number in enumerate(value))
        elif key != "name" or named:
            yield key, value


def _write_array(file: IO[bytes], results: Iterable[Result]) -> None:
    """A row that failed is NaN, so that the others keep their places."""
    if not file.seekable():
        raise InputError("a .npy file's size is written last, so it can't be a pipe; name a file")
    count, written, shape = 0, 0, tuple[int, ...]()

    def write_header() -> None:  # NumPy leaves room in it for the first axis to grow
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, *shape)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    def fill(rows: int) -> None:
        file.writelines(np.full(shape, np.nan, "<f4").tobytes() for _ in range(rows))

    for count, result in enumerate(results, start=1):
        if result.error:
            continue
        if not shape:
            shape = result.outputs.shape
            write_header()
        if result.outputs.shape != shape:
            raise InputError(
                f"{result.name} has {len(result.outputs):,} outputs and those before it have "
                f"{shape[0]:,}, so they make no array; choose a --pooling, or write JSON Lines"
            )
        fill(count - 1 - written)
        file.write(result.outputs.astype("<f4").tobytes())
        written = count
    fill(count - written)
    write_header()


def _decision(result: Result) -> Any:
    labels = result.labels
    if "tokens" in labels:
        return [token["label"] for token in labels["tokens"]]
    if "labels" in labels:
        return set(labels["labels"])
    return labels.get("label", labels.get("answer"))


def _truth(predictor: Predictor, row: TableRow, result: Result, label: str | None) -> Any:
    """Returns a row's true label in the form of a decision, or None if it has none."""
    cells = {name.strip().casefold(): value for name, value in row.cells.items()}
    names = [label.strip().casefold()] if label else ["label", "labels", "answer"]
    if label and names[0] not in cells:
        raise InputError(f"{row.place} has no column {label!r} among {list(row.cells)!r:.200}")
    value, kind = next((cells[name] for name in names if name in cells), None), predictor.task.kind
    if value is None or str(value).strip() in ("", "-1") or kind == "tag" or not result.labels:
        return None
    if kind == "answer":
        return str(value).strip()
    assert isinstance(row.document, dict)
    classes = list(row.document.get("choices", ()) if kind == "choose" else predictor.task.labels)

    def named(given: object) -> str:
        text = str(given).strip(" '\"")
        by_name = {f"{i}{end}": name for i, name in enumerate(classes) for end in ("", ".0")}
        by_name |= {name.casefold(): name for name in classes}
        if text.casefold() not in by_name:
            raise InputError(
                f"{row.place} has the label {text!r:.40}; give one of {classes!r:.200}, or its number"
            )
        return text if text in classes else by_name[text.casefold()]

    if kind != "classify_many":
        return named(value)
    items = value if isinstance(value, list) else re.findall(r"[^][,;|]+", str(value))
    flags = [str(item).strip() for item in items]
    if len(flags) == len(classes) and set(flags) <= {"0", "1"}:
        return {name for name, flag in zip(classes, flags, strict=True) if flag == "1"}
    return set(map(named, items))
