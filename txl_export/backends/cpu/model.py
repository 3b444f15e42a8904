"""The library's handles for one bundle, which are freed together when nothing uses them."""

from __future__ import annotations

import ctypes
import os
import weakref

from txl_export.backends.cpu.binding import Options, library
from txl_export.bundle import Bundle, files
from txl_export.errors import InputError


class OpenModel:
    def __init__(
        self,
        bundle: Bundle,
        threads: int,
        memory_precision: str | None,
        instruction_set: str | None,
    ) -> None:
        self.library, self.handle = library(), ctypes.c_void_p()
        self.streams: dict[int, int | None] = {}  # by slot
        path = bundle.path(files.FUSED)
        names = (
            name and ascii(name)[1:-1].encode() for name in (memory_precision, instruction_set)
        )
        options = Options(threads, *(name or None for name in names))
        try:
            self.library.txl_open(
                os.fsencode(path.parent), *map(ctypes.byref, (options, self.handle))
            )
        except MemoryError as error:
            raise InputError(f"{error}; use fewer threads, or a lower precision") from error
        # At exit, a daemon thread may still be in a step.
        weakref.finalize(self, _close, self.library, self.handle, self.streams).atexit = False

        info = self.library.txl_describe(self.handle).contents
        self.stream_bytes: int = info.stream_bytes
        self.memory_precision: str = info.memory_precision.decode()
        self.instruction_set: str = info.instruction_set.decode()
        # The buffers that the library reads and fills are sized by the manifest.
        contract = bundle.contract
        input_width = 0 if contract.input == "tokens" else contract.input_width
        sizes = (
            contract.config.vocab_size,
            input_width,
            contract.hidden_width,
            len(contract.config.clusters),
        )
        if sizes != (info.vocab_size, info.input_width, info.hidden_width, info.clusters):
            raise InputError(f"{path} belongs to another model; export the bundle again")


def _close(loaded: ctypes.CDLL, handle: ctypes.c_void_p, streams: dict[int, int | None]) -> None:
    while streams:
        loaded.txl_stream_free(streams.popitem()[1])
    loaded.txl_close(handle)
