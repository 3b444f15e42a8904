"""ONNX Runtime's CUDA and TensorRT providers, with the memories and the head on the device."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.backends.backend import Backend
from txl_export.backends.cuda.driver import find_gpu
from txl_export.backends.ort.clusters import ClusterSessions
from txl_export.backends.ort.device import CUDA
from txl_export.backends.ort.device_pool import DevicePool
from txl_export.backends.ort.session import open_session
from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle.integrity import digest_of
from txl_export.errors import UnavailableError
from txl_export.machine.onnx_runtime import GPU_PRECISIONS, load_onnxruntime
from txl_export.optional import installed
from txl_export.tensorrt.libraries import TENSORRT, load_library

_PROFILED_BATCH = 64


class OrtGpuBackend(Backend):
    """Runs body_gpu.onnx, and then only those clusters of the vocabulary that are needed."""

    on_gpu = True

    def __init__(self, bundle: Bundle, threads: int, *, tensorrt: bool) -> None:
        self.contract = bundle.contract
        self.name = "onnxruntime-tensorrt" if tensorrt else "onnxruntime-cuda"
        if self.contract.precision not in GPU_PRECISIONS:
            raise UnavailableError(
                f"{self.name} would run part of a {self.contract.precision} bundle on the CPU; "
                "export in fp16, or build an engine and give --engine"
            )
        load_onnxruntime(gpu=True)
        providers: list[Any] = [CUDA]
        if tensorrt:
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # this provider has no such option
            providers.insert(0, ("TensorrtExecutionProvider", _tensorrt_options(bundle)))
        self.session = open_session(bundle.path(files.GPU_BODY), threads, providers)
        self.device = gpu.name if (gpu := find_gpu()) else "CUDA device 0"
        # Always on the CUDA provider: the row count varies, and TensorRT would rebuild for each.
        clusters = ClusterSessions(bundle, threads, [CUDA])
        # The CUDA provider's ScatterND works in place. TensorRT promises no such thing.
        self.pool = DevicePool(
            self.contract, self.session, clusters, in_place=not tensorrt,
            max_batch=_largest_batch(self.contract) if tensorrt else limits.MAX_BATCH,
        )  # fmt: skip

    @property
    def gives_hidden(self) -> bool:
        return True


def _tensorrt_options(bundle: Bundle) -> dict[str, Any]:
    """Without a profile the provider builds again for each new shape, and without a cache each run."""
    contract, half = bundle.contract, bundle.contract.precision == "fp16"
    options: dict[str, Any] = {"trt_fp16_enable": half, "trt_layer_norm_fp32_fallback": half}
    for bound, sizes in {
        "min": (1, 1),
        "opt": (1, contract.config.segment_len),
        "max": (_largest_batch(contract), contract.max_segment_len),
    }.items():
        shapes = (f"{s.name}:{'x'.join(map(str, s.sized(*sizes)))}" for s in contract.inputs)
        options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    with suppress(OSError, RuntimeError):  # a read-only or absent home only makes loading slower
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        # The provider's own key covers neither the weights nor TensorRT's release.
        folder = home / "txl-export" / f"onnxruntime-{_cache_key(bundle)}"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            for kind in ("engine", "timing"):
                options |= {f"trt_{kind}_cache_enable": True, f"trt_{kind}_cache_path": str(folder)}
    return options


def _cache_key(bundle: Bundle) -> str:
    graphs = [bundle.manifest.files[name] for name in (files.GPU_BODY, files.WEIGHTS)]
    release = load_library(TENSORRT).__version__ if installed(TENSORRT) else None
    return digest_of([graphs, load_onnxruntime().__version__, release])[:16]


def _largest_batch(contract: Contract) -> int:
    """For TensorRT's profile. None of its tensors may have 2^31 elements."""
    config = contract.config
    widest = max(contract.max_segment_len, config.d_head) * config.n_heads * contract.capacity
    return max(
        1, min(_PROFILED_BATCH, (2**31 - 1) // max(widest, contract.capacity * config.d_model))
    )
