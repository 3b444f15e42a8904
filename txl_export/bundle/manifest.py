"""manifest.json: what a bundle is, where it came from and which files make it up."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from txl_export.bundle.contract import Contract
from txl_export.bundle.integrity import digest_of
from txl_export.errors import InputError
from txl_export.model import ModelConfig
from txl_export.storage.jsonfile import check_format, read_json, write_json
from txl_export.version import VERSION

FORMAT = "txl-export bundle"
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Source:
    """The checkpoint behind a bundle. Nothing needs it to exist any more."""

    family: str
    location: str
    fingerprint: str
    lengths: str  # "evaluation", "training" or "given"
    random_weights: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # what else loading it took

    def __post_init__(self) -> None:
        texts = self.family, self.location, self.fingerprint, self.lengths
        if not (
            all(isinstance(text, str) for text in (*texts, self.options.get("config", "")))
            and isinstance(self.options.get("overrides", {}), dict)
        ):
            raise TypeError("a field of the source has the wrong type")

    def with_paths(self, change: Callable[[str], str]) -> Source:
        options = {k: change(v) if isinstance(v, str) else v for k, v in self.options.items()}
        return replace(self, location=change(self.location), options=options)


@dataclass(frozen=True)
class Manifest:
    contract: Contract
    source: Source
    files: dict[str, dict[str, Any]]  # name: {"bytes", "sha256"}
    tolerance: float | None = None  # for parity, if export was given one
    task: dict[str, Any] = field(default_factory=dict)  # what the outputs mean, such as labels
    version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        content = {
            "model": self.contract.config.to_dict(),
            "graph": self.contract.to_dict(),
            "source": asdict(self.source.with_paths(_hide_home)),
            "files": self.files,
            "tolerance": self.tolerance,
            "task": self.task,
        }
        write_sealed(path, FORMAT, self.version, content)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        document = read_sealed(path, FORMAT, FORMAT_VERSION)
        try:
            contract = Contract.from_dict(
                ModelConfig.from_dict(document["model"]), document["graph"]
            )
            files = {
                name: {"bytes": int(file["bytes"]), "sha256": file["sha256"]}
                for name, file in document["files"].items()
            }
            tolerance = None if document["tolerance"] is None else float(document["tolerance"])
            task = {**document.get("task", {})}
            source = Source(**document["source"]).with_paths(_restore_home)
            return cls(contract, source, files, tolerance, task, document["version"])
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{path} is malformed ({error!r}); export the bundle again") from error


def _hide_home(path: str) -> str:
    """Bundles are passed around, and a home folder's name is usually its owner's."""
    home = Path(_restore_home("~"))
    for spelling in (home, home.resolve()):
        if spelling != spelling.parent and Path(path).is_relative_to(spelling):
            return ("~" / Path(path).relative_to(spelling)).as_posix()
    return path


def _restore_home(path: str) -> str:
    return os.path.expanduser(path) if Path(path).parts[:1] == ("~",) else path  # noqa: PTH111 (never raises)


def write_sealed(path: Path, format_name: str, version: int, content: Mapping[str, Any]) -> None:
    """Write JSON that states its format and carries a checksum of itself."""
    document = {
        "format": format_name,
        "version": version,
        "producer": f"txl-export {VERSION}",
        **content,
    }
    write_json(path, document | {"checksum": digest_of(document)})


def read_sealed(path: Path, format_name: str, newest: int) -> dict[str, Any]:
    document = read_json(path)
    check_format(document, format_name, newest, str(path))
    if document.pop("checksum", None) != digest_of(document):
        raise InputError(f"{path} was altered: its checksum differs; restore it, or make it again")
    return document


def holds_only(folder: Path, manifest_name: str, format_name: str) -> bool:
    """Whether a folder has a manifest of this format, and no file that the manifest doesn't list."""
    try:
        document = read_json(folder / manifest_name)
    except InputError:
        return False
    listed = document.get("files")
    if document.get("format") != format_name or not isinstance(listed, dict):
        return False
    return all(
        path.relative_to(folder).as_posix() in (manifest_name, *listed) or _is_incidental(path)
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    )


def _is_incidental(path: Path) -> bool:
    """Python and file browsers leave these in any folder that they open."""
    compiled = path.parent.name == "__pycache__" and path.suffix == ".pyc"
    return compiled or path.name in (".DS_Store", "Thumbs.db")
