"""Runs the library's tests on a build with AddressSanitizer and UBSan, and warnings as errors.

make sanitize
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from txl_export.backends.cpu.compiler import LIBRARY, compile_library

FLAGS = ["-O1", "-g1", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TESTS = ["tests/fused", "tests/backends/test_pool.py", "--ignore=tests/fused/test_programs.py"]


def run_time(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "TXL_LIBRARY": str(
                compile_library(Path(folder, LIBRARY.name), compiler="g++", flags=FLAGS)
            ),
            # Python itself isn't instrumented, and never frees much of what it allocates.
            "LD_PRELOAD": f"{run_time('libasan.so')} {run_time('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        }
        command = [sys.executable, "-m", "pytest", "--capture=sys", "-n2", *TESTS, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
