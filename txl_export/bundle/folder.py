"""A bundle on disk. Each file is checked against the manifest before its first use."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from txl_export.bundle import files
from txl_export.bundle.contract import Contract
from txl_export.bundle.integrity import check_file, describe_file, digest_of, external_files
from txl_export.bundle.manifest import FORMAT, Manifest, Source, holds_only
from txl_export.errors import InputError
from txl_export.optional import installed
from txl_export.storage import Location
from txl_export.storage.jsonfile import read_json
from txl_export.text import Tokenizer, tokenizer_from_dict

_REMEDY = "export the bundle again"


class Bundle:
    """A folder that `export` wrote. Each of its files is checked against the manifest when it is used."""

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder)
        if self.folder.name in (files.MANIFEST, files.MODEL) and self.folder.is_file():
            self.folder = self.folder.parent
        if not os.path.isfile(self.folder / files.MANIFEST):  # noqa: PTH113 (never raises)
            cause = f"has no {files.MANIFEST}" if os.path.lexists(self.folder) else "doesn't exist"
            cause = "is a file" if os.path.isfile(self.folder) else cause  # noqa: PTH113
            raise InputError(
                f"{self.folder} is not a bundle: it {cause}; make one with: txl-export export CHECKPOINT -o BUNDLE"
            )
        if any("\ud800" <= character <= "\udfff" for character in str(self.folder)):
            raise InputError(
                f"ONNX Runtime can't open {self.folder}, whose name isn't UTF-8; rename it"
            )
        self.manifest = Manifest.read(self.folder / files.MANIFEST)
        self.contract = self.manifest.contract
        self._root = self.folder.absolute()  # the process may change its folder later
        self._checked: dict[str, object] = {}

    @classmethod
    def seal(
        cls,
        folder: Path,
        contract: Contract,
        source: Source,
        tolerance: float | None = None,
        task: dict[str, Any] | None = None,
    ) -> Bundle:
        """Write the manifest for the files that are in a folder."""
        listed = {
            path.name: describe_file(path)
            for path in sorted(folder.iterdir())
            if path.name != files.MANIFEST
        }
        Manifest(contract, source, listed, tolerance, task or {}).write(folder / files.MANIFEST)
        return cls(folder)

    @staticmethod
    def is_bundle(folder: Path) -> bool:
        return holds_only(folder, files.MANIFEST, FORMAT)

    @property
    def graph_id(self) -> str:
        """Identifies model.onnx and its weights, and so what an engine was built from."""
        return digest_of([self.manifest.files.get(name) for name in (files.MODEL, files.WEIGHTS)])

    def path(self, name: str) -> Path:
        """A file of the bundle, checked. For a graph, so are the weights that it refers to."""
        if name not in self.manifest.files:
            raise InputError(f"{self.folder} has no {name}; {_REMEDY}, with --for all")
        path = self._root / name
        # The folder may have been replaced since the manifest was read.
        if (stamp := _stamp(path)) is None or stamp != self._checked.get(name):
            remedy = "load the bundle again" if name in self._checked else _REMEDY
            as_named = self.folder if self.folder.absolute() == self._root else self._root
            check_file(as_named, name, self.manifest.files[name], remedy)
            # Whatever opens a graph requires protobuf, so without it graphs are only copied.
            if path.suffix == ".onnx" and installed("google.protobuf"):
                _refuse_other_data(path)
            self._checked[name] = stamp
        if path.suffix == ".onnx":
            self.path(files.WEIGHTS)
        return path

    def describe(self) -> dict[str, Any]:
        """For reports."""
        contract, source = self.contract, self.manifest.source
        return {
            "kind": "bundle",
            "path": str(self.folder),
            "family": source.family,
            "checkpoint": source.location,
            "random_weights": source.random_weights,
            "lengths_origin": source.lengths,
            "parameters": contract.config.n_parameters,
            "bytes": sum(file["bytes"] for file in self.manifest.files.values()),
            "vocabulary": self.tokenizer.kind if self.tokenizer else None,
            "config": contract.config.to_dict(),
            **contract.to_dict(),
        }

    def verify(self) -> None:
        for name in self.manifest.files:
            self.path(name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if files.VOCABULARY not in self.manifest.files:
            return None
        return tokenizer_from_dict(read_json(self.path(files.VOCABULARY)))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.folder} has no vocabulary, so it can't use text; give ids, or export with --vocab"
            )
        return self.tokenizer


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Changes when the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _refuse_other_data(graph: Path) -> None:
    if strays := external_files(graph.read_bytes()) - {files.WEIGHTS.encode()}:
        stray = min(strays).decode(errors="replace")
        raise InputError(f"{graph} refers to {stray!r}, which is not part of the bundle; {_REMEDY}")
