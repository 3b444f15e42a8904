"""From a file, a folder, a TensorFlow prefix or a hub id to the file that leads to the weights."""

import codecs
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from txl_export import optional
from txl_export.checkpoints.contents import MODEL_TYPES
from txl_export.checkpoints.formats import json_in, sniff
from txl_export.checkpoints.recorded import FUSE
from txl_export.errors import InputError
from txl_export.storage.jsonfile import parse_json
from txl_export.text import TextFile

# In order of preference, where a folder has several.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HUGGING_FACE_WEIGHTS = tuple(
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
)
_USUAL_NAMES = (*HUGGING_FACE_WEIGHTS, "model.pt", "checkpoint_best.pt", "checkpoint_last.pt")
_SUFFIXES = (".bin", ".ckpt", ".index", ".pt", ".pth", ".safetensors")
_RARER_SUFFIXES = (".pt.tar", ".pth.tar", ".chkpt")
_NOT_WEIGHTS = re.compile(r"(cache|corpus|optimizer|scheduler|training_args|vocab|\.).*")
_TENSORFLOW_PART = re.compile(r"(.+)\.(?:meta|data-\d+-of-\d+)")
_TENSORFLOW_LATEST = re.compile(r"""^\s*model_checkpoint_path\s*:\s*(["'])(.*)\1""", re.MULTILINE)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)")
_POLICY, _RLLIB_RECORD = "policy_state.pkl", "rllib_checkpoint.json"
_SIGNPOSTS = ("config.json", "modules.json", _RLLIB_RECORD, "algorithm_state.pkl")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|transfo-xl-wt103|xlnet-(base|large)-cased", re.ASCII)
_HUB_TIMEOUT_SECONDS = 5
_SMALL_HUB_FILE = re.compile(r"(\d+_\w+/)?([\w.-]+\.json|merges\.txt|vocab\.\w+|spiece\.model)")


def locate_weights(path: Path) -> Path | None:
    """Returns None if nothing is at `path`."""
    folder = path if path.is_dir() else path.parent
    found = [
        name for name in ("manifest.json", "model.onnx", "fused.bin") if (folder / name).is_file()
    ]
    if found[1:] and found[0] == "manifest.json" and (path == folder or path.name in found):
        raise InputError(
            f"{folder} is an exported bundle, not a checkpoint; give the checkpoint it came from"
        )
    if not path.exists():
        index = Path(f"{path}.index")
        return index if index.exists() else None
    if path.is_dir() or path.name.endswith(_SIGNPOSTS):
        return _in_folder(folder)
    if path.name == "checkpoint":
        return _latest_index(folder) or path
    if part := _TENSORFLOW_PART.fullmatch(path.name):
        return folder / f"{part[1]}.index"
    if shard := _SHARD.fullmatch(path.name):
        return folder / f"{shard[1]}{shard[2]}.index.json"
    return path


def sentence_modules(folder: Path) -> list[tuple[str, Path]]:
    """Returns the class and the folder of each module of a sentence-transformers model."""
    if not (path := folder / "modules.json").exists():
        return []
    sniff(path)
    listed = parse_json(f'{{"": {TextFile(path).read()}}}', str(path))[""]
    with suppress(LookupError, TypeError):
        if listed and all(re.fullmatch(r"\.?|\w[\w.-]*", module["path"]) for module in listed):
            return [(str(m["type"]).rpartition(".")[2], folder / m["path"]) for m in listed]
    raise InputError(f"{path} doesn't list modules that lie in its own folder; restore it")


def refuse_other_model_type(config: Mapping[str, object], source: object) -> None:
    if config.get("model_type", "xlnet") not in MODEL_TYPES.values():
        raise InputError(
            f"{source} has model_type {config['model_type']!r:.40}, not 'transfo-xl' or 'xlnet'; for "
            f"a fork, give its --map, or for another model with this attention, {FUSE}"
        )


def is_hub_id(name: str) -> bool:
    """A name that ends like a file, or starts with a folder that exists, is a mistyped path."""
    path = Path(name)
    like_a_file = path.suffix in (*_SUFFIXES, ".json", ".pkl") or ".ckpt" in path.name
    return bool(_HUB_ID.fullmatch(name)) and not like_a_file and not Path(path.parts[0]).exists()


