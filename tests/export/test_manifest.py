"""What a bundle says about itself, and what it keeps to itself."""

import json
import logging
import subprocess
import sys

import pytest

from tests.bundles import tiny_bundle
from tests.tiny import tiny_checkpoint
from txl_export import InputError, check_parity, export_bundle, save_checkpoint
from txl_export.backends.validation import check_ids
from txl_export.bundle import Bundle


def stored(bundle):
    return json.loads((bundle.folder / "manifest.json").read_text())


@pytest.mark.parametrize("home", ["ada", "link"])
def test_the_home_folder_stays_private_and_parity_finds_the_checkpoint(home, tmp_path, monkeypatch):
    save_checkpoint(tiny_checkpoint(), tmp_path / "ada/model")
    (tmp_path / "ada/settings.json").write_text('{"norm_eps": 0.001}')
    (tmp_path / "link").symlink_to(tmp_path / "ada")
    monkeypatch.setenv("HOME", str(tmp_path / home))
    config = tmp_path / home / "settings.json"
    bundle = export_bundle(tmp_path / home / "model", tmp_path / "bundle", config=config).bundle
    assert stored(bundle)["source"]["location"] == "~/model"
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in bundle.folder.iterdir())
    assert check_parity(bundle.folder, reference="eager").passed


@pytest.mark.parametrize("home", ["/", "ad"])
def test_a_checkpoint_outside_the_home_folder_keeps_its_path(home, tmp_path, monkeypatch):
    save_checkpoint(tiny_checkpoint(), tmp_path / "ada")
    monkeypatch.setenv("HOME", str(tmp_path / home))
    bundle = export_bundle(tmp_path / "ada", tmp_path / "bundle").bundle
    assert stored(bundle)["source"]["location"] == str(tmp_path / "ada")


def test_every_bundle_has_the_current_version_and_keeps_its_options():
    plain, gelu = tiny_bundle()[0], tiny_bundle(activation="gelu")[0]
    assert stored(plain)["version"] == stored(gelu)["version"] == 3
    assert Bundle(gelu.folder).contract.config.activation == "gelu"


def test_only_a_graph_needs_protobuf():
    code = """
import sys
sys.modules["google"] = None
from txl_export.bundle import Bundle
bundle = Bundle(sys.argv[1])
print(*(bundle.path(name).name for name in bundle.manifest.files if not name.endswith(".onnx")))
"""
    command = [sys.executable, "-c", code, tiny_bundle()[0].folder]
    assert "weights.bin" in subprocess.check_output(command, text=True)


def test_export_leaves_logging_as_it_was(tmp_path):
    logging.disable(logging.INFO)
    try:
        export_bundle(tiny_checkpoint(), tmp_path / "bundle")
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("text", [b"\1\2", bytearray(b"\1\2")])
def test_bytes_are_never_taken_for_ids(text):
    with pytest.raises(InputError, match="which are text"):
        check_ids(text, 50)
