import runpy

import torch
from click.testing import CliRunner

from tests.bundles import demo_bundle
from tests.upstream import CORPORA, needs_upstream
from txl_export import load, load_checkpoint
from txl_export.resources import DEMO_CHECKPOINT


def test_it_is_small():
    assert sum(path.stat().st_size for path in DEMO_CHECKPOINT.iterdir()) <= 5_000_000


@needs_upstream
def test_it_has_the_held_out_result_of_its_model_card():
    held_out = (CORPORA / "war-and-peace.txt").read_bytes()[-100_000:]
    bits = load(demo_bundle()).score(held_out).bits_per_token
    assert bits <= 2.0
    assert f"{bits:.3f} bits per byte" in (DEMO_CHECKPOINT.parent / "README.md").read_text()


def test_its_training_script_writes_a_checkpoint_of_its_shape(tmp_path):
    main = runpy.run_path(str(DEMO_CHECKPOINT.parent / "train_demo.py"))["main"]
    main.callback.__globals__.update(HELD_OUT=300, BATCH=1)
    (tmp_path / "text").write_bytes(b"to be or not " * 100)
    arguments = [str(tmp_path / "text"), "-o", str(tmp_path / "model"), "--steps", "2"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert "bits per byte on the last 300 bytes" in result.output
    trained = load_checkpoint(tmp_path / "model")
    assert trained.config == load_checkpoint("demo").config
    assert all(torch.isfinite(tensor).all() for tensor in trained.weights.values())
