"""Runs the command line in this process, and the small models that it is run on."""

import functools
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner

from tests.bundles import scratch_folder
from tests.checkpoints.writers import WORDS
from tests.tiny import tiny_checkpoint
from txl_export.bundle import Bundle
from txl_export.checkpoints import save_checkpoint
from txl_export.cli import cli
from txl_export.text.corpora import corpus_tokenizer

TOKENIZER = corpus_tokenizer(WORDS, "wt103")
TEXT = "The cat w1 w2 .\n\nthe w3 w4 w5 w6 w7 cat w8 .\nw9 w10 w11 the w12 w13 w14 w15 .\n"
ENVIRONMENT = os.environ | {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def run(*arguments, status=0, stdin=None):
    """Any exception, and any warning that Python would print by default, fails the test."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = CliRunner().invoke(
            cli, list(map(str, arguments)), stdin, prog_name="txl-export", catch_exceptions=False
        )
    hidden = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)
    assert [str(w.message) for w in caught if not issubclass(w.category, hidden)] == []
    assert status in (result.exit_code, None), result.output
    return result


def document(*arguments, **options):
    """All of standard output, as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json", **options).stdout, parse_constant=refuse)


def refusal(*arguments, status=2, **options):
    """The one line that a refused command prints."""
    result = run(*arguments, status=status, **options)
    assert result.stdout == ""
    return only_error(result.stderr)


def only_error(stderr):
    (line,) = stderr.splitlines()
    assert line.startswith("Error: ")
    return line


def command_line(*arguments):
    return [sys.executable, "-m", "txl_export", *map(str, arguments)]


def in_new_process(*arguments, **options):
    options = {"env": ENVIRONMENT, "capture_output": True, "text": True, "timeout": 300} | options
    return subprocess.run(command_line(*arguments), check=False, **options)


@functools.cache
def word_checkpoint(seed=0):
    folder = scratch_folder() / "checkpoint"
    save_checkpoint(tiny_checkpoint(seed, TOKENIZER), folder)
    return folder


@functools.cache
def word_bundle(seed=0):
    """Shared by many tests, so not to be changed."""
    folder = scratch_folder() / "bundle"
    run("export", word_checkpoint(seed), "-o", folder, "--max-segment-len", 8)
    return folder


def copy_of_bundle(destination):
    return Path(shutil.copytree(word_bundle(), destination))


def reseal(folder):
    """Make the manifest agree with files that were changed, as if export had written them so."""
    manifest = Bundle(folder).manifest
    Bundle.seal(folder, manifest.contract, manifest.source)


def bundle_with_a_wrong_weight(value):
    """Layer 0's feed-forward block is wrong, which first shows in layer 1's memory."""
    folder = copy_of_bundle("wrong")
    graph = onnx.load(folder / "body.onnx", load_external_data=False).graph
    (tensor,) = (t for t in graph.initializer if t.name == "layer_0/contract")
    with (folder / "weights.bin").open("r+b") as file:
        file.seek(onnx.external_data_helper.ExternalDataInfo(tensor).offset)
        file.write(np.full(400, value, np.float32).tobytes())
    reseal(folder)
    return folder
