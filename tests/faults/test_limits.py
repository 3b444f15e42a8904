"""Each limit is enforced before what it guards is allocated: these children have little memory to spare."""

import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.tensorflow_writer import tensorflow_variables, write_bundle
from tests.checkpoints.writers import AUTHORS, write_module
from tests.cli.running import copy_of_bundle, only_error, refusal, run, word_checkpoint
from tests.faults.children import command, in_child, memory_cap, needs_linux
from tests.tiny import tiny_checkpoint
from txl_export import limits
from txl_export.errors import InputError
from txl_export.storage.jsonfile import parse_json

MIB = 2**20
MANUAL = Path(__file__).parents[2] / "docs" / "cli.md"


def capped_refusal(*arguments, headroom=128 * MIB):
    outcome = in_child(command(*arguments), memory_cap(headroom))
    assert (outcome.status, outcome.stdout) == (2, ""), outcome.stderr
    return only_error(outcome.stderr)


def sparse_file(path, n_bytes):
    Path(path).touch()
    os.truncate(path, n_bytes)


def test_the_manual_states_every_limit():
    stated = re.findall(
        r"^\|.*\| ([\d,]+)[^|]*\| `(MAX_\w+)` \|$", MANUAL.read_text(), re.MULTILINE
    )
    actual = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert {name: int(value.replace(",", "")) for value, name in stated} == actual


@needs_linux
@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ("export lm1b-large -o out --mem-len {}", limits.MAX_MEM_LEN),
        ("export lm1b-large -o out --segment-len {}", limits.MAX_SEGMENT_LEN),
        ("export lm1b-large -o out --max-segment-len {}", limits.MAX_SEGMENT_LEN),
        ("export base -o out --set n_layers={}", limits.MAX_LAYERS),
        ("export base -o out --set n_heads={}", limits.MAX_HEADS),
        ("export base -o out --set d_inner={}", limits.MAX_WIDTH),
        ("export base -o out --set vocab_size={}", limits.MAX_VOCAB),
        ("bench b --batch 1,{}", limits.MAX_BATCH),
        ("bench b --mem-len {}", limits.MAX_MEM_LEN),
        ("score b text.txt --streams {}", limits.MAX_BATCH),
        ("score b text.txt --threads {}", limits.MAX_THREADS),
    ],
)
def test_one_over_a_limit(text, arguments, limit):
    copy_of_bundle("b")
    line = capped_refusal(*arguments.format(limit + 1).split())
    assert f"is {limit + 1}; give a whole number from" in line
    assert line.endswith(f" to {limit:,}")
    assert not Path("out").exists()


@needs_linux
def test_too_many_parameters_clusters_or_turns(bundle):
    huge = "--set", "n_layers=512", "--set", "d_inner=131072"
    assert f"to {limits.MAX_PARAMETERS:,}" in capped_refusal("inspect", "base", *huge)
    cutoffs = json.dumps(list(range(1, limits.MAX_CLUSTERS + 1)))
    assert "number of cutoffs" in capped_refusal("inspect", "base", "--set", f"cutoffs={cutoffs}")
    assert "turnovers times mem_len" in capped_refusal("parity", bundle, "--turnovers", 2**26)


@needs_linux
def test_within_the_limits_but_beyond_this_process(bundle):
    # The cap counts what the parent had mapped, so each of these is far beyond any such sum.
    large = "export", "base", "-o", "out", "--set", "n_layers=128", "--set", "d_inner=131072"
    assert re.search(
        r"this model needs [\d.]+ GiB, and this process can have", capped_refusal(*large)
    )
    longest = "--mem-len", limits.MAX_MEM_LEN, "--max-segment-len", limits.MAX_SEGMENT_LEN
    assert "lower --mem-len" in capped_refusal("export", word_checkpoint(), "-o", "out", *longest)
    assert not Path("out").exists()


@needs_linux
@pytest.mark.parametrize("backend", ["onnxruntime", "eager"])
def test_a_runtime_that_runs_out_of_memory_ends_with_a_remedy(backend):
    # Each stream's state is 0.3 MB, which is checked, and a layer's scores for it are 2 MB.
    run(
        "export",
        word_checkpoint(),
        "-o",
        "b",
        "--mem-len",
        1,
        "--max-segment-len",
        512,
        "--no-same-length",
    )
    np.save("ids.npy", np.ones((400, 513), np.uint8))
    flags = "--ids", "ids.npy", "--streams", 400, "--segment-len", 512, "--backend", backend
    outcome = in_child(command("score", "b", *flags), memory_cap(512 * MIB))
    assert (outcome.status, outcome.stdout, "Traceback" in outcome.stderr) == (2, "", False)
    assert outcome.stderr.startswith("Error: this needs more memory than is free")


