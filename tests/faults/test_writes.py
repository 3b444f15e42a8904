"""Whatever happens while a result is written, the old one or the new one is there, whole."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from tests.cli.running import only_error, refusal, run, word_bundle, word_checkpoint
from tests.engine.engines import built, needs_rtx
from tests.faults.children import (
    before_each_change,
    command,
    contents,
    in_child,
    largest_file,
    needs_linux,
    obey_permissions,
    signal_at,
    small_disk,
    start,
)
from txl_export.bundle import Bundle
from txl_export.bundle.integrity import describe_file
from txl_export.storage import atomic
from txl_export.streams import load
from txl_export.tensorrt.manifest import Engine

pytestmark = needs_linux

OUT = Path("disk/out")
OLD, NEW, OTHER = 0, 1, 2


class Export:
    """Each version is a bundle of other weights."""

    def put(self, version):
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree(word_bundle(version), OUT)

    def arguments(self, version):
        return "export", word_checkpoint(version), "-o", OUT, "--for", "cpu", "--force"

    def found(self):
        bundle = Bundle(OUT)
        bundle.verify()
        assert Bundle.is_bundle(OUT)
        versions = [word_checkpoint(version).resolve() for version in (OLD, NEW, OTHER)]
        return versions.index(Path(bundle.manifest.source.location).resolve())


class Save:
    """Each version is a stream that has read more."""

    def put(self, version):
        run(*self.arguments(version))

    def arguments(self, version):
        prompt = ",".join(["1"] * (10 + version))
        return (
            "generate",
            word_bundle(),
            "--prompt-ids",
            prompt,
            "--max-tokens",
            0,
            "--save-state",
            OUT,
        )

    def found(self):
        return load(word_bundle()).restore(OUT).tokens_seen - 10


class Package:
    """Each version allows more streams."""

    def put(self, version):
        run(*self.arguments(version))

    def arguments(self, version):
        options = "--form", "native", "--max-streams", 1 + version, "--force"
        return "package", word_bundle(), "-o", OUT, *options

    def found(self):
        manifest = json.loads((OUT / "txl-export.json").read_text())
        assert {name: describe_file(OUT / name) for name in manifest["files"]} == manifest["files"]
        return manifest["max_streams"] - 1


@pytest.fixture(params=[Export, Save, Package])
def writer(request):
    word_checkpoint(NEW), word_checkpoint(OTHER)  # before any child needs them
    writer = request.param()
    writer.put(OLD)
    return writer


def beside():
    return [path.name for path in OUT.parent.iterdir() if path != OUT]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_stopped_before_each_change_to_the_disk(writer, number, status):
    found = []
    for change in itertools.count(1):
        outcome = in_child(command(*writer.arguments(NEW)), signal_at(change, number))
        found.append(writer.found())
        if outcome.status == 0:
            break
        assert outcome.status == status, outcome.stderr
        assert "Traceback" not in outcome.stderr
        for draft in beside():
            assert number == signal.SIGKILL
            assert draft.startswith(".txl-draft-")
            shutil.rmtree(OUT.parent / draft)
        if found[-1] == NEW:
            writer.put(OLD)
    assert found == sorted(found)
    assert found.count(OLD) > 4
    assert found.count(NEW) > 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_polite_stop_leaves_no_draft(writer, number):
    def stop_once_written(path):
        signal.raise_signal(number)

    outcome = in_child(
        command(*writer.arguments(NEW)), lambda: setattr(atomic, "_flush", stop_once_written)
    )
    assert (outcome.status, writer.found(), beside()) == (128 + number, OLD, [])
    assert outcome.stderr.endswith("Interrupted.\n") == (number == signal.SIGINT)


def test_killed_in_the_middle_of_a_write_and_then_run_again(writer, monkeypatch):
    outcome = in_child(command(*writer.arguments(NEW)), largest_file(2000, kills=True))
    assert (outcome.status, writer.found(), len(beside())) == (-signal.SIGXFSZ, OLD, 1)
    monkeypatch.setattr(atomic, "_GRACE_SECONDS", -1)
    run(*writer.arguments(NEW))
    assert (writer.found(), beside()) == (NEW, [])


def test_a_killed_first_export_leaves_no_bundle():
    word_checkpoint(NEW)
    outcome = in_child(command(*Export().arguments(NEW)), largest_file(2000, kills=True))
    assert (outcome.status, OUT.exists()) == (-signal.SIGXFSZ, False)


def test_a_limit_on_file_size(writer):
    outcome = in_child(command(*writer.arguments(NEW)), largest_file(2000))
    assert (outcome.status, writer.found(), beside()) == (2, OLD, [])
    assert f"can't write {OUT}: File too large" in outcome.stderr


def test_a_disk_that_fills_at_any_point(writer):
    def attempts():
        writer.put(OLD)
        filler, messages = OUT.with_name("filler"), []
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**20))
        while (outcome := in_child(command(*writer.arguments(NEW)))).status:
            assert (outcome.status, writer.found(), beside()) == (2, OLD, ["filler"])
            messages.append(outcome.stderr.splitlines()[-1])
            os.truncate(filler, filler.stat().st_size - 3 * 4096)
        assert writer.found() == NEW
        print(*set(messages))

    outcome = in_child(attempts, small_disk(OUT.parent, 2**20))
    assert outcome.status == 0, outcome.stderr
    assert outcome.stdout == (
        f"Error: can't write {OUT}: No space left on device; free some space or choose another disk\n"
    )


def test_a_read_only_folder(writer):
    before = contents(OUT.parent)
    OUT.parent.chmod(0o555)
    outcome = in_child(command(*writer.arguments(NEW)), obey_permissions)
    OUT.parent.chmod(0o755)
    assert (outcome.status, outcome.stdout, contents(OUT.parent)) == (2, "", before)
    assert f"can't write {OUT}: Permission denied" in only_error(outcome.stderr)


def test_a_read_only_bundle_still_runs(text):
    Export().put(OLD)
    for path in (*OUT.iterdir(), OUT, OUT.parent):
        path.chmod(0o555)
    outcome = in_child(command("score", OUT, text), obey_permissions)
    OUT.parent.chmod(0o755), OUT.chmod(0o755)
    assert (outcome.status, "perplexity" in outcome.stdout) == (0, True)


def test_a_mount_point_is_refused_before_the_work():
    OUT.mkdir(parents=True)
    outcome = in_child(command("export", "nowhere", "-o", OUT), small_disk(OUT, 2**20))
    assert "mount point" in only_error(outcome.stderr)


def with_a_rival(monkeypatch, rival):
    """Run `rival` when the next writer's draft is complete, and not yet in place."""
    flush = atomic._flush

    def flush_after_the_rival(path):
        monkeypatch.setattr(atomic, "_flush", flush)
        rival()
        flush(path)

    monkeypatch.setattr(atomic, "_flush", flush_after_the_rival)
    monkeypatch.setattr(atomic, "_GRACE_SECONDS", -1)  # only its lock protects the draft


