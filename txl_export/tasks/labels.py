"""What a head's outputs say: a class, a label for each token, a choice, or an answer."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from txl_export.bundle.memory import Floats
from txl_export.tasks.documents import DocumentEncoder, Excerpt, PreparedDocument
from txl_export.tasks.task import Task, sigmoid

Labels = dict[str, Any]

LONGEST_ANSWER = 30  # tokens

# An answer is made of whole words or, in scripts that have no spaces, of whole characters.
_UNSPACED = (
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u9fff\uff00-\uffef\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def interpret(
    task: Task, encoder: DocumentEncoder, document: PreparedDocument, parts: Sequence[Floats]
) -> tuple[Floats, Labels]:
    """Returns the document's outputs and what they say, from the outputs of each excerpt."""
    if task.kind == "answer":
        return _answer(task, encoder, document, parts)
    outputs, labels = np.concatenate([task.head(part) for part in parts]), Labels()
    if task.kind == "classify":
        scores = _softmax(outputs)
        labels = _best(task, scores) | {"probabilities": _by_name(task.labels, scores)}
    elif task.kind == "classify_many":
        scores = sigmoid(outputs)
        chosen = np.flatnonzero(scores >= np.array(task.threshold)).tolist()
        labels = {"labels": [task.labels[i] for i in chosen], "scores": scores[chosen].tolist()}
        labels["probabilities"] = _by_name(task.labels, scores)
    elif task.kind == "tag":
        labels = {"tokens": _tags(task, encoder, document.excerpts[0], _softmax(outputs))}
    elif document.choices:
        scores, best = _softmax(outputs), int(outputs.argmax())
        labels = {"choice": best, "label": document.choices[best], "score": float(scores[best])}
        labels["probabilities"] = _by_name(range(len(scores)), scores)
    return outputs, labels


def _best(task: Task, scores: Floats) -> Labels:
    return {"label": task.labels[int(scores.argmax())], "score": float(scores.max())}


def _by_name(names: Sequence[object], scores: Floats) -> dict[str, float]:
    return dict(zip(map(str, names), scores.tolist(), strict=True))


def _tags(task: Task, encoder: DocumentEncoder, excerpt: Excerpt, scores: Floats) -> list[Labels]:
    words = encoder.subwords if excerpt.inputs.ndim == 1 else None
    return [
        {"index": excerpt.offset + i}
        | ({"token": words.token_of(int(excerpt.inputs[i]))} if words else {})
        | _best(task, scores[i])
        for i in excerpt.text
    ]


def _answer(
    task: Task, encoder: DocumentEncoder, document: PreparedDocument, parts: Sequence[Floats]
) -> tuple[Floats, Labels]:
    """Finds the likeliest span in any window. The outputs are that window's two logits."""
    find = _beam_span if task.beams else _likeliest_span
    windows = zip(document.excerpts, parts, strict=True)
    spans = [(*find(task, window, part), window.offset) for window, part in windows if window.text]
    if not spans:
        return parts[0], {"answer": "", "score": 0.0}
    logits, labels, offset = max(spans, key=lambda span: span[1]["score"])
    if task.beams:  # a passage has no answer only if none of its windows has
        labels["no_answer_score"] = min(span[1]["no_answer_score"] for span in spans)
    first, stop = labels.pop("start"), labels.pop("stop")
    if document.passage is not None:
        start, end = _characters(encoder, document.passage, offset + first, offset + stop)
        return logits, {"answer": document.passage[start:end], "start": start, "end": end} | labels
    if encoder.subwords and (ids := document.excerpts[0].inputs).ndim == 1:
        labels = {"answer": encoder.subwords.decode(ids[first:stop]).strip()} | labels
    return logits, labels | {"start": offset + first, "stop": offset + stop}


def _likeliest_span(task: Task, window: Excerpt, logits: Floats) -> tuple[Floats, Labels]:
    starts, ends = _softmax(logits.T)
    spans = (_span_from(start, starts, ends, window) for start in window.text)
    return logits, max(spans, key=lambda span: span["score"])


def _beam_span(task: Task, window: Excerpt, states: Floats) -> tuple[Floats, Labels]:
    """XLNet's own head scores the ends afresh for each of the likeliest starts."""
    hidden = np.full(len(states), -np.inf, np.float32)
    hidden[[*window.text, -1]] = 0  # it was trained to choose in the passage, or else <cls>
    start_logits = task.linear("start_logits.dense", states)[:, 0]
    starts, found = _softmax(start_logits + hidden), []
    for start in sorted(window.text, key=lambda i: -starts[i])[: task.beams]:
        both = np.concatenate(np.broadcast_arrays(states, states[start]), axis=1)
        inner = np.tanh(task.linear("end_logits.dense_0", both))
        inner = task.layer_norm("end_logits.LayerNorm", inner, task.weights["epsilon"].item())
        end_logits = task.linear("end_logits.dense_1", inner)[:, 0]
        span = _span_from(start, starts, _softmax(end_logits + hidden), window)
        found.append((np.stack([start_logits, end_logits], axis=1), span))
    logits, span = max(found, key=lambda each: each[1]["score"])
    summary = np.tanh(task.linear("answer_class.dense_0", np.append(starts @ states, states[-1])))
    no_answer = sigmoid(task.linear("answer_class.dense_1", summary)).item()
    return logits, span | {"no_answer_score": no_answer}


def _span_from(start: int, starts: Floats, ends: Floats, window: Excerpt) -> Labels:
    end = start + int(ends[start : min(start + LONGEST_ANSWER, window.text.stop)].argmax())
    return {"start": start, "stop": end + 1, "score": float(starts[start] * ends[end])}


def _characters(encoder: DocumentEncoder, passage: str, first: int, stop: int) -> tuple[int, int]:
    """Returns where a run of the passage's tokens lies in its text, widened to whole words.

    The tokenizers library no longer gives offsets. But the more words are encoded, the longer the
    text that their tokens spell, so a binary search finds the word that holds a token.
    """

    def spelt(ids: list[int]) -> int:
        assert encoder.subwords
        return len("".join(encoder.subwords.engine.decode(ids, skip_special_tokens=False).split()))

    def word_at(length: int) -> re.Match[str]:
        found = bisect_left(words, length, key=lambda w: spelt(encoder.ids_of(passage[: w.end()])))
        return words[min(found, len(words) - 1)]

    ids, words = encoder.ids_of(passage), list(_WORD.finditer(passage))
    last = max(spelt(ids[:stop]), spelt(ids[: stop - 1]) + 1)  # a token may be only a word's space
    return word_at(spelt(ids[:first]) + 1).start(), word_at(last).end()


def _softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
