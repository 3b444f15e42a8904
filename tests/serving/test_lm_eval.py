"""lm-eval's local-completions, on a local task, gives the log-likelihoods of `score`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.bundles import demo_bundle
from tests.cli.running import document
from tests.install.prerequisites import missing
from tests.serving.http_server import served

VENV = Path(os.environ.get("TXL_LM_EVAL_VENV") or Path(__file__).parents[2] / ".venv-lm-eval")
QUESTIONS = [
    {"context": "He looked at Prince", "candidates": [" Andrew", " table", " xqzt"], "id": 0},
    {
        "context": "Natásha said that she was " * 4 + "very",
        "candidates": [" of", " glad"],
        "id": 1,
    },
]
TASK = {
    "task": "endings",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "endings.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "context",
    "doc_to_choice": "candidates",
    "doc_to_target": "id",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}],
}
# The command line would first index the thousands of tasks that come with it.
PROGRAM = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

tasks = TaskManager(include_path=".", include_defaults=False)
found = simple_evaluate(
    "local-completions", {"base_url": sys.argv[1], "model": "demo"}, tasks=["endings"],
    task_manager=tasks, batch_size=2, bootstrap_iters=0,
)
print(json.dumps([sample["filtered_resps"] for sample in found["samples"]["endings"]]))
"""


def test_log_likelihoods(tmp_path):
    python, bundle = VENV / "bin" / "python", demo_bundle()
    if not python.exists():
        missing(f"{VENV} has no lm-eval; run: make .venv-lm-eval/.installed")
    (tmp_path / "endings.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "endings.yaml").write_text(json.dumps(TASK))
    offline = dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"
    )
    with served(bundle) as server:
        done = subprocess.run(
            [python, "-c", PROGRAM, f"{server.url}/v1/completions"],
            cwd=tmp_path,
            env={"PATH": os.defpath, "HOME": str(tmp_path), **offline},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    ours = document("score", bundle.folder, tmp_path / "endings.jsonl")["documents"]
    for theirs, own in zip(json.loads(done.stdout.splitlines()[-1]), ours, strict=True):
        expected = [-candidate["total_nll"] for candidate in own["candidates"]]
        assert [log_likelihood for log_likelihood, _ in theirs] == pytest.approx(expected, abs=1e-3)