def test_of_two_writers_the_last_to_finish_wins(writer, monkeypatch):
    def rival():
        assert in_child(command(*writer.arguments(OTHER))).status == 0
        assert writer.found() == OTHER

    with_a_rival(monkeypatch, rival)
    run(*writer.arguments(NEW))
    assert (writer.found(), beside()) == (NEW, [])


@pytest.mark.parametrize("kind", [Export, Package])
def test_without_force_the_first_to_finish_wins(monkeypatch, kind):
    writer = kind()
    with_a_rival(monkeypatch, lambda: writer.put(OTHER))
    assert "--force" in refusal(*writer.arguments(NEW)[:-1])
    assert (writer.found(), beside()) == (OTHER, [])


def test_writers_that_race(writer):
    def in_step(count):
        os.sched_yield()

    waits = [
        start(command(*writer.arguments(v)), before_each_change(in_step)) for v in (NEW, OTHER) * 2
    ]
    assert [wait().status for wait in waits] == [0] * 4
    assert (writer.found(), beside()) in ((NEW, []), (OTHER, []))


def test_a_file_added_during_an_export_is_not_lost(monkeypatch):
    writer = Export()
    writer.put(OLD)
    with_a_rival(monkeypatch, (OUT / "notes.txt").touch)
    assert "even --force" in refusal(*writer.arguments(NEW))
    (OUT / "notes.txt").unlink()
    assert writer.found() == OLD


@pytest.mark.parametrize("fails", [False, True])
def test_a_system_that_cannot_swap_folders(monkeypatch, fails):
    writer, rename = Export(), Path.rename
    writer.put(OLD)

    def rename_unless_a_draft(path, target):
        if fails and ".txl-draft-" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(atomic, "ctypes", type("NoLibc", (), {"CDLL": lambda name: None}))
    monkeypatch.setattr(Path, "rename", rename_unless_a_draft)
    run(*writer.arguments(NEW), status=2 * fails)
    assert (writer.found(), beside()) == (OLD if fails else NEW, [])


def test_a_private_state_stays_private():
    Save().put(OLD)
    OUT.chmod(0o600)
    Save().put(NEW)
    assert (Save().found(), stat.S_IMODE(OUT.stat().st_mode)) == (NEW, 0o600)


def test_a_full_temporary_folder_is_named(bundle):
    Path("long.txt").write_text("the cat " * 5000)
    Path("tmp").mkdir()
    outcome = in_child(
        command("score", bundle, "long.txt"),
        small_disk(Path("tmp"), 4096),
        lambda: setattr(tempfile, "tempdir", "tmp"),
    )
    assert outcome.status == 2
    assert "No space left on device; free some space, or set TMPDIR" in only_error(outcome.stderr)


def building():
    return (
        "build",
        built()[0].folder,
        "-o",
        OUT,
        "--sm",
        86,
        "--parts",
        "whole",
        "--optimization-level",
        0,
    )


@needs_rtx
def test_a_build_on_a_full_disk_keeps_the_old_engine():
    old = built()[1].engine.folder

    def attempt():
        shutil.copytree(old, OUT)
        with pytest.raises(OSError, match="No space"):
            OUT.with_name("filler").write_bytes(bytes(2**25))
        outcome = in_child(command(*building(), "--force"))
        assert (outcome.status, contents(OUT), beside()) == (2, contents(old), ["filler"])
        print(only_error(outcome.stderr))

    OUT.parent.mkdir()
    outcome = in_child(attempt, small_disk(OUT.parent, 2**24))
    assert f"can't write {OUT}: No space left on device" in outcome.stdout, outcome.stderr


@needs_rtx
@pytest.mark.parametrize("force", [False, True])
def test_a_build_that_meets_a_second_writer(monkeypatch, force):
    rival = built()[1].engine
    with_a_rival(monkeypatch, lambda: shutil.copytree(rival.folder, OUT))
    run(*building(), "--max-batch", 5, *["--force"] * force, status=0 if force else 2)
    assert (Engine(OUT).max_batch, beside()) == (5 if force else rival.max_batch, [])
