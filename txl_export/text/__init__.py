"""Text to ids and back, as each model's training data was prepared."""

import inspect
from collections.abc import Mapping
from typing import Any

from txl_export.errors import InputError
from txl_export.text.corpora import CORPORA
from txl_export.text.files import TextFile
from txl_export.text.hugging_face import BytePairTokenizer, HuggingFaceTokenizer
from txl_export.text.symbols import ByteTokenizer, CharacterTokenizer, EventTokenizer
from txl_export.text.tokenizer import Tokenizer
from txl_export.text.words import WordTokenizer

__all__ = ["CORPORA", "BytePairTokenizer", "ByteTokenizer", "CharacterTokenizer", "EventTokenizer"]
__all__ += ["HuggingFaceTokenizer", "TextFile", "Tokenizer", "WordTokenizer", "tokenizer_from_dict"]

_CLASSES = ByteTokenizer, BytePairTokenizer, CharacterTokenizer, EventTokenizer, WordTokenizer
_KINDS: dict[str, type[Tokenizer]] = {each.kind: each for each in (*_CLASSES, HuggingFaceTokenizer)}


def tokenizer_from_dict(data: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.to_dict`, whose keys besides "kind" are constructor arguments."""
    kind = data.get("kind") if isinstance(data, Mapping) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(f"the vocabulary's kind is {kind!r:.40}; restore the file, or upgrade")
    arguments = {key: value for key, value in data.items() if key != "kind"}
    signature = inspect.signature(_KINDS[kind])
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"the {kind} vocabulary is damaged ({error}); restore it") from error
    for key, value in arguments.items():
        if isinstance(signature.parameters[key].default, bool) and not isinstance(value, bool):
            raise InputError(f"the vocabulary's {key} is {value!r:.40}; give true or false")
    return _KINDS[kind](**arguments)
