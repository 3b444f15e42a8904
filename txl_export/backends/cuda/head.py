"""The vocabulary head on a GPU. A batch's losses or tokens take at most three launches and one wait."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export import limits
from txl_export.backends.cuda.compiler import Kernel, KernelSpec, Tile
from txl_export.backends.cuda.device import Buffer, Device
from txl_export.backends.cuda.weights import (
    Matrix,
    Norm,
    Part,
    Rows,
    Tables,
    compute_dtype,
    is_quantized,
    linear_spec,
    multiply,
    pad,
    padded,
    parts_table,
    product_tiles,
    read,
)
from txl_export.backends.head import Head, HeadDistribution
from txl_export.backends.sampling import Rule, check_finite
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.bundle.weights import Weight

_MAX_SPLITS = 256
_SHAPES = {"MAX_SPLITS": _MAX_SPLITS, "MAX_PARTS": 1 << limits.MAX_CLUSTERS.bit_length()}
_LOGITS_AT_ONCE = 2**25
_SHARPNESS = 1e-20, 1e30  # what float32 can multiply by; beyond these, samples no longer change
_LAST_UNIFORM = 1 - 2e-6  # float32's sums could fall short of a greater one
_FEW_ROWS = 64


@dataclass(frozen=True)
class DeviceVectors:
    """Rows of float32 on a GPU, by address, so that choosing and joining them moves nothing."""

    device: Device
    addresses: Ints
    width: int
    pitch: int  # each row is followed by zeros up to this
    owners: tuple[Buffer, ...]
    norm: Norm | None = None  # one that whoever reads them has yet to apply, which saves a launch

    @classmethod
    def of(
        cls, device: Device, buffer: Buffer, width: int, pitch: int, rows: Ints
    ) -> DeviceVectors:
        return cls(device, buffer.address + 4 * pitch * rows, width, pitch, (buffer,))

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, rows: Ints) -> DeviceVectors:
        addresses, owners = self.addresses[rows], self.owners
        if len(addresses) == 1 and len(self) > _FEW_ROWS:  # or an idle stream would keep them all
            with self.device.in_use():
                owners = (self.device.borrow(4 * self.pitch),)
                self.device.copy(owners[0], Buffer(int(addresses[0]), 4 * self.pitch))
            addresses = np.array([owners[0].address])
        return replace(self, addresses=addresses, owners=owners)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        """Downloads each run of neighbours as one piece."""
        size, addresses = 4 * self.pitch, (normed := self.normed()).addresses
        runs = np.split(addresses, np.flatnonzero(np.diff(addresses) != size) + 1)
        pieces = [Buffer(int(run[0]), len(run) * size) for run in runs if len(run)]
        with self.device.in_use():
            rows = self.device.download(np.float32, *pieces).reshape(-1, self.pitch)
        return rows[:, : normed.width]

    def normed(self) -> DeviceVectors:
        return self if self.norm is None else self.times(None)

    def times(self, matrix: Matrix | None) -> DeviceVectors:
        """Returns the rows after their norm, times a matrix if there is one."""
        device, x = self.device, Rows(None, "float32", len(self), self.width, self.pitch)
        width = matrix.n_outputs if matrix else self.width
        with device.in_use():
            out = Rows(
                device.borrow(4 * x.count * padded(width)), "float32", x.count, width, padded(width)
            )
            operands = {"rows": device.send(self.addresses), "norm": self.norm}
            if matrix:
                multiply(device, x, matrix, out, **operands)
            else:
                multiply(device, x, None, None, normed=out.buffer, **operands)
        return DeviceVectors.of(device, out.buffer, width, out.pitch, np.arange(x.count))


@functools.cache
def head_kernels(contract: Contract, norm_eps: float | None = None) -> dict[str, KernelSpec]:
    """Returns all that the head launches. With `norm_eps`, its vectors have yet to be normed."""
    if contract.output != "log_probs":
        return {}
    dtype, projects = compute_dtype(contract), _projects(contract)
    shared = {"rows": "int64", "parts": "int64", **_floats("summaries", "out"), **_SHAPES}
    shared |= {"FLOAT": dtype, "QUANTIZED": is_quantized(contract)}
    if norm_eps is not None and not projects:
        shared |= {"norm": "float32", "EPS": norm_eps}

    def logits(rows: int, **mode: str) -> KernelSpec:
        tiles = product_tiles(dtype, rows, 64)
        return KernelSpec.of("head.logits", tiles, ["out_pitch"], **shared, **mode)

    kernels = {
        "narrow": logits(16, targets="int32"),
        "wide": logits(64, targets="int32"),
        "logits": logits(16, requests="float32"),
        "losses": KernelSpec.of(
            "head.losses",
            [Tile(1, 1, 1)],
            targets="int32",
            **_floats("summaries", "picked", "out"),
            **_SHAPES,
        ),
        "sample": KernelSpec.of(
            "sampling.sample",
            [Tile(1, 1, 1024, warps=8)],
            parts="int64",
            tokens="int32",
            **_floats("requests", "summaries", "logits", "candidates"),
            **_SHAPES,
        ),
    }
    pointers = frozenset(["rows", "matrix", *["norm"] * (norm_eps is not None)])
    for is_wide in (False, True) if projects else ():
        spec = linear_spec(is_wide, None, dtype, "float32", pointers, "none", norm_eps)
        kernels[f"project {is_wide}"] = spec
    return kernels


def _floats(*pointers: str) -> dict[str, str]:
    return dict.fromkeys(pointers, "float32")


def _projects(contract: Contract) -> bool:
    return any(projection != "none" for projection in contract.config.output_projections)


class DeviceHead(Head):
    def __init__(
        self,
        device: Device,
        contract: Contract,
        weights: dict[str, Weight],
        tables: Tables,
    ) -> None:
        super().__init__(contract)
        self._device, self._contract = device, contract
        self._projection: Matrix | None = None
        if contract.output != "log_probs":
            return
        clusters, self._vocab_size = range(len(self.clusters)), contract.config.vocab_size
        projections = [weights.get(f"head_projection_{i}") for i in clusters]
        offsets = dict.fromkeys(projections, 0)
        if _projects(contract):
            self._projection, offsets = _joined(device, contract, projections)

        def part(table: str, bias: str, first_id: int, cluster: int) -> Part:
            biases = device.store(read(weights[bias].data, "float32"))
            return Part(tables[weights[table]], first_id, biases, offsets[projections[cluster]])

        parts = [
            part(f"head_table_{i}", f"head_bias_{i}", self.clusters[i].start, i) for i in clusters
        ]
        if contract.config.cutoffs:
            totals = part("tails_table", "tails_bias", self._vocab_size, 0)
        else:
            totals = Part(Matrix("", 0, 0, Buffer(0, 0)), self._vocab_size, None)
        self._parts = [totals, *parts]
        self._parts_table = parts_table(device, self._parts)
        self._pitch = padded(self._vocab_size + len(self.clusters))

    def upload(self, hidden: Floats) -> DeviceVectors:
        with self._device.in_use():
            buffer, (count, width) = self._device.send(pad(hidden)), hidden.shape
        return DeviceVectors.of(self._device, buffer, width, padded(width), np.arange(count))

    def join(self, parts: Sequence[DeviceVectors]) -> DeviceVectors:
        if len({part.norm for part in parts}) > 1:  # as when a restored stream joins others
            parts = [part.normed() for part in parts]
        addresses = np.concatenate([part.addresses for part in parts])
        owners = tuple(owner for part in parts for owner in part.owners)
        return replace(parts[0], addresses=addresses, owners=owners)

    def losses(self, vectors: DeviceVectors, targets: Ints) -> Floats:
        device, count, n_parts = self._device, len(targets), len(self._parts)
        losses = np.empty(count, np.float32)
        if not count:
            return losses
        clusters = np.searchsorted([ids.stop for ids in self.clusters], targets, side="right")
        order = np.argsort(clusters, kind="stable")  # so that few tiles need each tail
        kernel = self._kernel("wide" if count >= _FEW_ROWS else "narrow", vectors)
        with device.in_use():
            wanted = device.send(np.stack([targets, clusters], axis=1)[order].astype(np.int32))
            picked, out = device.borrow(4 * count * n_parts), device.borrow(4 * count)
            row_tiles = -(-count // kernel.rows)
            splits = -(-4 * device.gpu.multiprocessors // row_tiles)
            found = self._logits(
                kernel, vectors[order], splits, [range(n_parts)], picked, n_parts, targets=wanted
            )
            kernel = self._kernel("losses", vectors)
            device.launch(kernel, [count], picked=picked, out=out, **found)
            losses[order] = device.download(np.float32, out)
        return losses

    def cluster(self, index: int, vectors: DeviceVectors) -> Floats:
        ids, n_tails = self.clusters[index], 0 if index else len(self.clusters) - 1
        found = [np.empty((0, len(ids) + n_tails), np.float32)]
        for run in self._runs(len(vectors)):
            # A request that no bound can settle has every part that is launched computed.
            requests = self._requests([Rule(top_p=0.5)] * len(run), [()] * len(run))
            with self._device.in_use():
                parts = range(index + 1, index + 2) if index else range(2)
                logits, _ = self._all_logits(vectors[run], requests, [parts])
                starts = logits.address + 4 * self._pitch * np.arange(len(run))
                columns = [(ids.start, len(ids))] + [(self._vocab_size, n_tails)] * bool(n_tails)
                pieces = [Buffer(int(at) + 4 * c, 4 * n) for at in starts for c, n in columns]
                found.append(self._device.download(np.float32, *pieces).reshape(len(run), -1))
        shifted = np.concatenate(found)
        shifted -= shifted.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def sample(
        self,
        distributions: Sequence[HeadDistribution],
        rules: Sequence[Rule],
        uniforms: Sequence[Sequence[float]],
    ) -> list[int]:
        vectors = self.join([each.vector for each in distributions])
        requests, device = self._requests(rules, uniforms), self._device
        with device.in_use():
            chosen = [
                self._sample(vectors[run], requests[run])[0] for run in self._runs(len(rules))
            ]
            tokens = device.download(np.int32, *chosen).tolist()
        check_finite(np.nan if min(tokens) < 0 else 0)
        return tokens

    def top(self, distribution: HeadDistribution, k: int) -> tuple[Ints, Floats]:
        device = self._device
        with device.in_use():
            token, pairs = self._sample(distribution.vector, self._requests([Rule(top_k=k)], [()]))
            room = min(4 * k + 64, self._pitch)  # nearly always enough for all the candidates
            found = device.download(np.float32, token, pairs.part(0, 8 * room))
            check_finite(np.nan if found[:1].view(np.int32)[0] < 0 else 0)
            count, best, found = int(found[1]), found[2], found[3:]
            if count >= room:
                found = device.download(np.float32, pairs.part(8, 8 * count))
        gaps, ids = found[: 2 * count : 2], found[1 : 2 * count : 2].view(np.int32)
        order = np.lexsort((ids, gaps))[:k]
        return ids[order].astype(np.int64), np.where(gaps < 1e30, best - gaps, -np.inf)[order]

    def _sample(self, vectors: DeviceVectors, requests: Floats) -> tuple[Buffer, Buffer]:
        """Queues the launches, and returns where the tokens and the candidates will be."""
        device, count, n_parts = self._device, len(vectors), len(self._parts)
        # Tails have a launch of their own, in which those that no row needs are skipped. With
        # projections they are narrow, and cost less than that launch would.
        groups = [range(n_parts)] if self._projection else [range(2), range(2, n_parts)]
        logits, found = self._all_logits(vectors, requests, groups)
        tokens, pairs = device.borrow(4 * count), device.borrow(8 * count * self._pitch)
        operands = {"logits": logits, "candidates": pairs, "tokens": tokens, "pitch": self._pitch}
        device.launch(self._kernel("sample", vectors), [count], **operands, **found)
        return tokens, pairs

    def _all_logits(
        self, vectors: DeviceVectors, requests: Floats, groups: Sequence[range]
    ) -> tuple[Buffer, dict[str, Any]]:
        out, sent = self._device.borrow(4 * len(vectors) * self._pitch), self._device.send(requests)
        kernel = self._kernel("logits", vectors)
        return out, self._logits(
            kernel, vectors, _MAX_SPLITS, groups, out, self._pitch, requests=sent
        )

    def _logits(
        self,
        kernel: Kernel,
        vectors: DeviceVectors,
        most_splits: int,
        groups: Sequence[range],
        out: Buffer,
        out_pitch: int,
        **question: Buffer,
    ) -> dict[str, Any]:
        """Queues a launch for each group of parts, and returns what the next kernel reads."""
        device, x = self._device, vectors.times(self._projection) if self._projection else vectors
        splits = min(most_splits, _MAX_SPLITS, -(-max(map(len, self.clusters)) // kernel.columns))
        found = {"parts": self._parts_table, "n_parts": len(self._parts), "splits": splits}
        found |= {"summaries": device.borrow(12 * len(x) * len(self._parts) * splits), **question}
        operands = {"rows": device.send(x.addresses), "norm": x.norm, "out": out, **found}
        sizes = {"n_rows": len(x), "width": x.width, "pitch": x.pitch, "out_pitch": out_pitch}
        for parts in filter(None, groups):
            grid = -(-len(x) // kernel.rows), splits, len(parts)
            device.launch(kernel, grid, first_part=parts.start, **operands, **sizes)
        return found

    def _kernel(self, name: str, vectors: DeviceVectors) -> Kernel:
        eps = vectors.norm.eps if vectors.norm else None
        return self._device.kernel(head_kernels(self._contract, eps)[name])

    def _requests(self, rules: Sequence[Rule], uniforms: Sequence[Sequence[float]]) -> Floats:
        requests = np.zeros((len(rules), 3 + 2 * len(self.clusters)), np.float32)
        for request, rule, numbers in zip(requests, rules, uniforms, strict=True):
            sharpness = min(max(1 / rule.temperature, _SHARPNESS[0]), _SHARPNESS[1])
            request[: 3 + len(numbers)] = (
                sharpness,
                min(rule.top_k, self._vocab_size),
                rule.top_p,
                *numbers,
            )
        requests[:, 3:] = np.minimum(requests[:, 3:], _LAST_UNIFORM)
        return requests

    def _runs(self, count: int) -> Iterator[Ints]:
        """Yields as many rows at a time as have room for all their logits."""
        step = max(1, _LOGITS_AT_ONCE // self._pitch)
        return (np.arange(first, min(first + step, count)) for first in range(0, count, step))


def _joined(
    device: Device, contract: Contract, projections: Sequence[Weight | None]
) -> tuple[Matrix, dict[Weight | None, int]]:
    """Returns one matrix for all clusters' projections, and where each one's outputs start."""
    dtype, blocks, offsets = compute_dtype(contract), list[NDArray[Any]](), {}
    for projection in dict.fromkeys(projections):
        if projection:
            block = read(projection.data, dtype)
        else:  # a cluster that has none gets the vector as it is
            one = np.uint16(0x3F80) if dtype == "bfloat16" else np.ones((), dtype)
            block = np.eye(contract.config.d_model, dtype=one.dtype) * one
        offsets[projection] = sum(map(len, blocks))
        blocks.append(pad(block).T)
    return Matrix.of_rows(device, dtype, np.concatenate(blocks)), offsets