@needs_linux
def test_json_that_is_too_large_is_not_read():
    sparse_file(copy_of_bundle("b") / "manifest.json", limits.MAX_JSON_BYTES + 1)
    assert "over the limit of 256 MiB" in capped_refusal("inspect", "b")
    assert "over the limit of 256 MiB" in capped_refusal(
        "inspect", "base", "--config", "b/manifest.json"
    )


@needs_linux
def test_a_word_list_or_an_index_that_is_too_large_is_not_read():
    Path("words.txt").write_text("the\ncat\n" * 1000)
    sparse_file("words.txt", limits.MAX_WORD_LIST_BYTES + 1)
    line = capped_refusal("inspect", word_checkpoint(), "--vocab", "words.txt", "--corpus", "wt103")
    assert "over the limit of 256 MiB for a list" in line
    write_bundle(Path("model.ckpt-0"), tensorflow_variables(tiny_checkpoint()))
    index = Path("model.ckpt-0.index")
    index.write_bytes(index.read_bytes().rjust(limits.MAX_TENSORFLOW_INDEX_BYTES + 1, b"\0"))
    assert "over the limit of 16 MiB" in capped_refusal("inspect", index)


@pytest.mark.parametrize(
    ("limit", "words"),
    [("MAX_PICKLE_OPCODES", "pickle opcodes"), ("MAX_PICKLED_MODULES", "modules")],
)
def test_a_pickle_with_too_much_in_it(monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 12)
    assert words in refusal("inspect", write_module(Path("model.pt"), tiny_checkpoint(**AUTHORS)))


def test_too_many_documents(bundle, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOCUMENTS", 2)
    line = refusal("score", bundle, "--jsonl", stdin='{"ids": [1, 2]}\n' * 3)
    assert "standard input:3 is 3; give a whole number from 1 to 2" in line


@needs_linux
def test_json_with_no_end_is_not_read_to_it(bundle, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 4 * MIB)
    Path("a.jsonl").write_text('{"text": "' + "a" * 5 * MIB)
    assert "a line over the limit" in capped_refusal("score", bundle, "a.jsonl")
    assert "/dev/zero" in capped_refusal("inspect", "base", "--config", "/dev/zero")


def test_nesting():
    with pytest.raises(InputError, match="it nests too deeply"):
        parse_json('{"a":' + "[" * 10**6 + "]" * 10**6 + "}", "it")


@needs_linux
def test_an_id_file_that_claims_more_than_it_holds_or_has_too_many_rows(bundle):
    def write(shape, n_bytes):
        with Path("ids.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": shape}
            )
            file.truncate(file.tell() + n_bytes)
        return capped_refusal("score", bundle, "--ids", "ids.npy")

    assert "not a complete .npy file" in write((2**40,), 100)
    rows = limits.MAX_DOCUMENTS + 1
    assert f"to {limits.MAX_DOCUMENTS:,}" in write((rows, 2), 2 * rows)


@needs_linux
@pytest.mark.parametrize("member", ["state.json", "mem_k_00"])
def test_a_state_that_would_unpack_to_too_much(bundle, member):
    with (
        zipfile.ZipFile(Path(__file__).parents[1] / "compatibility/v2/stream.state") as old,
        zipfile.ZipFile("big", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            new.writestr(name, bytes(64 * MIB) if name == member else old.read(name))
    line = capped_refusal("generate", bundle, "--load-state", "big", headroom=48 * MIB)
    assert "too large" in line


@needs_linux
def test_a_containers_cap_counts(monkeypatch):
    Path("none").write_text("max\n")
    Path("cap").write_text(f"{2**30}\n")
    monkeypatch.setattr(limits, "_CONTAINER_CAPS", ("absent", "none", "cap"))
    monkeypatch.setattr(limits, "_machine_memory", limits._machine_memory.__wrapped__)
    limits.check_fits("it", 2**30, "ask for less")
    with pytest.raises(InputError, match=r"it needs 2\.0 GiB, and this process can have 1\.0 GiB"):
        limits.check_fits("it", 2**31, "ask for less")
