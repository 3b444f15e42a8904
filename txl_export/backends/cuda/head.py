"""The vocabulary head on a GPU. A batch's losses or tokens take at most three launches and one wait."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from txl_export.backends.cuda import weights
from txl_export.backends.cuda.compiler import Kernel, KernelSpec, Tile
from txl_export.backends.cuda.device import Buffer, Device
from txl_export.backends.cuda.kernels import VOCABULARY_SPLITS
from txl_export.backends.cuda.weights import NARROW, WIDE, Matrix, Rows, pad, padded, read
from txl_export.backends.head import Head, HeadDistribution
from txl_export.backends.sampling import Rule, check_finite
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.bundle.weights import Weight

_LOGITS_AT_ONCE = 2**25
_LAST_UNIFORM = 1 - 2e-6  # float32's sums could fall short of a greater one


@dataclass(frozen=True)
class DeviceVectors:
    """Rows of float32 on a GPU, by address, so that choosing and joining them moves nothing."""

    device: Device
    addresses: Ints
    width: int
    pitch: int  # each row is followed by zeros up to this
    owners: tuple[Buffer, ...]
    norm: Buffer | None = None  # one that their reader has yet to apply, which saves a launch

    @classmethod
    def of(cls, device: Device, rows: Rows, norm: Buffer | None = None) -> DeviceVectors:
        addresses = rows.buffer.address + 4 * rows.pitch * np.arange(rows.count)
        return cls(device, addresses, rows.width, rows.pitch, (rows.buffer,), norm)

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, rows: Ints | slice) -> DeviceVectors:
        addresses, owners = self.addresses[rows], self.owners
        if len(addresses) == 1 and len(self) > WIDE:  # or an idle stream would keep them all
            with self.device.in_use():
                owners = (self.device.borrow(4 * self.pitch),)
                self.device.copy(owners[0], Buffer(int(addresses[0]), 4 * self.pitch))
            addresses = np.array([owners[0].address])
        return replace(self, addresses=addresses, owners=owners)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        """Downloads each run of neighbours as one piece."""
        with self.device.in_use():
            size, x = 4 * self.pitch, self.times(None)
            runs = np.split(x.addresses, np.flatnonzero(np.diff(x.addresses) != size) + 1)
            pieces = [Buffer(int(run[0]), len(run) * size) for run in runs if len(run)]
            return self.device.download(np.float32, *pieces).reshape(-1, x.pitch)[:, : x.width]

    def times(self, matrix: Matrix | None) -> DeviceVectors:
        """Returns the rows after their norm, times a matrix if there is one."""
        if not (matrix or self.norm):
            return self
        device, width = self.device, matrix.n_outputs if matrix else self.width
        x = Rows(device.send(self.addresses), len(self), self.width, "int64")
        out = Rows(device.borrow(4 * x.count * padded(width)), x.count, width)
        weights.multiply(device, x, matrix, out, norm=self.norm)
        return DeviceVectors.of(device, out)


@functools.cache
def head_kernels(contract: Contract, norms: bool = False) -> dict[str, KernelSpec]:
    """Returns all that the head launches. With `norms`, its vectors have yet to be normed."""
    dtype, projects = weights.ring_contract(contract).memory_dtype, _projects(contract)

    def logits(rows: int, **absent: None) -> KernelSpec:
        fixed = {"FLOAT": dtype, "QUANTIZED": weights.is_quantized(contract), **absent}
        fixed["norm"] = "float32" if norms and not projects else None
        tiles = weights.product_tiles(dtype, rows, WIDE)
        return KernelSpec.of("head.cluster_logits", *tiles, unaligned=["out_pitch"], **fixed)

    kernels = {f"targets {rows}": logits(rows, requests=None) for rows in (NARROW, WIDE)}
    kernels |= {"logits": logits(NARROW, targets=None), "losses": KernelSpec.of("head.row_losses")}
    kernels["sample"] = KernelSpec.of("sampling.sample", Tile(warps=8))
    for size in (NARROW, WIDE) if projects else ():
        given = ("norm",) * norms
        kernels[f"project {size}"] = weights.linear_spec(size, "int64", dtype, "float32", given)
    return kernels if contract.output == "log_probs" else {}


def _projects(contract: Contract) -> bool:
    return any(projection != "none" for projection in contract.config.output_projections)


class DeviceHead(Head):
    """Its parts are as `kernels.head` describes them: the tails' totals, and then each cluster."""

    def __init__(
        self, device: Device, contract: Contract, w: Mapping[str, Weight], tables: dict[str, Matrix]
    ) -> None:
        super().__init__(contract)
        self._device, self._vocab_size = device, contract.config.vocab_size
        self._kernels = {norms: head_kernels(contract, norms) for norms in (False, True)}
        if contract.output != "log_probs":
            return
        projections = [w.get(f"head_projection_{i}") for i in range(len(self.clusters))]
        self._projection, offsets = _joined(device, contract, projections)
        names = [("tails_table", "tails_bias", self._vocab_size, 0)] * bool(contract.config.cutoffs)
        for i, ids in enumerate(self.clusters):
            names.append((f"head_table_{i}", f"head_bias_{i}", ids.start, offsets[i]))
        parts: Any = [
            (tables[t], device.store(read(w[b].data, "float32")), *at) for t, b, *at in names
        ]
        if not contract.config.cutoffs:  # there are no totals
            parts.insert(0, (Matrix(device, "float32", np.zeros((0, 1))), None, 0, 0))
        self._parts, self._n_parts = weights.Parts(device, parts), len(parts)
        self._pitch = padded(self._vocab_size + len(self.clusters))

    def upload(self, hidden: Floats) -> DeviceVectors:
        with self._device.in_use():
            rows = Rows(self._device.send(pad(hidden)), *hidden.shape)
        return DeviceVectors.of(self._device, rows)

    def join(self, parts: Sequence[DeviceVectors]) -> DeviceVectors:
        if len({part.norm for part in parts}) > 1:  # as when a restored stream joins others
            with self._device.in_use():
                parts = [part.times(None) for part in parts]
        addresses = np.concatenate([part.addresses for part in parts])
        return replace(parts[0], addresses=addresses, owners=sum((p.owners for p in parts), ()))

    def losses(self, vectors: DeviceVectors, targets: Ints) -> Floats:
        device, count, losses = self._device, len(targets), np.empty(len(targets), np.float32)
        if not count:
            return losses
        clusters = np.searchsorted([ids.stop for ids in self.clusters], targets, side="right")
        order = np.argsort(clusters, kind="stable")  # so that few tiles need each tail
        kernel = self._kernel(f"targets {WIDE if count >= WIDE else NARROW}", vectors)
        splits = -(-4 * device.gpu.multiprocessors * kernel.rows // count)
        with device.in_use():
            wanted, out = np.stack([targets, clusters], axis=1)[order], device.borrow(4 * count)
            found = self._logits(kernel, vectors[order], wanted, [range(self._n_parts)], splits)
            device.launch(self._kernel("losses", vectors), [count], **found, losses=out)
            losses[order] = device.download(np.float32, out)
        return losses

    def cluster(self, index: int, vectors: DeviceVectors) -> Floats:
        ids, n_tails = self.clusters[index], 0 if index else len(self.clusters) - 1
        columns = [(ids.start, len(ids))] + [(self._vocab_size, n_tails)] * bool(n_tails)
        logits = np.empty((len(vectors), len(ids) + n_tails), np.float32)
        kernel, parts = self._kernel("logits", vectors), range(index + 1 if index else 0, index + 2)
        for run in self._runs(len(vectors)):
            requests = self._requests([Rule(top_p=0.5)] * len(logits[run]))  # it skips no tail
            with self._device.in_use():
                out = self._logits(kernel, vectors[run], requests, [parts])["logits"]
                starts = range(0, len(requests) * self._pitch, self._pitch)
                pieces = [out.part(4 * (at + c), 4 * n) for at in starts for c, n in columns]
                logits[run] = self._device.download(np.float32, *pieces).reshape(len(starts), -1)
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def sample(
        self,
        distributions: Sequence[HeadDistribution],
        rules: Sequence[Rule],
        uniforms: Sequence[Sequence[float]],
    ) -> list[int]:
        vectors, requests = self.join([d.vector for d in distributions]), self._requests(rules)
        requests[:, 3:] = np.minimum(uniforms, _LAST_UNIFORM)
        with self._device.in_use():
            found = [self._sample(vectors[run], requests[run])[0] for run in self._runs(len(rules))]
            tokens = self._device.download(np.int64, *found).tolist()
        check_finite(np.nan if min(tokens) < 0 else 0)
        return tokens

    def top(self, distribution: HeadDistribution, k: int) -> tuple[Ints, Floats]:
        device, room = self._device, min(4 * k + 64, self._pitch)  # nearly always enough
        with device.in_use():
            token, pairs = self._sample(distribution.vector, self._requests([Rule(top_k=k)]))
            found = device.download(np.float32, token, pairs.part(0, 8 * room))
            check_finite(np.nan if found[:2].view(np.int64)[0] < 0 else 0)
            count, best, found = int(found[2]), found[3], found[4:]
            if count >= room:
                found = device.download(np.float32, pairs.part(8, 8 * count))
        gaps, ids = found[: 2 * count : 2], found[1 : 2 * count : 2].view(np.int32)
        order = np.lexsort((ids, gaps))[:k]
        return ids[order].astype(np.int64), np.where(gaps < 1e30, best - gaps, -np.inf)[order]

    def _sample(self, vectors: DeviceVectors, requests: Floats) -> tuple[Buffer, Buffer]:
        """Queues the launches, and returns where the tokens and the candidates will be."""
        device, count, parts = self._device, len(vectors), range(self._n_parts)
        # Tails have a launch of their own, in which those that no row needs are skipped. With
        # projections they are narrow, and cost less than that launch would.
        groups = [parts] if self._projection else [parts[:2], parts[2:]]
        found = self._logits(self._kernel("logits", vectors), vectors, requests, groups)
        tokens, pairs = device.borrow(8 * count), device.borrow(8 * count * self._pitch)
        kernel = self._kernel("sample", vectors)
        device.launch(kernel, [count], **found, candidates=pairs, tokens=tokens)
        return tokens, pairs

    def _logits(
        self,
        kernel: Kernel,
        vectors: DeviceVectors,
        questions: Ints | Floats,
        groups: Sequence[range],
        splits: int = VOCABULARY_SPLITS,
    ) -> dict[str, Any]:
        """Queues a launch for each group of parts, and returns the arguments, for the next kernel."""
        device, count, asked = self._device, len(vectors), self._device.send(questions)
        x = vectors.times(self._projection) if self._projection else vectors
        splits = min(splits, VOCABULARY_SPLITS, -(-max(map(len, self.clusters)) // kernel.columns))
        pitch = self._n_parts if "targets" in kernel.parameters else self._pitch
        found: dict[str, Any] = {"targets": asked, "requests": asked, "splits": splits}
        found |= {"rows": device.send(x.addresses), "norm": x.norm, "n_rows": count}
        found |= {"width": x.width, "pitch": x.pitch}
        found |= {"parts": self._parts.buffer, "n_parts": self._n_parts}
        found |= {"summaries": device.borrow(12 * count * self._n_parts * splits)}
        found |= {"logits": device.borrow(4 * count * pitch), "out_pitch": pitch}
        for parts in filter(None, groups):
            grid = -(-count // kernel.rows), splits, len(parts)
            device.launch(kernel, grid, first_part=parts.start, **found)
        return found

    def _kernel(self, name: str, vectors: DeviceVectors) -> Kernel:
        return self._device.kernel(self._kernels[bool(vectors.norm)][name])

    def _requests(self, rules: Sequence[Rule]) -> Floats:
        """Returns them with uniforms of 0. Beyond float32's temperatures, samples no longer change."""
        settings = np.array([(1 / rule.temperature, rule.top_k, rule.top_p) for rule in rules])
        settings = settings.clip((1e-20, 0, 0), (1e30, self._vocab_size, 1))
        return np.pad(settings, [(0, 0), (0, 2 * len(self.clusters))]).astype(np.float32)

    def _runs(self, count: int) -> Iterator[slice]:
        """Yields as many rows at a time as have room for all their logits."""
        step = max(1, _LOGITS_AT_ONCE // self._pitch)
        return (slice(first, first + step) for first in range(0, count, step))


def _joined(
    device: Device, contract: Contract, projections: Sequence[Weight | None]
) -> tuple[Matrix | None, list[int]]:
    """Returns one matrix for all clusters' projections, and where each one's outputs start."""
    if not _projects(contract):
        return None, [0] * len(projections)
    dtype, blocks, offsets = weights.ring_contract(contract).memory_dtype, list[Any](), {}
    one = np.uint16(0x3F80) if dtype == "bfloat16" else np.ones((), dtype)
    for each in dict.fromkeys(projections):
        offsets[each] = sum(map(len, blocks))
        # A cluster that has no projection gets the vector as it is.
        block = read(each.data, dtype) if each else np.diag(np.full(contract.config.d_model, one))
        blocks.append(pad(block).T)
    return Matrix(device, dtype, np.concatenate(blocks)), [offsets[each] for each in projections]
