"""Upper bounds, far above real use, that are checked before anything large is allocated."""

from numbers import Integral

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
MAX_THREADS = 1_024
MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 64


def check_range(name: str, value: object, low: int, high: int) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give a whole number from {low:,} to {high:,}")
    return int(value)


def check_fits(what: str, n_bytes: int, remedy: str) -> None:
    """Refuse an allocation that this machine, or this process's cap, could never hold."""
    available = _memory_ceiling()
    if available is not None and n_bytes > available:
        raise InputError(
            f"{what} needs {n_bytes / 2**30:,.1f} GiB, and this process can have "
            f"{available / 2**30:,.1f} GiB; {remedy}"
        )


def _memory_ceiling() -> int | None:
    try:
        import os
        import resource
    except ImportError:  # Windows
        return None
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([physical, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
