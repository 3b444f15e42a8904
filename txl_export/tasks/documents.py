"""One document, from any of the forms that people have it in, checked and ready for a backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.backends.validation import check_inputs, check_token_types
from txl_export.bundle import Bundle
from txl_export.bundle.memory import Ints
from txl_export.errors import InputError
from txl_export.text import HuggingFaceTokenizer, Tokenizer

# Text, a pair of texts, ids, vectors, or a mapping with some of the keys below.
Source = str | bytes | tuple[str, str] | ArrayLike | Mapping[str, Any]

_TEXTS = (("text", "text_pair"), ("question", "context"))
_ARRAYS = ("input_ids", "vectors", "ids")


@dataclass(frozen=True)
class Document:
    name: str
    inputs: NDArray[Any]  # ids [length], or vectors [length, width], without padding
    token_types: Ints | None = None
    mask: NDArray[np.bool_] | None = None  # where those lay among the padding, if there was any


def read_document(bundle: Bundle, source: Source, name: str) -> Document:
    """A mapping's "id" replaces the name."""
    record = _as_record(source)
    try:
        return _from_record(bundle, record, name if record.get("id") is None else str(record["id"]))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def text_tokenizer(bundle: Bundle) -> Tokenizer:
    if bundle.contract.input != "tokens":
        raise InputError("this model reads vectors, not text; give a .npy file, or 'vectors'")
    return bundle.require_tokenizer()


def _as_record(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str | bytes):
        return {"text": source}
    if isinstance(source, tuple | list) and [type(part) for part in source] == [str, str]:
        return dict(zip(_TEXTS[0], source, strict=True))
    return {"ids": source}


def _from_record(bundle: Bundle, record: Mapping[str, Any], name: str) -> Document:
    key = next((key for key in _ARRAYS if record.get(key) is not None), None)
    keys = next((keys for keys in _TEXTS if keys[0] in record), None)
    if key and not (key == "ids" and keys):  # beside a text, "ids" may be anything
        document = _from_array(bundle, record, record[key], name)
    elif keys:
        for key in keys:
            if (key in record or key == "context") and not isinstance(record.get(key), str | bytes):
                raise InputError(f"{key!r} is {record.get(key)!r:.40}; give a string")
        document = _from_text(bundle, record[keys[0]], record.get(keys[1]), name)
    else:
        raise InputError(
            f"there is no 'text', 'question', 'input_ids' or 'vectors' among the keys "
            f"{list(record)!r:.80}; name the text's key with --field"
        )
    if not len(document.inputs):
        raise InputError("there is nothing to read; remove this document")
    return document


def _from_text(bundle: Bundle, text: Any, pair: Any, name: str) -> Document:
    tokenizer = text_tokenizer(bundle)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        ids, types = tokenizer.encode_with_specials(text, pair)
        return Document(name, ids, types if bundle.contract.config.token_types else None)
    if pair is not None:
        raise InputError("this model's tokenizer can't join a pair of texts; give one text")
    return Document(name, tokenizer.encode(text))


def _from_array(bundle: Bundle, record: Mapping[str, Any], values: Any, name: str) -> Document:
    contract = bundle.contract
    if contract.input != "tokens":
        values = _as_floats(values)
    inputs, types = check_inputs(contract, values, ("length",)), record.get("token_type_ids")
    if types is not None:
        types = check_token_types(contract, types, inputs.shape[:1])
    if record.get("attention_mask") is None:
        return Document(name, inputs, types)
    mask = _as_mask(record["attention_mask"], len(inputs))
    return Document(name, inputs[mask], None if types is None else types[mask], mask)


def _as_floats(values: Any) -> Any:
    """JSON writes 1.0 as 1. Anything but numbers is left for the check that follows."""
    try:
        array = np.asarray(values)
    except ValueError:
        return values
    return array.astype(np.float32) if array.dtype.kind in "biu" else array


def _as_mask(values: Any, length: int) -> NDArray[np.bool_]:
    given = _as_floats(values)
    if (
        not isinstance(given, np.ndarray)
        or given.shape != (length,)
        or not np.isin(given, (0, 1)).all()
    ):
        raise InputError(f"the attention_mask doesn't fit; give {length} zeros and ones")
    kept = np.flatnonzero(given)
    # Positions are relative, so padding at either end can be dropped, but a gap can't.
    if len(kept) and kept[-1] - kept[0] >= len(kept):
        raise InputError("the attention_mask has a gap; put padding only at the start or the end")
    return given.astype(bool)
