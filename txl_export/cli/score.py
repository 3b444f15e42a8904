"""txl-export score"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import context, options, output

if TYPE_CHECKING:
    from txl_export.streams import Model, Score

_LABELS = {"nll": "nll (nats)", "unknown": "unknown words"}


@click.command()
@options.bundle_argument
@click.argument("texts", nargs=-1, metavar="[TEXT_FILE]...")
@click.option("--ids", type=options.PATH, help="Score a .npy file of ids, [n] or [rows, n].")
@click.option("--jsonl/--plain", default=None, help="Read JSON Lines, or not.  [default: detected]")
@click.option("--field", metavar="KEY", help="The JSON key of each text.  [default: text]")
@click.option("--context", help="Text that comes before each document, and isn't scored.")
@click.option("--context-file", metavar="PATH", help="The same, from a file of any length.")
@options.valued("--lm-weight", 1.0, "Multiplies a candidate's log-probability in its score.")
@options.valued("--length-bonus", 0.0, "Added to a candidate's score for each of its words.")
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
@context.bytes_option
@context.stream_options
@output.json_option
def score(bundle: Path, texts: tuple[str, ...], **flags: Any) -> None:
    """Give the loss, perplexity and bits per character of text or ids, or rank candidates.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document. A line is {"text": ...}, {"ids": [...]} or {"context": ..., "candidates":
    [...], "scores": [...]}, and an "id" names it. The first-pass "scores" may be left out.
    """
    from txl_export.bundle import Bundle
    from txl_export.cli.destinations import check_destinations
    from txl_export.streams import Ranking, Score
    from txl_export.streams.files import is_json_lines, score_file, score_files
    from txl_export.text import TextFile

    given = SimpleNamespace(**flags)
    ids, before, before_file = given.ids, given.context, given.context_file
    paths, has_context = texts or (() if ids else ("-",)), before or before_file
    if ids and texts:
        raise click.UsageError("Give text files or --ids, not both.")
    if ids and (given.jsonl or given.field or (given.raw is not None and not has_context)):
        raise click.UsageError("--jsonl, --field, --raw and --tokenized are for text, not --ids.")
    if before is not None and before_file is not None:
        raise click.UsageError("Give --context or --context-file, not both.")
    if [*paths, before_file].count("-") > 1:
        raise click.UsageError('Standard input can be read once; give "-" once.')
    if not ids and not texts and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("There is nothing to score: give a file or --ids, or pipe text in.")
    opened, inputs = Bundle(bundle), [*texts, ids, before_file, given.load_state]
    check_destinations({"--per-token": given.per_token}, opened, inputs)
    model = context.load_model(opened, flags)
    stream = context.open_stream(model, given.load_state, given.raw)
    files = [TextFile(path, exact=given.exact) for path in paths]
    stream.feed(
        TextFile(before_file, exact=given.exact, prompt=True) if before_file else before or []
    )
    many = len(files) > 1 or any(is_json_lines(file, given.jsonl, given.field) for file in files)
    total, unknown = Score(0, 0.0, 0.0), stream.unknown_words

    def rows(results: Iterator[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
        """Results are printed as they come, and only their sum is kept."""
        nonlocal total, unknown
        for name, result in results:
            row, ranked = {"name": name, **result.to_dict()}, isinstance(result, Ranking)
            total = Score.total([total, *(result.candidates if ranked else [result])])
            unknown += result.unknown * ranked
            yield from _candidate_rows(row) if ranked and not given.as_json else [row]

    # A bar would be drawn over the results.
    with output.stages(not (many and sys.stdout and sys.stdout.isatty())) as update:
        common = given.streams, given.per_token, update
        more = {name: flags[name] for name in ("jsonl", "field", "lm_weight", "length_bonus")}
        found = rows(score_files(stream, files, *common, **more))
        if not many and (given.lm_weight, given.length_bonus) != (1, 0):
            raise click.UsageError("--lm-weight and --length-bonus are for candidates.")
        if not many:
            total = score_file(stream, ids or files[0], *common)
        elif given.as_json:
            output.print_json_list("documents", found, lambda: _summary(model, total))
        else:
            first = next(found)
            headers = [_label(key).replace("per ", "per\n") for key in first]
            cells = (list(map(_shown, row.values())) for row in chain([first], found))
            output.print_table("Candidates" if "best" in first else "Documents", headers, cells)
    if not given.as_json:
        fields = {_label(key): _shown(value) for key, value in total.to_dict().items()}
        fields["lengths"] = f"segment {model.segment_len}, {output.lengths(_summary(model, total))}"
        output.print_fields(f"Scored on {model.backend.name}", fields)
    elif not many:
        output.print_json(_summary(model, total))
    context.print_notes(opened, total.unknown + unknown)


def _candidate_rows(ranking: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for index, each in enumerate(ranking["candidates"]):
        figures = {key: each[key] for key in ("tokens", "total_nll", "unknown", "score")}
        best = f"* {(ranking['text'] or '').strip()}" if index == ranking["best"] else ""
        yield {"name": ranking["name"], "candidate": index, **figures, "best": best}


def _summary(model: Model, total: Score) -> dict[str, Any]:
    config = model.bundle.contract.config
    return total.to_dict() | {
        "segment_len": model.segment_len,
        **{name: getattr(config, name) for name in ("mem_len", "clamp_len", "same_length")},
        "backend": model.backend.name,
        "random_weights": model.bundle.manifest.source.random_weights,
    }


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value
