"""A Hugging Face tokenizer's folder, as one definition that the `tokenizers` library runs.

The library reads only tokenizer.json. Where transformers saved a slow tokenizer, which has none,
the same definition is put together from its files.
"""

import base64
import re
import struct
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from txl_export import limits
from txl_export.checkpoints import formats
from txl_export.checkpoints.formats import json_in, number, parse_message, read_checked_json
from txl_export.errors import InputError
from txl_export.text import HuggingFaceTokenizer
from txl_export.text.files import decode
from txl_export.text.hugging_face import END_OF_TEXT

Json = dict[str, Any]

_WORD_PIECES = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
_BYTE_PAIRS = ("GPT2", "Bart", "CodeGen", "Longformer", "Roberta")
_MARKS = ("bos_token", "eos_token")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}

# Field numbers of SentencePiece's ModelProto, and of the messages in it.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE = 1, 2
_MODEL_TYPE, _UNKNOWN_ID, _UNIGRAM = 3, 40, 1
_CHARACTER_MAP = 2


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
        if not re.fullmatch(r"\d{1,9}", str(index)) or not isinstance(_content(token), str):
            raise InputError(f"{folder} lists the added token {token!r:.60} wrongly; restore it")
        flags = token if isinstance(token, dict) else {"content": token}
        added[int(index)] = _FLAGS | {k: flags[k] for k in (*_FLAGS, "content") if k in flags}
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
    formats.sniff(path)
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
    marks = [m if isinstance(m, str) else None for m in map(settings.get, _MARKS)]
    tokenizer = HuggingFaceTokenizer(definition | {"added_tokens": kept}, size, *marks)
    for token in kept:
        # The library numbers new tokens itself, so a gap would shift them.
        if token["id"] not in own and tokenizer.id_of(token["content"]) != token["id"]:
            raise InputError(
                f"the added token {token['content'][:40]!r} has id {token['id']:,}, which doesn't "
                f"fit the vocabulary in {path}; save the tokenizer again"
            )
    tokenizer.engine  # noqa: B018 (so that a bad definition is refused now)
    return tokenizer, max(n_base, kept[-1]["id"] + 1 if kept else 0)


def read_merges(path: Path) -> list[list[str]]:
    lines = filter(str.strip, read_lines(path))
    return [line.split() for line in lines if not line.startswith("#version")]


def read_lines(path: Path) -> list[str]:
    formats.sniff(path)
    formats.check_size(path, limits.MAX_WORD_LIST_BYTES, "a list of words")
    return "".join(decode([path.read_bytes()], str(path))).split("\n")


def _from_slow(path: Path, settings: Json) -> Json:
    """Each definition also gives "specials": the tokens that its class never splits."""
    readers = {".txt": (_word_pieces, _WORD_PIECES), ".json": (_byte_pairs, _BYTE_PAIRS)}
    define, classes = readers.get(path.suffix, (_xlnet, ("XLNet",)))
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


def _word_pieces(path: Path, settings: Json) -> Json:
    """BERT's vocab.txt, in which a token's id is its line's number."""
    words = [line.strip(" \t") for line in read_lines(path)]
    ids = {word: i for i, word in enumerate(words) if word}
    start, end = settings.get("cls_token") or "[CLS]", settings.get("sep_token") or "[SEP]"
    single = [(start, 0), ("A", 0), (end, 0)]
    return {
        "specials": ["[UNK]", "[PAD]", "[MASK]", start, end],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": settings.get("unk_token") or "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": _template(ids, single, [*single, ("B", 1), (end, 1)]),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_pairs(path: Path, settings: Json) -> Json:
    """GPT-2's vocab.json and merges.txt."""
    space = bool(settings.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": False}
    merges = [" ".join(pair) for pair in read_merges(path.with_name("merges.txt"))]
    return {
        "specials": ["<|endoftext|>"],
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": read_checked_json(path), "merges": merges},
        "decoder": byte_level,
    }


def _xlnet(path: Path, settings: Json) -> Json:
    """XLNet's spiece.model."""
    pieces, unknown, character_map = _read_unigrams(path)
    steps = [_replace("String", quotes, '"') for quotes in ("``", "''")]
    if not settings.get("keep_accents"):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case"):
        steps.append({"type": "Lowercase"})
    if character_map:
        encoded = base64.b64encode(character_map).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    steps.append(_replace("Regex", " {2,}", " "))
    spaces = {
        "type": "Metaspace",
        "replacement": "▁",
        "add_prefix_space": True,
        "prepend_scheme": "always",
    }
    # XLNet splits a comma from the number before it, so such pieces must never win.
    vocab = [
        [text, score - 100 * (text[-1:] == "," and text[-2:-1].isdigit())] for text, score in pieces
    ]
    first, second, last = [("A", 0), ("<sep>", 0)], [("B", 1), ("<sep>", 1)], [("<cls>", 2)]
    ids = {text: i for i, (text, _) in enumerate(pieces)}
    return {
        "specials": ["<s>", "</s>", "<unk>", "<sep>", "<pad>", "<cls>", "<mask>", "<eop>", "<eod>"],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": spaces,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": vocab},
        "post_processor": _template(ids, first + last, first + second + last),
        "decoder": spaces,
    }


def _read_unigrams(path: Path) -> tuple[list[tuple[str, float]], int, bytes]:
    """The pieces with their scores, the unknown piece's id, and the compiled normaliser."""
    formats.check_size(path, limits.MAX_WORD_LIST_BYTES, "a list of words")
    try:
        model = parse_message(path.read_bytes())
        pieces = [
            (piece[_TEXT][0].decode(), *struct.unpack("f", struct.pack("I", number(piece, _SCORE))))
            for piece in map(parse_message, model[_PIECES])
        ]
        trainer = parse_message(model[_TRAINER][0])
        normalizer = parse_message(model[_NORMALIZER][0])
        is_unigram = number(trainer, _MODEL_TYPE, _UNIGRAM) == _UNIGRAM
        found = pieces, number(trainer, _UNKNOWN_ID), b"".join(normalizer[_CHARACTER_MAP])
    except (AttributeError, DecodeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise formats.damaged(path, "it is not a SentencePiece model") from error
    if not is_unigram:
        raise InputError(f"{path} is not a unigram model; save the tokenizer.json of its tokenizer")
    return found


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _template(ids: dict[str, int], *forms: list[tuple[str, int]]) -> Json | None:
    """What surrounds one text, "A", and what a pair, "A" and "B". Each part has a token type."""
    specials = {name for form in forms for name, _ in form} - {"A", "B"}
    if specials - ids.keys():
        return None
    kinds = dict.fromkeys(specials, "SpecialToken") | {"A": "Sequence", "B": "Sequence"}
    single, pair = ([{kinds[n]: {"id": n, "type_id": t}} for n, t in form] for form in forms)
    tokens = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in sorted(specials)}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