def fetch(repo_id: str, revision: str | None, notes: list[str]) -> Path:
    """Returns the folder of a model's files as they are on the hub now, by way of its cache."""
    hub = optional.require("huggingface_hub", "loading from the hub", "huggingface-hub")
    at: dict[str, Any] = {"revision": revision} if revision else {}
    try:  # one quick request first, without the retries that downloads get
        listing = hub.model_info(repo_id, timeout=_HUB_TIMEOUT_SECONDS, **at)
    except Exception as error:  # its HTTP client, and so its errors, change between releases
        names = (*ADAPTER_WEIGHTS, *HUGGING_FACE_WEIGHTS, "modules.json")
        hits = (hub.try_to_load_from_cache(repo_id, name, **at) for name in names)
        if cached := next((Path(hit).parent for hit in hits if isinstance(hit, str)), None):
            notes.append(
                f"The hub gave no answer, so this is the cached commit {cached.name[:12]}."
            )
            return cached
        raise InputError(
            f"{repo_id} is not a path here, nor in the hub's cache, and the hub didn't supply it "
            f"({type(error).__name__}); check the name and the connection"
        ) from error
    folders = set()
    for name in _files_to_download(file.rfilename for file in listing.siblings or ()):
        try:
            path = Path(hub.hf_hub_download(repo_id, name, **at))
        except Exception as error:
            raise InputError(
                f"{name} of {repo_id} didn't arrive ({type(error).__name__}); try again"
            ) from error
        folders.add(path.parents[name.count("/")])
        if name == "config.json":
            refuse_other_model_type(json_in(path.parent, name), repo_id)
    if len(folders) != 1:
        raise InputError(f"{repo_id} holds no model, or changed during the download; try again")
    return folders.pop()


def _files_to_download(listed: Iterable[str]) -> list[str]:
    """Picks one form of the weights. Their main file is last, so a cache that has it has all."""
    names = sorted(listed)
    weights = []
    for folder in sorted({m[0] for n in names if (m := re.match(r"\d+_\w+/|", n))}, reverse=True):
        forms = (folder + name for name in (*ADAPTER_WEIGHTS, *HUGGING_FACE_WEIGHTS))
        main = next((name for name in forms if name in names), "")
        weights += [n for n in names if _SHARD.sub(r"\1\2.index.json", n) == main and n != main]
        weights += [main] if main else []
    small = (name for name in names if _SMALL_HUB_FILE.fullmatch(name) and ".index." not in name)
    return [*small, *weights]


def _in_folder(folder: Path) -> Path:
    if (folder / _RLLIB_RECORD).is_file():
        return _policy(folder)
    # The authors' downloads keep the weights in model/, beside data/.
    places = [place for _, place in sentence_modules(folder)[:1]] or [folder, folder / "model"]
    for place in filter(Path.is_dir, places):
        usual = (place / name for name in (*ADAPTER_WEIGHTS, *_USUAL_NAMES))
        if weights := next(filter(Path.exists, usual), None) or _latest_index(place):
            return weights
        names = sorted(p.name for p in place.iterdir() if not _NOT_WEIGHTS.fullmatch(p.name))
        found = [name for name in names if name.endswith(_SUFFIXES)]
        found = found or [name for name in names if name.endswith(_RARER_SUFFIXES)]
        if len(found) == 1:
            return place / found[0]
        if found:
            raise InputError(
                f"{place} holds {len(found)} checkpoints ({found[0]!r} to {found[-1]!r}); name one"
            )
    refuse_other_model_type(json_in(folder, "config.json"), folder)
    raise InputError(
        f"{folder} holds no checkpoint; give a folder with model.safetensors, pytorch_model.bin, "
        "model.pt, checkpoint_best.pt or a TensorFlow .index file, or name the file"
    )


def _latest_index(folder: Path) -> Path | None:
    """Returns the index that TensorFlow's `checkpoint` file names, if the folder holds both."""
    with suppress(InputError, ValueError):
        if (folder / "checkpoint").is_file():
            found = _TENSORFLOW_LATEST.search(TextFile(folder / "checkpoint").read(2**20))
            # The path is from the machine that trained it, so only its last part counts.
            latest = codecs.escape_decode(found[2] if found else "")[0].decode()
            name = f"{PureWindowsPath(latest).name}.index"
            return next((entry for entry in folder.iterdir() if entry.name == name), None)
    return None


def _policy(folder: Path) -> Path:
    """Looks in an RLlib policy's own folder, or in an algorithm's, which has one for each policy."""
    found = [*folder.glob(_POLICY), *sorted(folder.glob(f"policies/*/{_POLICY}"))]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{folder} holds {len(found)} policies; name one, such as {found[0].parent}"
        )
    if json_in(folder, _RLLIB_RECORD).get("format") == "msgpack":
        raise InputError(f"{folder} is in RLlib's msgpack format; save it as cloudpickle instead")
    raise InputError(
        f"{folder} has no {_POLICY}; give a checkpoint of RLlib's old API stack, which has the GTrXL"
    )
