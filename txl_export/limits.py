"""Upper bounds, far above real use, that are checked before anything large is allocated."""

import functools
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path

from txl_export.errors import InputError

MAX_LAYERS = 512
MAX_HEADS = 1_024
MAX_WIDTH = 131_072
MAX_VOCAB = 16_777_216
MAX_CLUSTERS = 64
MAX_PARAMETERS = 20_000_000_000
MAX_MEM_LEN = 131_072
MAX_SEGMENT_LEN = 8_192
MAX_BATCH = 4_096
MAX_DOCUMENTS = 10_000_000
MAX_DOCUMENT_CHARACTERS = 16 * 2**20  # for `run`, which tokenizes a document whole
MAX_THREADS = 1_024
MAX_JSON_BYTES = 256 * 2**20
MAX_WORD_LIST_BYTES = 256 * 2**20
MAX_TENSORFLOW_INDEX_BYTES = 16 * 2**20
MAX_PICKLE_OPCODES = 50_000_000
MAX_PICKLED_MODULES = 100_000

# Where a container sees its own cap, under cgroups 2 and 1.
_CONTAINER_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_range(name: str, value: object, low: int, high: int) -> int:
    """Returns `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r:.40}; give a whole number from {low:,} to {high:,}")
    return int(value)


def check_choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise InputError(f"{name} is {value!r:.40}; give one of {', '.join(allowed)}")


def check_fits(what: str, n_bytes: int, remedy: str) -> None:
    """Refuses an allocation that this machine, or a cap on this process, could never hold."""
    if sys.platform == "win32":
        return
    import resource

    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    available = min([_machine_memory(), *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
    if n_bytes > available:
        needed, most = (f"{size / 2**30:,.1f} GiB" for size in (n_bytes, available))
        raise InputError(f"{what} needs {needed}, and this process can have {most}; {remedy}")


@functools.cache
def _machine_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_CAPS:
        with suppress(OSError, ValueError):  # absent, or "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
