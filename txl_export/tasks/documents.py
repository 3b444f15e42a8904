"""One document, from any of the forms that people have it in, as the model was trained to read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export import limits
from txl_export.backends.validation import check_inputs, check_token_types
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.streams import Model
from txl_export.tasks.task import Task
from txl_export.text import HuggingFaceTokenizer, WordTokenizer
from txl_export.text.files import decode
from txl_export.text.tokenizer import plain_text

# Text, a pair of texts, ids, vectors, or a mapping with some of the keys below.
DocumentSource = str | bytes | tuple[str, str] | ArrayLike | Mapping[str, Any]

TEXT_KEYS = (("text", "text_pair"), ("question", "context"))
_ARRAY_KEYS = ("input_ids", "vectors", "ids")
_WINDOW_OVERLAP = 128  # tokens, as in transformers and in XLNet's training on SQuAD


@dataclass(frozen=True)
class Excerpt:
    """What the model reads from one fresh memory."""

    inputs: NDArray[Any]  # ids [length], or vectors [length, width], without padding
    token_types: Ints | None = None
    text: range = range(0)  # the positions of the first text or, for a question, of the passage
    offset: int = 0  # what to add to a position for its place in the passage or the given array


@dataclass(frozen=True)
class PreparedDocument:
    """A checked document. It has an excerpt for each choice, or each window of a long passage."""

    name: str
    excerpts: Sequence[Excerpt] = ()
    truncated: bool = False
    unknown: int = 0  # words that the vocabulary lacks
    padded_length: int = 0  # if it came with an attention mask
    passage: str | None = None
    choices: Sequence[str] = ()
    error: str | None = None  # for one that keeps its place among others, and can't be read

    @property
    def tokens(self) -> int:
        return sum(len(excerpt.inputs) for excerpt in self.excerpts)


class DocumentEncoder:
    """Cuts documents to `max_length` tokens, of which a tokenizer's special tokens are some."""

    def __init__(self, model: Model, task: Task, max_length: int | None) -> None:
        self._model, self._bundle, self._task = model, model.bundle, task
        self._max_length = max_length
        tokenizer = model.bundle.tokenizer
        self.subwords = tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None

    def encode(self, source: DocumentSource, name: str) -> PreparedDocument:
        record = _as_record(source)
        name = name if record.get("id") is None else str(record["id"])
        key = next((key for key in _ARRAY_KEYS if record.get(key) is not None), None)
        keys = next((keys for keys in TEXT_KEYS if keys[0] in record), None)
        if key and not (key == "ids" and keys):  # beside a text, "ids" may be anything
            return self._from_array(name, record, record[key])
        if not keys:
            raise InputError(
                f"there is no 'text', 'question', 'input_ids' or 'vectors' among the keys "
                f"{list(record)!r:.80}; name the text's key with --field"
            )
        if self._task.kind == "choose" and "choices" in record:
            return self._from_choices(name, _checked(keys[0], record[keys[0]]), record["choices"])
        texts = [_checked(k, record.get(k)) for k in keys if k in record or k == "context"]
        if self._task.kind == "answer":
            return self._from_question(name, *texts)
        return self._from_texts(name, texts)

    def ids_of(self, text: str | bytes) -> list[int]:
        assert self.subwords
        encoded = self.subwords.engine.encode(plain_text(_as_str(text)), add_special_tokens=False)
        return list(encoded.ids)

    @cached_property
    def unpooled(self) -> int:
        """Counts the positions that a prompt takes up, if pooling leaves them out."""
        if self._task.pools_prompt or not self._task.prompt or not self.subwords:
            return 0
        return len(self._joined([self.ids_of(self._task.prompt)]).inputs) - 1

    def _from_texts(self, name: str, texts: list[str | bytes]) -> PreparedDocument:
        if self._bundle.contract.input != "tokens":
            raise InputError("this model reads vectors, not text; give a .npy file, or 'vectors'")
        tokenizer, task = self._bundle.require_tokenizer(), self._task
        if self.subwords:
            ids = [self.ids_of(text) for text in (task.prompt + _as_str(texts[0]), *texts[1:])]
            kept = self._cut(ids, self._room(len(ids)))
            return PreparedDocument(name, [self._joined(kept)], kept != ids, self._unknown(kept))
        if len(texts) > 1:
            raise InputError("this model's tokenizer can't join a pair of texts; give one text")
        # transformers trains a classifier on words alone, with no token for the end of a line.
        bare = task.kind not in ("embed", "other") and isinstance(tokenizer, WordTokenizer)
        text = " ".join(_as_str(texts[0]).split()) if bare else texts[0]
        encoded = self._model.encode(text, end_line=not bare)
        return replace(self._from_array(name, {}, encoded.inputs), unknown=encoded.unknown)

    def _from_choices(self, name: str, text: str | bytes, choices: object) -> PreparedDocument:
        if not isinstance(choices, list | tuple) or not 2 <= len(choices) <= limits.MAX_BATCH:
            raise InputError(f"'choices' is {choices!r:.40}; give a list of two texts or more")
        pairs = [self._from_texts(name, [text, _checked("choice", choice)]) for choice in choices]
        excerpts = [pair.excerpts[0] for pair in pairs]
        truncated, unknown = any(p.truncated for p in pairs), sum(p.unknown for p in pairs)
        return PreparedDocument(name, excerpts, truncated, unknown, choices=choices)

    def _from_question(
        self, name: str, question: str | bytes, passage: str | bytes | None = None
    ) -> PreparedDocument:
        """A long passage is read in overlapping windows, each beside the question."""
        if passage is None or not self.subwords:
            self._bundle.require_tokenizer()
            raise InputError("this model answers questions; give a 'question' and its 'context'")
        asked, ids = self.ids_of(question), self.ids_of(passage)
        room = self._room(2) or len(asked) + len(ids)
        kept = asked if len(asked) + len(ids) <= room else asked[: room // 2]
        size, which = room - len(kept), int(self._task.padding_side == "right")
        overlap, windows = min(_WINDOW_OVERLAP, size // 2), []
        for start in range(0, max(len(ids) - overlap, 1), size - overlap):
            pair = [ids[start : start + size], kept]
            window = self._joined(pair[::-1] if which else pair, which)
            windows.append(replace(window, offset=start - window.text.start))
        return PreparedDocument(
            name, windows, kept != asked, self._unknown([kept, ids]), passage=_as_str(passage)
        )

    def _from_array(self, name: str, record: Mapping[str, Any], values: Any) -> PreparedDocument:
        contract, task = self._bundle.contract, self._task
        values = values if contract.input == "tokens" else _as_floats(values)
        inputs, types = check_inputs(contract, values, ("length",)), record.get("token_type_ids")
        if types is not None:
            types = check_token_types(contract, types, inputs.shape[:1])
        mask = record.get("attention_mask")
        real = range(len(inputs)) if mask is None else self._unpadded(mask, len(inputs))
        if task.pad_id is not None and task.pooling == "last" and not contract.config.token_types:
            pads = np.flatnonzero(inputs[real.start + 1 :] == task.pad_id)
            real = real[: pads[0] + 1] if len(pads) else real  # its classifier stops at the first
        if not real:
            raise InputError("there is nothing to read; give some text")
        is_text = np.ones(len(inputs), bool)
        if self.subwords and inputs.ndim == 1:
            is_text = ~np.isin(inputs, self._joined([[]]).inputs)
        # The special tokens stay, wherever the text is cut.
        positions = [i for i in real if is_text[i]]
        room = self._max_length and max(self._max_length - len(real) + len(positions), 1)
        kept = sorted({*self._cut([positions], room)[0], *(i for i in real if not is_text[i])})
        kept = kept[: self._max_length]
        inputs, types, is_text = inputs[kept], None if types is None else types[kept], is_text[kept]
        if task.kind == "answer" and types is not None and (types == 1).any():
            is_text &= types == int(task.padding_side == "right")
        task.scale(inputs)
        text = np.flatnonzero(is_text)
        span = range(text[0], text[-1] + 1) if len(text) else range(0)
        excerpt, padded = Excerpt(inputs, types, span, kept[0]), 0 if mask is None else len(values)
        return PreparedDocument(name, [excerpt], len(kept) < len(real), padded_length=padded)

    def _unpadded(self, values: Any, length: int) -> range:
        """Positions are relative, so padding can be dropped, unless the head reads it."""
        mask, task = _as_floats(values), self._task
        if getattr(mask, "shape", None) != (length,) or not np.isin(mask, (0, 1)).all():
            raise InputError(f"the attention_mask doesn't fit; give {length} zeros and ones")
        if not len(real := np.flatnonzero(mask)):
            return range(0)
        if real[-1] - real[0] >= len(real):
            raise InputError(
                "the attention_mask has a gap; put padding only at the start or the end"
            )
        reads_padding = {"first": not mask[0], "last": not mask[-1], "mean": not mask.all()}
        is_xlnet = self._bundle.contract.config.token_types
        if is_xlnet and task.kind not in ("embed", "other") and reads_padding.get(task.pooling):
            raise InputError(
                f"XLNet's {task.pooling!r} summary of these ids would come from their padding, which "
                "a bundle never reads; give the ids without padding"
            )
        return range(real[0], real[-1] + 1)

    def _room(self, n_texts: int) -> int | None:
        """Returns how many tokens the texts may have, beside the special ones."""
        specials = len(self._joined([[]] * n_texts).inputs)
        if self._max_length and self._max_length < specials + n_texts:
            raise InputError(
                f"{self._max_length} tokens leave no room for text; raise --max-length"
            )
        return self._max_length and self._max_length - specials

    def _cut(self, texts: list[list[int]], room: int | None) -> list[list[int]]:
        """Cuts as the tokenizers library does. Of two long texts, the longer gets an odd token."""
        sizes = [len(ids) for ids in texts]
        if room is None or sum(sizes) <= room:
            return texts
        cut = int(sizes[-1] >= sizes[0]) * (len(texts) - 1)
        only = {"only_first": 0, "only_second": len(texts) - 1}.get(self._task.truncation)
        if only is not None and sum(sizes) - sizes[only] < room:
            cut = only
        elif len(texts) == 2:
            sizes[1 - cut] = min(sizes[1 - cut], room // 2)
        sizes[cut] += room - sum(sizes)
        left = self._task.truncation_side == "left"
        return [
            ids[len(ids) - n :] if left else ids[:n] for ids, n in zip(texts, sizes, strict=True)
        ]

    def _joined(self, texts: list[list[int]], which: int = 0) -> Excerpt:
        ids, types, spans = list[int](), list[int](), list[range]()
        for token, token_type in self._templates[len(texts)]:
            run = [token] if token is not None else texts[len(spans)]
            if token is None:
                spans.append(range(len(ids), len(ids) + len(run)))
            ids += run
            types += [token_type] * len(run)
        typed = self._task.token_types and self._bundle.contract.config.token_types
        return Excerpt(
            np.array(ids, np.int64), np.array(types, np.int64) if typed else None, spans[which]
        )

    @cached_property
    def _templates(self) -> dict[int, list[tuple[int | None, int]]]:
        """For one text and for two: each special token, or None for a text, with its token type."""
        assert self.subwords
        word, templates = self.ids_of("a"), {}
        for count, encoded in enumerate(self.subwords.engine.encode_batch(["a", ("a", "a")]), 1):
            ids, types = list[int | None](encoded.ids), list(encoded.type_ids)
            for _ in range(count):
                start = ids.index(word[0])
                ids[start : start + len(word)], types[start + 1 : start + len(word)] = [None], []
            templates[count] = list(zip(ids, types, strict=True))
        return templates

    def _unknown(self, texts: list[list[int]]) -> int:
        if not all(texts):
            raise InputError("there is nothing to read; give some text")
        assert self.subwords
        return sum(token == self.subwords.unknown for ids in texts for token in ids)


def _as_record(source: DocumentSource) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str | bytes):
        return {"text": source}
    if isinstance(source, tuple | list) and [type(part) for part in source] == [str, str]:
        return dict(zip(TEXT_KEYS[0], source, strict=True))
    return {"ids": source}


def _checked(key: str, value: object) -> str | bytes:
    if not isinstance(value, str | bytes):
        raise InputError(f"{key!r} is {value!r:.40}; give a string")
    if len(value) > limits.MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"it is over the limit of {limits.MAX_DOCUMENT_CHARACTERS:,} characters; split it"
        )
    if not value.strip():
        raise InputError(f"the {key} is empty, so there is nothing to read; give some text")
    return value


def _as_str(text: str | bytes) -> str:
    return text if isinstance(text, str) else "".join(decode([text]))


def _as_floats(values: Any) -> Any:
    """JSON writes 1.0 as 1. Anything but numbers is left for the check that follows."""
    try:
        array = np.asarray(values)
    except ValueError:
        return values
    return array.astype(np.float32) if array.dtype.kind in "biu" else array
