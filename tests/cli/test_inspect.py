import json
import shutil
from pathlib import Path

import onnx
import pytest

from tests.checkpoints.tensorflow_writer import tensorflow_variables, write_bundle
from tests.checkpoints.writers import HUGGING_FACE, write_hugging_face
from tests.cli.running import copy_of_bundle, document, refusal, run, word_checkpoint
from tests.tiny import tiny_checkpoint
from txl_export.bundle.contract import TensorSpec
from txl_export.tensorrt.manifest import Engine, EngineManifest, Shapes


def test_a_bundle_lists_what_its_graph_really_takes_and_gives(bundle):
    facts = document("inspect", bundle)
    graph = onnx.load(bundle / "model.onnx", load_external_data=False).graph
    assert [spec["name"] for spec in facts["inputs"]] == [value.name for value in graph.input]
    assert [spec["name"] for spec in facts["outputs"]] == [value.name for value in graph.output]
    assert facts["state_bytes"] == 8 + 4 * (2 * 18 * 16) * 4
    shown = " ".join(run("inspect", bundle).stdout.split())
    assert "mem_k_00 ... mem_v_01 float32 [batch, 2, 18, 16]" in shown
    assert "state bytes 9.2 kB" in shown
    for name in "manifest.json", "model.onnx", "body.onnx", "weights.bin":
        assert document("inspect", bundle / name) == facts


def test_a_checkpoint_and_its_bundle_agree(bundle):
    checkpoint, exported = document("inspect", word_checkpoint()), document("inspect", bundle)
    assert (checkpoint["kind"], exported["kind"]) == ("checkpoint", "bundle")
    for key in "family", "config", "parameters", "vocabulary", "lengths_origin":
        assert checkpoint[key] == exported[key]


def test_only_the_options_that_are_set_are_shown(bundle):
    assert "gated" not in run("inspect", bundle).stdout
    shown = run("inspect", "base", "--set", "activation=gelu").stdout
    assert "Options\n  activation  gelu\n" in shown


def test_placeholder_lengths_are_not_shown():
    write_bundle(Path("model.ckpt-0"), tensorflow_variables(tiny_checkpoint()))
    shown = " ".join(run("inspect", "model.ckpt-0").stdout.split())
    assert "lengths origin unknown" in shown
    assert "vocabulary none" in shown
    assert "mem_len" not in shown


def test_another_tools_manifest_does_not_make_a_bundle():
    folder = write_hugging_face(Path("hf"), tiny_checkpoint(**HUGGING_FACE))
    (folder / "manifest.json").write_text("{}")
    assert document("inspect", folder)["family"] == "huggingface"


def test_an_engine_by_its_folder_or_either_file():
    Path("e").mkdir()
    Path("e/model.engine").write_bytes(b"plan")
    shapes, specs = [Shapes(1, 4, 8, 8)], [TensorSpec("seen", "int64", ("batch", 1))]
    manifest = EngineManifest(
        "id", "fp32", "native", 0, False, "tensorrt", "10", 86, shapes, False, "no", specs, specs
    )
    Engine.seal(Path("e"), manifest)
    for path in "e", "e/model.engine", "e/engine.json":
        facts = document("inspect", path)
        assert (facts["kind"], facts["max_batch"], facts["sm"]) == ("engine", 4, 86)
    assert run("inspect", "e").stdout.startswith("Engine e\n")
    Path("e/model.engine").unlink()
    assert "model.engine is missing" in refusal("inspect", "e")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_and_manifests_that_an_editor_saved_again(encoding):
    folders = {
        "config.json": Path(shutil.copytree(word_checkpoint(), "c")),
        "manifest.json": copy_of_bundle("b"),
    }
    for name, folder in folders.items():
        before = document("inspect", folder)
        content = json.dumps(json.loads((folder / name).read_text()), indent="\t", sort_keys=True)
        (folder / name).write_text(content, encoding=encoding, newline="\r\n")
        assert document("inspect", folder) == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": ', '"version": "1", "was": ', "config.json has '1' for its version"),
        ('"version": ', '"version": 9', "upgrade"),
        ('"vocab_size": 50', '"vocab_size": NaN', "config.json: vocab_size is nan"),
        ("{", "// mine\n{", "config.json is not valid JSON"),
    ],
)
def test_a_config_that_was_edited_badly_is_named(old, new, words):
    config = Path(shutil.copytree(word_checkpoint(), "c"), "config.json")
    config.write_text(config.read_text().replace(old, new, 1))
    assert words in refusal("inspect", "c")


def test_bad_requests(bundle, text):
    assert "nowhere doesn't exist" in refusal("inspect", "nowhere")
    assert "holds no checkpoint" in refusal("inspect", ".")
    assert "is not a PyTorch" in refusal("inspect", text)
    assert "leave out --vocab" in refusal("inspect", bundle, "--vocab", text)
    assert "too long" in refusal("inspect", "a" * 300)
