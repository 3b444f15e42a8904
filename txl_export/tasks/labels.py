"""What a head's outputs say: a class, a label for each token, or an answer."""

from typing import Any

import numpy as np

from txl_export.bundle.memory import Floats
from txl_export.tasks.documents import Document
from txl_export.tasks.task import Task
from txl_export.text import HuggingFaceTokenizer, Tokenizer

LONGEST_ANSWER = 30  # tokens

_MARKS = ("<sep>", "<cls>")  # what XLNet's tokenizer adds to a text


def interpret(
    task: Task, tokenizer: Tokenizer | None, document: Document, outputs: Floats
) -> dict[str, Any]:
    """Plain data; empty for a model whose outputs are only numbers."""
    words = tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None
    match task.kind:
        case "classify":
            return _best(task, _softmax(outputs))
        case "classify_many":
            scores = 0.5 + 0.5 * np.tanh(outputs / 2)  # the sigmoid, without overflow
            chosen = np.flatnonzero(scores > 0.5)
            return {"labels": [task.labels[i] for i in chosen], "scores": scores[chosen].tolist()}
        case "tag":
            return {"tokens": _tags(task, words, document, outputs)}
        case "answer":
            return _answer(words, document, outputs)
    return {}


def _best(task: Task, probabilities: Floats) -> dict[str, Any]:
    best = probabilities.argmax()
    return {"label": task.labels[best], "score": float(probabilities[best])}


def _tags(
    task: Task, words: HuggingFaceTokenizer | None, document: Document, outputs: Floats
) -> list[dict[str, Any]]:
    probabilities, first = _softmax(outputs), _first_index(document)
    return [
        {"index": first + i}
        | ({"token": words.token_of(int(document.inputs[i]))} if words else {})
        | _best(task, probabilities[i])
        for i in np.flatnonzero(_is_text(words, document)).tolist()
    ]


def _answer(
    words: HuggingFaceTokenizer | None, document: Document, outputs: Floats
) -> dict[str, Any]:
    """The likeliest span of the second text. Its score is normalised over that text."""
    allowed, types = _is_text(words, document), document.token_types
    if types is not None and (types == 1).any():
        allowed &= types == 1
    if not allowed.any():
        return {"answer": "", "score": 0.0}
    starts, ends = _softmax(np.where(allowed, outputs.T, -np.inf))
    reachable = np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, LONGEST_ANSWER - 1)), LONGEST_ANSWER
    )
    scores = starts * reachable.max(axis=1)
    start = int(scores.argmax())
    stop, first = start + int(reachable[start].argmax()) + 1, _first_index(document)
    text = {"answer": words.decode(document.inputs[start:stop]).strip()} if words else {}
    return text | {"start": first + start, "stop": first + stop, "score": float(scores[start])}


def _is_text(words: HuggingFaceTokenizer | None, document: Document) -> Any:
    if words is None or document.inputs.ndim > 1:
        return np.ones(len(document.inputs), bool)
    return ~np.isin(document.inputs, [i for i in map(words.id_of, _MARKS) if i is not None])


def _first_index(document: Document) -> int:
    return 0 if document.mask is None else int(document.mask.argmax())


def _softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
