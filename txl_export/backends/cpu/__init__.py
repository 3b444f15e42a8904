"""Our own CPU backend. It needs NumPy, and neither torch nor ONNX Runtime."""

from __future__ import annotations

from txl_export.backends.backend import Backend, cpu_device
from txl_export.backends.cpu.binding import library
from txl_export.backends.cpu.head import FusedHead
from txl_export.backends.cpu.model import OpenModel
from txl_export.backends.cpu.pool import FusedPool
from txl_export.bundle import Bundle, files
from txl_export.errors import InputError, TxlError, UnavailableError


class FusedBackend(Backend):
    name = "fused"

    def __init__(
        self,
        bundle: Bundle,
        threads: int,
        memory_precision: str | None = None,
        instruction_set: str | None = None,
    ) -> None:
        if refusal := obstacle(bundle):
            raise refusal
        self.contract = bundle.contract
        model = OpenModel(bundle, threads, memory_precision, instruction_set)
        self.memory_precision, self.instruction_set = model.memory_precision, model.instruction_set
        self.device = (
            f"{cpu_device(threads)}, {self.instruction_set}, {self.memory_precision} memory"
        )
        self.pool = FusedPool(self.contract, model, FusedHead(self.contract, model))

    @property
    def gives_hidden(self) -> bool:
        return True


def obstacle(bundle: Bundle) -> TxlError | None:
    """Why this backend can't run the bundle on this machine, if it can't."""
    if bundle.contract.memory != "kv":
        return InputError(
            "the fused backend keeps keys and values, and this bundle has --memory hidden; "
            "export with --memory kv, or use --backend onnxruntime"
        )
    if files.FUSED not in bundle.manifest.files:
        return InputError(
            f"{bundle.folder} has no {files.FUSED}, which the fused backend runs; "
            "export it again, or use --backend onnxruntime"
        )
    try:
        library()
    except UnavailableError as error:
        return error
    return None
