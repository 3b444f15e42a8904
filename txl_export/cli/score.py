"""txl-export score"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import txl_export as txl
from txl_export.cli import options, output
from txl_export.cli.options import flag, refuse

_LABELS = {"nll": "nll (nats)", "unknown": "unknown words"}


@click.command()
@options.bundle_argument
@click.argument("texts", nargs=-1, metavar="[TEXT_FILE]...")
@flag("--ids", options.PATH, "Score a .npy file of ids, [n] or [rows, n].")
@click.option("--jsonl/--plain", default=None, help="Read JSON Lines, or not.  [default: detected]")
@flag("--field", "KEY", "The JSON key of each text.", "text")
@flag("--context", "TEXT", "Text that comes before each document, and isn't scored.")
@flag("--context-file", "PATH", "The same, from a file of any length.")
@options.valued("--lm-weight", 1.0, "Multiplies a candidate's log-probability in its score.")
@options.valued("--length-bonus", 0.0, "Added to a candidate's score for each of its words.")
@flag("--streams", options.BATCH, "Cut one text into this many runs; or the documents in a batch.")
@flag("--per-token", options.PATH, "Write each token's loss in nats to this .npy file.")
@options.bytes_option
@options.stream_options
@output.json_option
def score(bundle: Path, texts: tuple[str, ...], **flags: Any) -> None:
    """Give the loss, perplexity and bits per character of text or ids, or rank candidates.

    With no file, or with "-", it reads standard input. Several files, or JSON Lines, get a result
    for each document. A line is {"text": ...}, {"ids": [...]} or {"context": ..., "candidates":
    [...], "scores": [...]}, and an "id" names it. The first-pass "scores" may be left out.

    --streams makes equal runs and drops the remainder, as the authors' evaluation does. --per-token
    writes [rows, tokens] for runs and for rows of ids, and otherwise all the losses end to end.
    """
    from txl_export.streams.files import is_json_lines

    given = SimpleNamespace(**flags)
    ids, before, before_file = given.ids, given.context, given.context_file
    paths, is_typed = texts or (() if ids else ("-",)), sys.stdin and sys.stdin.isatty()
    for_text = given.jsonl or given.field or (given.raw is not None and not (before or before_file))
    refuse(ids and texts, "Give text files or --ids, not both.")
    refuse(ids and for_text, "--jsonl, --field, --raw and --tokenized are for text, not --ids.")
    refuse(None not in (before, before_file), "Give --context or --context-file, not both.")
    refuse([*paths, before_file].count("-") > 1, 'Standard input can be read once; give "-" once.')
    refuse(is_typed and not (ids or texts), "There is nothing to score: give or pipe in a text.")
    opened, inputs = txl.Bundle(bundle), [*texts, ids, before_file, given.load_state]
    options.check_destinations({"--per-token": given.per_token}, opened, inputs)
    model = options.load_model(opened, flags)
    stream = options.open_stream(model, given.load_state, given.raw)
    files = [txl.TextFile(path, exact=given.exact) for path in paths]
    before = txl.TextFile(before_file, exact=given.exact, prompt=True) if before_file else before
    stream.feed(before or [])
    many = len(files) > 1 or any(is_json_lines(file, given.jsonl, given.field) for file in files)
    weighs = (given.lm_weight, given.length_bonus) != (1, 0)
    refuse(weighs and not many, "--lm-weight and --length-bonus are for candidates.")
    total, unknown = txl.Score(0, 0.0, 0.0), stream.unknown_words

    def rows(results: Iterator[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
        """Results are printed as they come, and only their sum is kept."""
        nonlocal total, unknown
        for name, result in results:
            row, ranked = {"name": name, **result.to_dict()}, isinstance(result, txl.Ranking)
            total = txl.Score.total([total, *(result.candidates if ranked else [result])])
            unknown += result.unknown * ranked
            yield from _candidate_rows(row) if ranked and not given.as_json else [row]

    # A bar would be drawn over the results.
    with output.stages(not (many and sys.stdout and sys.stdout.isatty())) as update:
        common = given.streams, given.per_token, update
        more = options.take(flags, "jsonl field lm_weight length_bonus")
        found = rows(txl.score_files(stream, files, *common, **more))
        if not many:
            total = txl.score_file(stream, ids or files[0], *common)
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
    output.print_notes((), total.unknown + unknown, opened)


def _candidate_rows(ranking: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for index, each in enumerate(ranking["candidates"]):
        figures = {key: each[key] for key in ("tokens", "total_nll", "unknown", "score")}
        best = f"* {(ranking['text'] or '').strip()}" if index == ranking["best"] else ""
        yield {"name": ranking["name"], "candidate": index, **figures, "best": best}


def _summary(model: txl.Model, total: txl.Score) -> dict[str, Any]:
    lengths = options.take(model.bundle.contract.config.to_dict(), "mem_len clamp_len same_length")
    ran = {"segment_len": model.segment_len, **lengths, "backend": model.backend.name}
    return total.to_dict() | ran | {"random_weights": model.bundle.manifest.source.random_weights}


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value
