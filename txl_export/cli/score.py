"""txl-export score"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options, output
from txl_export.cli.context import (
    bytes_option,
    load_model,
    open_stream,
    print_notes,
    stream_options,
)

if TYPE_CHECKING:
    from txl_export.streams import Model, Ranking, Score

_LABELS = {"nll": "nll (nats)", "unknown": "unknown words"}


@click.command()
@options.bundle_argument
@click.argument("texts", nargs=-1, metavar="[TEXT_FILE]...")
@click.option("--ids", type=options.PATH, help="Score a .npy file of ids, [n] or [rows, n].")
@click.option(
    "--jsonl/--plain",
    default=None,
    help="Whether each line is a JSON document.  [default: as the file looks]",
)
@click.option("--field", "key", metavar="KEY", help="The JSON key of each text.  [default: text]")
@click.option("--context", help="Text that comes before each document, and isn't scored.")
@click.option("--context-file", metavar="PATH", help="The same, from a file of any length.")
@click.option(
    "--lm-weight", default=1.0, help="Multiplies a candidate's log-probability.  [default: 1]"
)
@click.option("--length-bonus", default=0.0, help="Added to a candidate's score for each word.")
@click.option(
    "--streams",
    type=options.BATCH,
    help="Cut one text into this many equal runs and drop the remainder, as the authors' "
    "evaluation does. With several documents, the batch size.",
)
@click.option(
    "--per-token",
    type=options.PATH,
    help="Write each token's loss in nats to this .npy file: [rows, tokens] for runs and rows of "
    "ids, and otherwise end to end.",
)
@bytes_option
@stream_options
@output.json_option
def score(bundle: Path, texts: tuple[str, ...], **flags: Any) -> None:
    """Give the loss, perplexity and bits per character of text or ids, or rank candidates.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document. A line is {"text": ...}, {"ids": [...]} or {"context": ..., "candidates":
    [...], "scores": [...]}, and an "id" names it. The first-pass "scores" may be left out.
    """
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams.files import is_json_lines, score_files
    from txl_export.text import TextFile

    given = SimpleNamespace(**flags)
    ids, context, context_file = given.ids, given.context, given.context_file
    paths = texts or (() if ids else ("-",))
    if ids and texts:
        raise click.UsageError("Give text files or --ids, not both.")
    if ids and (
        given.jsonl or given.key or (given.raw is not None and not (context or context_file))
    ):
        raise click.UsageError("--jsonl, --field, --raw and --tokenized are for text, not --ids.")
    if context is not None and context_file is not None:
        raise click.UsageError("Give --context or --context-file, not both.")
    if [*paths, context_file].count("-") > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not ids and not texts and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("There is nothing to score: give a file or --ids, or pipe text in.")
    opened, files = Bundle(bundle), [TextFile(path, exact=given.exact) for path in paths]
    check_destinations(
        {"--per-token": given.per_token}, opened, [*texts, ids, context_file, given.load_state]
    )
    model = load_model(opened, flags)
    stream = open_stream(model, given.load_state, given.raw)
    stream.feed(
        TextFile(context_file, exact=given.exact, prompt=True) if context_file else context or []
    )
    many = len(files) > 1 or any(is_json_lines(file, given.jsonl, given.key) for file in files)
    names = "ids", "jsonl", "key", "streams", "lm_weight", "length_bonus", "per_token"
    report = _Report(model, stream.unknown_words)
    # A bar would be drawn over the results, which are printed as they come.
    with output.stages(not (many and sys.stdout and sys.stdout.isatty())) as update:
        results = score_files(
            stream, files, progress=update, **{name: flags[name] for name in names}
        )
        rows = (row for result in results for row in report.add(*result, given.as_json))
        if not many:
            list(rows)
        elif given.as_json:
            output.print_json_list("documents", rows, report.to_dict)
        else:
            first = next(rows)
            headers = [_label(key).replace("per ", "per\n") for key in first]
            cells = (list(map(_shown, row.values())) for row in chain([first], rows))
            output.print_table("Candidates" if "best" in first else "Documents", headers, cells)
    if not given.as_json:
        fields = {_label(key): _shown(value) for key, value in report.total.to_dict().items()}
        fields["lengths"] = f"segment {model.segment_len}, {output.lengths(report.to_dict())}"
        output.print_fields(f"Scored on {model.backend.name}", fields)
    elif not many:
        output.print_json(report.to_dict())
    print_notes(opened, report.total.unknown + report.unknown_in_contexts)


class _Report:
    """Keeps only the sum of the results."""

    def __init__(self, model: Model, unknown_in_contexts: int) -> None:
        from txl_export.streams import Score

        self._model, self.unknown_in_contexts = model, unknown_in_contexts
        self.total = Score(0, 0.0, 0.0)

    def add(
        self, name: str | None, result: Score | Ranking, as_json: bool
    ) -> Iterator[dict[str, Any]]:
        """Yields a result's rows."""
        row = {"name": name, **result.to_dict()}
        self.total = self.total.total([self.total, *getattr(result, "candidates", [result])])
        self.unknown_in_contexts += result.unknown * ("best" in row)
        if as_json or "best" not in row:
            yield row
            return
        for index, each in enumerate(row["candidates"]):
            figures = {key: each[key] for key in ("tokens", "total_nll", "unknown", "score")}
            best = f"* {row['text'] or ''}" if index == row["best"] else ""
            yield {"name": name, "candidate": index, **figures, "best": best}

    def to_dict(self) -> dict[str, Any]:
        model, config = self._model, self._model.bundle.contract.config.to_dict()
        return self.total.to_dict() | {
            "segment_len": model.segment_len,
            **{name: config[name] for name in ("mem_len", "clamp_len", "same_length")},
            "backend": model.backend.name,
            "random_weights": model.bundle.manifest.source.random_weights,
        }


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value
