"""A Hugging Face tokenizer's folder, as one definition that the `tokenizers` library runs.

The library reads only tokenizer.json. Where transformers saved a slow tokenizer, which has none,
the same definition is put together from its files.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from txl_export.checkpoints import tokenizer_definitions as definitions
from txl_export.checkpoints.contents import json_in, read_checked_json
from txl_export.checkpoints.formats.sniff import sniff
from txl_export.checkpoints.tokenizer_definitions import Json
from txl_export.checkpoints.vocabulary_files import read_lines
from txl_export.errors import InputError
from txl_export.text import HuggingFaceTokenizer
from txl_export.text.byte_pairs import END_OF_TEXT

_WORD_PIECES = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
_BYTE_PAIRS = ("GPT2", "Bart", "CodeGen", "Longformer", "Roberta")
# By the file's suffix: how to read it, and the classes that are known to read it that way.
_SLOW: dict[str, tuple[Callable[[Path, Json], Json], tuple[str, ...]]] = {
    ".txt": (definitions.word_pieces, _WORD_PIECES),
    ".json": (definitions.byte_pairs, _BYTE_PAIRS),
    ".model": (definitions.xlnet, ("XLNet",)),
}
_FLAGS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": True,
}


def read_settings(folder: Path) -> tuple[Json, dict[int, Json]]:
    """A tokenizer's settings, with special tokens as plain strings, and its added tokens by id."""
    settings = json_in(folder, "special_tokens_map.json") | json_in(folder, "tokenizer_config.json")
    listed: list[tuple[Any, Any]] = [
        (index, {"content": word, "normalized": True, "special": False})
        for word, index in json_in(folder, "added_tokens.json").items()
    ]
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        listed += decoder.items()
    added = {}
    for index, token in listed:
        if (
            not str(index).isdecimal()
            or len(str(index)) > 9
            or not isinstance(_content(token), str)
        ):
            raise InputError(f"{folder} lists the added token {token!r:.60} wrongly; restore it")
        flags = token if isinstance(token, dict) else {}
        added[int(index)] = {k: flags.get(k, v) for k, v in _FLAGS.items()} | {
            "content": _content(token)
        }
    return settings | {k: _content(v) for k, v in settings.items() if k.endswith("_token")}, added


def is_for_library(path: Path, *, closes_documents: bool) -> bool:
    """If not, it is Transformer-XL's own vocabulary, a plain list, or GPT-2's as NVIDIA uses it."""
    if path.suffix == ".model" or path.name == "tokenizer.json":
        return True
    if path.suffix == ".json":
        data = read_checked_json(path)
        if isinstance(data.get("model"), dict):
            return True
        if isinstance(data.get("kind"), str) or not path.with_name("merges.txt").exists():
            return False
        has_more = any(index >= len(data) for index in read_settings(path.parent)[1])
        return not closes_documents or END_OF_TEXT not in data or has_more
    if path.name != "vocab.txt":
        return False
    if name := _class_of(read_settings(path.parent)[0]):
        return name != "TransfoXL"
    words = set(map(str.strip, read_lines(path)))
    return {"[UNK]", "[CLS]"} <= words and not {"<eos>", "<S>"} & words


def read_tokenizer(path: Path, size: int) -> tuple[HuggingFaceTokenizer, int]:
    """The tokenizer for a model with `size` ids, and how many ids it has itself."""
    sniff(path)
    settings, added = read_settings(path.parent)
    if path.name in ("vocab.txt", "vocab.json", "spiece.model"):
        path = fast if (fast := path.with_name("tokenizer.json")).exists() else path
    definition = read_checked_json(path) if path.suffix == ".json" else {}
    try:
        if not isinstance(definition.get("model"), dict) and path.name != "tokenizer.json":
            definition = _from_slow(path, settings)
        vocab = definition["model"]["vocab"]
        n_base = max(vocab.values()) + 1 if isinstance(vocab, dict) else len(vocab)
        own = {token["id"]: _FLAGS | token for token in definition.get("added_tokens") or ()}
        tokens = own | added if definition.pop("is_slow", False) else added | own
        # An added token has an id in the model only if the embedding was resized for it.
        kept: list[Json] = [tokens[i] | {"id": i} for i in sorted(tokens) if i < size]
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a tokenizer's definition; restore it") from error
    tokenizer = HuggingFaceTokenizer(definition | {"added_tokens": kept}, size)
    for token in kept:
        # The library numbers new tokens itself, so a gap would shift them.
        if token["id"] not in own and tokenizer.id_of(token["content"]) != token["id"]:
            raise InputError(
                f"the added token {token['content'][:40]!r} has id {token['id']:,}, which doesn't "
                f"fit the vocabulary in {path}; save the tokenizer again"
            )
    tokenizer.engine  # noqa: B018 (so that a bad definition is refused now)
    return tokenizer, max(n_base, kept[-1]["id"] + 1 if kept else 0)


def _from_slow(path: Path, settings: Json) -> Json:
    define, classes = _SLOW[path.suffix]
    if (name := _class_of(settings)) and name not in classes:
        raise InputError(
            f"{path} belongs to a slow {name[:40]}Tokenizer; save its fast one, "
            "which writes tokenizer.json"
        )
    definition = {"version": "1.0", "is_slow": True, **define(path, settings)}
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    specials = [value for key, value in settings.items() if key.endswith("_token")]
    specials += map(_content, settings.get("additional_special_tokens") or ())
    definition["added_tokens"] = [
        {"id": ids[word], "content": word, "lstrip": word == "<mask>"}
        for word in (*definition.pop("specials"), *specials)
        if isinstance(word, str) and word in ids
    ]
    return definition


def _class_of(settings: Json) -> str:
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
