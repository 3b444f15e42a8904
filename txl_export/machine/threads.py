"""Whether this process may start more threads, for libraries that hang where it may not."""

import mmap
import os
import sys
import threading

from txl_export.errors import InputError

# glibc reserves a heap for each thread, up to eight for each core.
_HEAP_BYTES, _HEAPS_PER_CORE = 64 * 2**20, 8
_USUAL_STACK_BYTES = 8 * 2**20


def check_threads(count: int) -> None:
    """Refuse a count, this thread included, that `ulimit` or a container wouldn't allow."""
    if count < 2 or sys.platform != "linux":
        return
    done, started = threading.Event(), []
    try:
        _reserve_address_space(count - 1)
        for _ in range(count - 1):
            thread = threading.Thread(target=done.wait, daemon=True)
            thread.start()
            started.append(thread)
    except (OSError, RuntimeError, MemoryError):
        raise InputError(
            f"this process's limits leave no room for {count} threads; "
            "give a lower --threads, or raise the limits (see: ulimit -a)"
        ) from None
    finally:
        done.set()
        for thread in started:
            thread.join()


def _reserve_address_space(threads: int) -> None:
    """Python's own threads can hang when they start with no memory left, so this comes first."""
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK_BYTES)
        heaps = min(threads, _HEAPS_PER_CORE * (os.cpu_count() or 1))
        mmap.mmap(-1, threads * stack + heaps * _HEAP_BYTES, mmap.MAP_PRIVATE, prot=0).close()
