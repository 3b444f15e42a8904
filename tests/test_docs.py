"""The docs' commands and snippets run, in the order of their page, and their links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import txl_export
from tests.bundles import demo_bundle
from tests.tasks.oracles import copy_the_docs_models
from txl_export.cli import cli
from txl_export.tensorrt.target import builder_installed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# tests/install, tests/serving and tests/examples run the lines that start with other programs.
COMMAND = re.compile(r"""^(?:echo ["'](.*)["'] \| )?txl-export (.*)$""", re.MULTILINE)
NEEDS_A_GPU = re.compile(r"--engine|import tensorrt")


def steps_of(page):
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            yield "python", None, code
        else:
            yield from (("command", text, line) for text, line in COMMAND.findall(code))


@pytest.mark.parametrize("page", [p for p in PAGES if list(steps_of(p))], ids=lambda p: p.name)
def test_commands_and_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "models.md":
        copy_the_docs_models()
    steps, namespace = [step for step in steps_of(page) if not NEEDS_A_GPU.search(step[2])], {}
    if not any("export demo -o out/demo" in code for *_, code in steps):
        shutil.copytree(demo_bundle().folder, "out/demo")
    for kind, text, code in steps:
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif builder_installed() or not code.startswith("build"):
            result = CliRunner().invoke(cli, shlex.split(code, comments=True), text or None)
            assert result.exit_code == 0, f"txl-export {code}\n{result.output}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), f"{target}#{anchor}"


def test_the_reference_is_current():
    written = runpy.run_path(ROOT / "docs" / "write_reference.py")["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == written, "python docs/write_reference.py"


def test_type_checkers_see_every_public_name():
    stub = (ROOT / "txl_export" / "__init__.pyi").read_text()
    assert sorted(re.findall(r" as (\w+)$", stub, re.MULTILINE)) == txl_export.__all__


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []
