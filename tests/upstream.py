"""Checkpoints and text from the upstream implementations, kept outside the repository."""

import json
import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("TXL_TEST_DATA", Path(__file__).parents[2] / "shared"))
CHECKPOINTS = SHARED / "checkpoints"
CORPORA = SHARED / "corpora"

needs_upstream = pytest.mark.skipif(
    not CHECKPOINTS.is_dir(), reason="the upstream checkpoints are absent; set TXL_TEST_DATA"
)

NAMES = [
    "authors-pt-adaptive",
    "authors-pt-bytes",
    "authors-pt-odd-prenorm",
    "authors-pt-plain",
    "authors-pt-wikitext",
    "authors-tf-adaptive",
    "authors-tf-plain",
    "hf-bin-prenorm",
    "hf-safetensors",
    "nvidia-adaptive",
    "nvidia-base",
]


def expected(name):
    """The checkpoint's path, and what its own code computed."""
    record = json.loads((CHECKPOINTS / name / "expected.json").read_text())
    return CHECKPOINTS / name / record["checkpoint"], record


def lengths_of(run):
    return {key: run[key] for key in ("segment_len", "mem_len", "clamp_len", "same_length")}
