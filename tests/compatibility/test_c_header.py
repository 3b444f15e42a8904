"""txl.h keeps the promises in interface.c."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from txl_export.backends.cpu import compiler
from txl_export.backends.cpu.binding import library_path

PROMISES = Path(__file__).with_name("interface.c")
HEADER = compiler.HEADER.read_text()
FUNCTIONS = re.findall(r"^FUNCTION\([^,]+, (\w+)", PROMISES.read_text(), re.MULTILINE)


def complaints(header, folder):
    (folder / "txl.h").write_text(header)
    flags = ["-target", compiler.host_target(), "-std=c11", "-Wall", "-Werror", f"-I{folder}"]
    command = [*compiler.ZIG, "cc", *flags, "-c", PROMISES, "-o", folder / "interface.o"]
    ended = subprocess.run(command, capture_output=True, text=True)
    return ended.stderr or ended.returncode or ""


def test_structs_and_signatures_are_as_released(tmp_path):
    assert complaints(HEADER, tmp_path) == ""


def test_every_function_is_exported():
    library = ctypes.CDLL(str(library_path()))
    assert [name for name in FUNCTIONS if not hasattr(library, name)] == []


def test_additions_to_the_header_are_recorded():
    names = set(re.findall(r"\b(?:txl|TXL)_\w\w+", HEADER))
    assert names - set(re.findall(r"\w+", PROMISES.read_text())) == set()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("int64_t rows, length;", "int64_t length, rows;", "txl_batch.rows"),
        ("int64_t top_k;", "double top_k;", "txl_sampling.top_k"),
        ("} txl_options;", "int more; } txl_options;", "txl_options has another size"),
        ("TXL_NO_MEMORY = 4", "TXL_NO_MEMORY = 5", "TXL_NO_MEMORY has changed"),
        ("uint64_t* seed", "uint64_t seed", "txl_sample"),
        ("txl_feed(", "txl_read(", "txl_feed"),
    ],
)
def test_the_guard_notices_a_break(old, new, named, tmp_path):
    assert named in complaints(HEADER.replace(old, new), tmp_path)
