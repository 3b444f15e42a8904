"""Global and shared memory, which refuse what would go wrong on a GPU, or might."""

import itertools

import numpy as np

_ARENA_BYTES = 2**30
_GAP = 2**16  # between allocations, so that running off one doesn't land in the next
_BASES = itertools.count(0x7000_0000_0000, 2 * _ARENA_BYTES)


class Fault(AssertionError):
    """The simulated program did something that a GPU doesn't allow, or doesn't define."""


def _rows(array, addresses, size):
    """Returns `size` bytes at each of these aligned addresses."""
    return np.take(array.reshape(-1, size), addresses // size, axis=0)


def _set_rows(array, addresses, rows):
    size = rows.shape[1]
    array.view(f"V{size}")[addresses // size] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]


def _check_aligned(addresses, size):
    if (addresses & size - 1).any():
        raise Fault("a misaligned address")


class GlobalMemory:
    """Addresses are never used twice, and new memory is full of NaN."""

    def __init__(self):
        self.base, self.bytes = next(_BASES), np.empty(_ARENA_BYTES, np.uint8)
        self.allocations, self._used = {}, _GAP

    def allocate(self, n_bytes):
        address = self.base + self._used
        self._used += -(-n_bytes // 256) * 256 + _GAP
        self.allocations[address] = n_bytes
        self.at(address, n_bytes)[:] = 0xFF
        return address

    def at(self, address, n_bytes):
        if not any(
            a <= address and address + n_bytes <= a + n for a, n in self.allocations.items()
        ):
            raise Fault(f"{n_bytes} bytes at {address:#x} are outside every allocation")
        return self.bytes[address - self.base :][:n_bytes]


class GlobalTraffic:
    """One launch's accesses. They are kept, and searched for races when it ends."""

    def __init__(self, memory):
        self._bytes, self._base = memory.bytes, memory.base
        self._starts, sizes = np.array(sorted(memory.allocations.items()), np.int64).T
        self._ends = self._starts + sizes
        self._log, self._written = [], np.zeros(len(sizes), bool)
        self._atomics = {}  # by block: the address, its place in their order, and the barriers before

    def read(self, threads, lanes, addresses, size):
        return _rows(self._bytes, self._note(threads, lanes, addresses, size, None), size)

    def write(self, threads, lanes, addresses, rows):
        _set_rows(self._bytes, self._note(threads, lanes, addresses, rows.shape[1], rows), rows)

    def add(self, threads, lanes, addresses, amounts):
        """Adds atomically, with release and acquire, and returns the old values."""
        words, old = self._bytes.view(np.uint32), np.zeros(len(lanes), np.uint32)
        self._allocation_of(addresses, 4)
        for i, (lane, word) in enumerate(zip(lanes, (addresses - self._base) // 4, strict=True)):
            old[i], words[word] = words[word], words[word] + amounts[i]
            barriers = threads.barriers[threads.block[lane]]
            self._atomics[int(threads.block_id[lane])] = word, len(self._atomics), barriers
        return old

    def _allocation_of(self, addresses, size):
        _check_aligned(addresses, size)
        index = np.searchsorted(self._starts, addresses, "right") - 1
        if ((index < 0) | (addresses + size > self._ends[index])).any():
            raise Fault("an address outside every allocation")
        return index

    def _note(self, threads, lanes, addresses, size, rows):
        allocation, offsets = self._allocation_of(addresses, size), addresses - self._base
        self._written[allocation] |= rows is not None
        who = threads.block_id[lanes], threads.warp[lanes], threads.barriers[threads.block[lanes]]
        self._log.append((allocation, offsets, size, rows, who))
        return offsets

    def check_races(self):
        """Each access to a byte must be ordered with the writes to it just before and after."""
        columns = []
        for allocation, offsets, size, rows, who in self._log:
            if (kept := self._written[allocation]).any():
                places = (offsets[kept, None] + np.arange(size)).ravel()
                values = np.full(len(places), -1) if rows is None else rows[kept].ravel()
                columns.append([places, values, *(np.repeat(x[kept], size) for x in who)])
        if not columns:
            return
        table = [np.concatenate(column) for column in zip(*columns, strict=True)]
        order = np.argsort(table[0], kind="stable")
        place, value, *who = (column[order] for column in table)
        writes, each = np.flatnonzero(value >= 0), np.arange(len(place))
        before = writes[np.maximum(np.searchsorted(writes, each) - 1, 0)]
        after = writes[np.minimum(np.searchsorted(writes, each, "right"), len(writes) - 1)]
        for a, b in (before, each), (each, after):
            # Warps that hold copies of one value may all store it.
            conflict = (a < b) & (place[a] == place[b]) & (value[a] != value[b])
            a, b = a[conflict], b[conflict]
            if not self._are_ordered([x[a] for x in who], [x[b] for x in who]).all():
                raise Fault("a race in global memory")

    def _are_ordered(self, first, second):
        (block_a, warp_a, barriers_a), (block_b, warp_b, barriers_b) = first, second
        atomics = np.full((max(block_a.max(initial=0), block_b.max(initial=0)) + 1, 3), -1)
        for block, atomic in self._atomics.items():
            atomics[block : block + 1] = atomic
        (word_a, place_a, released), (word_b, place_b, acquired) = (
            atomics[block_a].T,
            atomics[block_b].T,
        )
        handed_over = (word_a == word_b) & (place_a < place_b)
        handed_over &= (barriers_a < released) & (barriers_b > acquired)
        return np.where(
            block_a == block_b, (warp_a == warp_b) | (barriers_a < barriers_b), handed_over
        )


class SharedMemory:
    """For each byte, it knows which warp wrote it and which read it since the block's last barrier."""

    NOBODY, SEVERAL, UNWRITTEN, IN_FLIGHT = 100, 101, 102, 103

    def __init__(self, n_blocks, size):
        self._size, self._pitch = size, -(-size // 16) * 16
        self._bytes = np.zeros(n_blocks * self._pitch, np.uint8)
        self._writers = np.full(len(self._bytes), self.UNWRITTEN, np.uint8)
        self._readers = np.full(len(self._bytes), self.NOBODY, np.uint8)

    def read(self, threads, lanes, addresses, size):
        places, warp = self._places(threads, lanes, addresses, size)
        writers = _rows(self._writers, places, size)
        if (foreign := writers[(writers != warp) & (writers != self.NOBODY)]).size:
            reasons = {
                self.UNWRITTEN: "a read of unwritten shared memory",
                self.IN_FLIGHT: "a read of shared memory that cp.async may not have filled",
            }
            raise Fault(reasons.get(foreign[0], "a race in shared memory"))
        readers = _rows(self._readers, places, size)
        alone = (readers == warp) | (readers == self.NOBODY)
        self._mark(self._readers, places, np.where(alone, warp, self.SEVERAL))
        return _rows(self._bytes, places, size)

    def write(self, threads, lanes, addresses, rows, state=None):
        places, warp = self._places(threads, lanes, addresses, size := rows.shape[1])
        writers, readers = _rows(self._writers, places, size), _rows(self._readers, places, size)
        is_free = (writers == warp) | (writers == self.NOBODY) | (writers == self.UNWRITTEN)
        # Warps that hold copies of one value may all store it.
        is_free |= (writers != self.IN_FLIGHT) & (_rows(self._bytes, places, size) == rows)
        _set_rows(self._bytes, places, rows)
        is_free &= _rows(self._bytes, places, size) == rows
        if not (is_free & ((readers == warp) | (readers == self.NOBODY))).all():
            raise Fault("a race in shared memory")
        _set_rows(self._writers, places, np.broadcast_to(np.uint8(state or warp), rows.shape))

    def land(self, threads, lanes, addresses, size):
        """A copy that was in flight becomes a write by the warp that waited for it."""
        places, warp = self._places(threads, lanes, addresses, size)
        _set_rows(self._writers, places, np.broadcast_to(warp, (len(places), size)))

    def synchronize(self, blocks):
        if self._pitch:
            writers = self._writers.reshape(-1, self._pitch)
            np.maximum(writers, self.NOBODY, out=writers, where=blocks[:, None])
            self._readers.reshape(-1, self._pitch)[blocks] = self.NOBODY

    def _mark(self, owners, places, claims):
        """Where two warps claim a byte in one instruction, it belongs to several."""
        _set_rows(owners, places, claims)
        lost = (_rows(owners, places, claims.shape[1]) != claims).any(axis=1)
        _set_rows(owners, places[lost], np.full_like(claims[lost], self.SEVERAL))

    def _places(self, threads, lanes, addresses, size):
        _check_aligned(addresses, size)
        if (addresses + size > self._size).any():
            raise Fault("an address outside shared memory")
        return threads.block[lanes] * self._pitch + addresses, threads.warp[lanes, None]
