"""Whatever is in a file, it loads or gets one line that says why not."""

import gzip
import json
import os
import pickle
import random
import zipfile

import pytest
import torch

from tests.checkpoints.tensorflow_writer import tensorflow_variables, write_bundle
from tests.checkpoints.writers import (
    ADAPTIVE,
    AUTHORS,
    assert_same,
    write_corpus,
    write_hugging_face,
    write_module,
    write_nvidia,
)
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint, save_checkpoint
from txl_export.errors import InputError

ROUNDS = int(os.environ.get("TXL_FUZZ_ROUNDS", "150"))
SMALL = {"n_layers": 1, "d_model": 8, "d_head": 2, "d_inner": 4}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1140884800\n"


def write_native(folder, checkpoint):
    save_checkpoint(checkpoint, folder / "own")
    return folder / "own" / "config.json"


def write_cache(folder, checkpoint):
    write_module(folder / "model.pt", checkpoint)
    return write_corpus(folder / "cache.pt")


def write_index(folder, checkpoint):
    write_bundle(folder / "model.ckpt-0", tensorflow_variables(checkpoint))
    return folder / "model.ckpt-0.index"


# Each writes a checkpoint and returns the file to spoil.
FILES = {
    "legacy": lambda folder, c: write_module(folder / "model.pt", c),
    "zip": lambda folder, c: write_nvidia(folder / "checkpoint_best.pt", c),
    "safetensors": lambda folder, c: write_hugging_face(folder, c) / "model.safetensors",
    "config": lambda folder, c: write_hugging_face(folder, c) / "config.json",
    "own-config": write_native,
    "index": write_index,
    "cache": write_cache,
}


@pytest.fixture
def original():
    return tiny_checkpoint(**AUTHORS, **ADAPTIVE, **SMALL)


def refusal(path):
    try:
        load_checkpoint(path)
    except InputError as error:
        message = str(error)
    else:
        return None
    assert "\n" not in message
    return message


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at, size = generator.randrange(len(data)), generator.choice([1, 1, 1, 4])
        source = generator.randrange(len(data))
        choices = [generator.randbytes(size), data[source : source + size], b"\xff" * size, b""]
        data[at : at + size] = generator.choice(choices)
    return bytes(data)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (LFS_POINTER, "Git LFS pointer"),
        (gzip.compress(b"weights", mtime=0), "unpack it"),
    ],
    ids=["empty", "html", "lfs", "gzip"],
)
def test_accidents_are_named(tmp_path, original, kind, content, message):
    path = FILES[kind](tmp_path, original)
    path.write_bytes(content)
    assert message in refusal(path.parent).replace(str(path), "")


@pytest.mark.parametrize("kind", ["legacy", "zip", "safetensors", "index"])
def test_truncation_anywhere_is_named(tmp_path, original, kind):
    path = FILES[kind](tmp_path, original)
    data = path.read_bytes()
    for size in [1, 2, 9, 20, *range(50, len(data), len(data) // 20), len(data) - 1]:
        path.write_bytes(data[:size])
        assert "truncated" in refusal(path), size


@pytest.mark.parametrize("container", ["zip", "legacy", *range(6)])
def test_a_pickle_that_names_os_system_runs_nothing(tmp_path, container):
    class Payload:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    path, saved = tmp_path / "model.pt", {"weights": Payload()}
    if isinstance(container, int):
        path.write_bytes(pickle.dumps(saved, container))
    else:
        torch.save(saved, path, _use_new_zipfile_serialization=container == "zip")
    assert "names 'os.system'" in refusal(path)
    assert not (tmp_path / "ran").exists()


def test_a_flipped_bit_in_a_zip_is_caught(tmp_path, original):
    path = write_module(tmp_path / "model.pt", original, zipped=True)
    data = bytearray(path.read_bytes())
    data[data.index(original.weights["embedding.tables.0"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert "checksum" in refusal(path)


def test_a_zip_without_checksums_loads(tmp_path, original):
    torch.serialization.set_crc32_options(False)
    try:
        path = write_module(tmp_path / "model.pt", original, zipped=True)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load_checkpoint(path), original)


def test_files_of_other_kinds(tmp_path):
    assert "holds no checkpoint" in refusal(tmp_path)
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("run/model.pt", "")
    assert "unpack it" in refusal(tmp_path / "download.zip")
    torch.save({"encoder.weight": torch.ones(2)}, tmp_path / "other.pt")
    assert "'encoder.weight'" in refusal(tmp_path / "other.pt")
    torch.save({"state": {}, "param_groups": []}, tmp_path / "optimizer.pt")
    assert "no model weights" in refusal(tmp_path / "optimizer.pt")


def test_a_huge_model_in_a_small_file_is_refused_before_allocation(tmp_path, original):
    write_hugging_face(tmp_path, original, d_inner=131_072, d_model=131_072, n_layer=512)
    assert "number of parameters" in refusal(tmp_path)


@pytest.mark.parametrize("kind", FILES)
def test_fuzzed_bytes(tmp_path, original, kind):
    path, generator = FILES[kind](tmp_path, original), random.Random(0)
    data, refused = path.read_bytes(), 0
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, generator))
        refused += refusal(path.parent) is not None
    assert refused > ROUNDS // 4


def test_fuzzed_index_entries_with_valid_checksums(tmp_path, original):
    variables, generator, refused = tensorflow_variables(original), random.Random(0), 0
    for _ in range(ROUNDS):
        write_bundle(
            tmp_path / "model.ckpt-0", variables, edit_block=lambda b: mutated(b, generator)
        )
        refused += refusal(tmp_path) is not None
    assert refused > ROUNDS // 4


def test_fuzzed_settings(tmp_path, original):
    path, generator = FILES["config"](tmp_path, original), random.Random(0)
    recorded, refused = json.loads(path.read_text()), 0
    keys = [*recorded, "output_projections", "embed_projections"]
    values = [
        None,
        True,
        0,
        -5,
        1,
        2.5,
        1e400,
        10**400,
        "8",
        "a\nb",
        [],
        [0],
        [3, 2],
        ["own"],
        [[1]],
        {},
    ]
    for _ in range(ROUNDS):
        changes = {generator.choice(keys): generator.choice(values) for _ in range(2)}
        path.write_text(json.dumps(recorded | changes))
        refused += refusal(tmp_path) is not None
    assert refused > ROUNDS // 4
