"""What transformers and Ray saved and computed, each in a Python of its own, once for the run."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.bundles import scratch_folder
from tests.install.prerequisites import missing
from txl_export import export_bundle

ROOT = Path(__file__).parents[2]
BACKENDS = ("onnxruntime", "fused")
SEGMENT = 16  # as in xlnet_oracle.py


def run_in(environment, *arguments):
    python = ROOT / f".venv-{environment}" / "bin" / "python"
    if not python.exists():
        missing(f"{python.parents[1].name} isn't installed; make test installs it")
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [python, *map(str, arguments)], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@functools.cache
def _saved(environment, script):
    folder = scratch_folder()
    run_in(environment, Path(__file__).with_name(script), folder)
    return folder


def xlnet(name):
    return _saved("transformers", "xlnet_oracle.py") / name


def finetuned(name):
    return _saved("finetuning", "finetuning_oracle.py") / name


def policy(name):
    return _saved("rllib", "rllib_oracle.py") / name


def copy_with(folder, destination, name="config.json", **changes):
    """A copy of a model's folder, with changes to one of its JSON files."""
    path = shutil.copytree(folder, destination) / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return destination


def recorded(checkpoint):
    return json.loads(checkpoint.with_suffix(".json").read_text())


@functools.cache
def xlnet_bundle(name, **options):
    return export_bundle(
        xlnet(name), scratch_folder(), segment_len=SEGMENT, **{"max_length": 80} | options
    ).bundle


@functools.cache
def agent_bundle(name, **options):
    return export_bundle(policy(name), scratch_folder(), **options).bundle


def copy_the_docs_models():
    """Into the current folder, under the names that docs/models.md gives them."""
    shutil.copytree(xlnet("classifier"), "my-classifier")
    shutil.copytree(xlnet("answerer"), "my-answerer")
    shutil.copytree(policy("plain"), "my-policy")
    Path("reviews.csv").write_text('id,review\n1,The cat sat on the mat.\n2,\n3,"No, a dog ran."\n')
