"""What `score` prints. Results are printed as they come, and only their sum is kept."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from txl_export.cli.output import (
    lengths,
    note,
    note_unknown,
    print_fields,
    print_json,
    print_json_list,
    print_table,
)
from txl_export.streams import Model, Score
from txl_export.streams.corpus import Choice, Document


class Summary:
    def __init__(self, model: Model, as_json: bool) -> None:
        self._model, self._as_json, self._printed = model, as_json, False
        self._config = model.bundle.contract.config.to_dict()
        self._random_weights = model.bundle.manifest.source.random_weights
        self._total = Score(0, 0.0, 0.0)
        self.unknown_in_contexts = 0
        self.lacks_a_context = False

    def add(self, score: Score) -> dict[str, Any]:
        self._total = Score.total([self._total, score])
        return score.to_dict()

    def print_each(self, title: str, results: Iterator[dict[str, Any]]) -> None:
        if self._as_json:
            print_json_list("documents", results, self._to_dict)
            self._printed = True
            return
        first = next(results)
        headers = [_label(key).replace("per ", "per\n") for key in first]
        print_table(
            title, headers, (list(map(_shown, r.values())) for r in chain([first], results))
        )

    def finish(self, unknown_in_context: int, offer_raw: bool) -> None:
        if not self._as_json:
            fields = {_label(key): _shown(value) for key, value in self._total.to_dict().items()}
            fields["lengths"] = f"segment {self._model.segment_len}, {lengths(self._config)}"
            print_fields(f"Scored on {self._model.backend.name}", fields)
        elif not self._printed:
            print_json(self._to_dict())
        note_unknown(self._total.unknown + self.unknown_in_contexts + unknown_in_context, offer_raw)
        if self.lacks_a_context:
            note(
                "Note: With no context, a candidate's first token isn't scored; a newline will do as one."
            )
        if self._random_weights:
            note("Note: The weights are random, so these figures mean nothing.")

    def _to_dict(self) -> dict[str, Any]:
        return self._total.to_dict() | {
            "segment_len": self._model.segment_len,
            **{name: self._config[name] for name in ("mem_len", "clamp_len", "same_length")},
            "backend": self._model.backend.name,
            "random_weights": self._random_weights,
        }


def report_documents(
    results: Iterable[tuple[Document, Score]], model: Model, as_json: bool, each: bool
) -> Summary:
    summary = Summary(model, as_json)
    if each:
        summary.print_each("Documents", ({"name": d.name, **summary.add(s)} for d, s in results))
    else:
        for _, score in results:
            summary.add(score)
    return summary


def report_choices(
    results: Iterable[tuple[Choice, list[Score]]], model: Model, as_json: bool
) -> Summary:
    summary = Summary(model, as_json)

    def described() -> Iterator[dict[str, Any]]:
        for choice, scores in results:
            summary.unknown_in_contexts += choice.context.unknown
            pairs = zip(choice.candidates, scores, strict=True)
            summary.lacks_a_context |= any(each.length > score.tokens for each, score in pairs)
            best = min(range(len(scores)), key=lambda i: scores[i].total_nll)
            each = list(map(summary.add, scores))
            if as_json:
                yield {"name": choice.name, "best": best, "candidates": each}
                continue
            for i, score in enumerate(each):
                figures = {key: score[key] for key in ("tokens", "total_nll", "nll", "unknown")}
                yield {"name": choice.name, "candidate": i, **figures, "best": "*" * (i == best)}

    summary.print_each("Candidates", described())
    return summary


def _label(key: str) -> str:
    labels = {"nll": "nll (nats)", "unknown": "unknown words"}
    return labels.get(key, key.replace("_", " "))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value
