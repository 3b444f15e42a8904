"""The onnxruntime-web example, under Node and as a page in Chromium."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.bundles import demo_bundle
from tests.examples.browser import text_on_the_page
from tests.install.prerequisites import missing
from tests.serving.harness import text_bundle
from txl_export import Sampler, load

EXAMPLE = Path(__file__).parents[2] / "examples" / "javascript"


def require_modules():
    if not shutil.which("node") or not (EXAMPLE / "node_modules").is_dir():
        missing("Node or onnxruntime-web is not installed; install Node, and run: make javascript")


def generate(bundle, prompt, max_tokens):
    require_modules()
    command = ["node", EXAMPLE / "generate.js", bundle.folder, prompt, str(max_tokens)]
    return subprocess.run(command, capture_output=True, timeout=300)


def greedy(bundle, prompt, max_tokens):
    return "".join(load(bundle).generate(prompt, max_tokens, Sampler(temperature=0)))


@pytest.mark.parametrize(
    ("make_bundle", "prompt"),
    [(demo_bundle, "“Très bien,” said Prince Andrew. " * 3), (text_bundle, "a prompt of segments")],
)
def test_it_matches_python_over_several_turns_of_the_memory(make_bundle, prompt):
    bundle = make_bundle()
    max_tokens = 3 * bundle.contract.capacity
    result = generate(bundle, prompt, max_tokens)
    assert (result.returncode, result.stderr) == (0, b"")
    expected = greedy(bundle, prompt, max_tokens)
    assert result.stdout.decode() == expected + "\n"
    # Otherwise an example that lost the memory would pass.
    assert expected != greedy(bundle, prompt[-1], max_tokens)


@pytest.mark.parametrize(
    ("kind", "prompt", "message"), [("words", "w1", b"byte model"), ("bytes", "~", b"lacks")]
)
def test_what_it_cannot_read_is_refused(kind, prompt, message):
    result = generate(text_bundle(kind), prompt, 1)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_page_matches_python_in_chromium():
    require_modules()
    bundle, prompt = demo_bundle(), "“Très bien,” said <b>Prince Andrew</b>. " * 3
    tokens = 60
    shown = text_on_the_page(EXAMPLE, bundle, prompt=prompt, tokens=tokens)
    assert shown == greedy(bundle, prompt, tokens)


def test_the_page_says_that_it_has_no_bundle():
    require_modules()
    assert "bundle/manifest.json is missing" in text_on_the_page(EXAMPLE, None, prompt="a")


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (EXAMPLE / "package-lock.json").read_text()
