"""Models on the Hugging Face hub, by way of its own cache."""

import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from txl_export import optional
from txl_export.checkpoints.contents import read_checked_json
from txl_export.checkpoints.foreign import refuse_other_model_type
from txl_export.checkpoints.locate import HUGGING_FACE_WEIGHTS, WEIGHTS_SUFFIXES
from txl_export.checkpoints.vocabulary import HUGGING_FACE_VOCABULARIES
from txl_export.errors import InputError

TIMEOUT_SECONDS = 5

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|transfo-xl-wt103|xlnet-(base|large)-cased", re.ASCII)
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "merges.txt",
    *HUGGING_FACE_VOCABULARIES,
)


def is_hub_id(name: str) -> bool:
    """A name that ends like a file, or starts with a folder that exists, is a mistyped path."""
    path = Path(name)
    like_a_file = path.suffix in (*WEIGHTS_SUFFIXES, ".json", ".pkl") or ".ckpt" in path.name
    return bool(_ID.fullmatch(name)) and not like_a_file and not Path(path.parts[0]).exists()


def fetch(repo_id: str) -> Path:
    """The folder of a model's files, downloaded unless the cache has them."""
    hub = optional.require("huggingface_hub", "loading from the hub", "huggingface-hub")
    cached = None
    try:
        hits = (hub.try_to_load_from_cache(repo_id, name) for name in HUGGING_FACE_WEIGHTS)
        cached = next((Path(hit).parent for hit in hits if isinstance(hit, str)), None)
        # transformers may have fetched the model and not its tokenizer.
        if cached and any((cached / name).exists() for name in HUGGING_FACE_VOCABULARIES):
            return cached
        return _download(hub, repo_id)
    except InputError:
        raise
    except Exception as error:  # its HTTP client, and so its errors, change between releases
        if cached:
            return cached
        raise InputError(
            f"{repo_id} is not a path here, nor in the hub's cache, and the hub didn't supply it "
            f"({type(error).__name__}); check the name and the connection"
        ) from error


def _download(hub: ModuleType, repo_id: str) -> Path:
    # One quick request first, without the retries that downloads get.
    listing = hub.model_info(repo_id, timeout=TIMEOUT_SECONDS)
    config = Path(hub.hf_hub_download(repo_id, "config.json"))
    refuse_other_model_type(read_checked_json(config), repo_id)
    for name in _files_to_download(file.rfilename for file in listing.siblings or ()):
        hub.hf_hub_download(repo_id, name)
    return config.parent


def _files_to_download(listed: Iterable[str]) -> list[str]:
    """One form of the weights. Their main file is last, so a cache that has it has everything."""
    names = set(listed)
    small = [name for name in _TOKENIZER_FILES if name in names]
    for weights in HUGGING_FACE_WEIGHTS:
        if weights in names:
            stem, suffix = weights.split(".")[:2]
            shard = re.compile(rf"{stem}-\d+-of-\d+\.{suffix}")
            shards = sorted(filter(shard.fullmatch, names)) if weights.endswith(".json") else []
            return [*small, *shards, weights]
    return []
