"""The interface that every way of running a model implements."""

from txl_export.backends.pool import Pool
from txl_export.bundle.contract import Contract


class Backend:
    """A loaded model, and the pool that holds its streams' memories. Threads may share it."""

    name: str
    device: str  # for reports, such as "CPU, 2 threads"
    contract: Contract
    pool: Pool
    on_gpu: bool = False
    memory_precision: str | None = None  # where a backend lets it be chosen
    gives_hidden: bool = True  # model.onnx gives them only in place of log-probabilities


def cpu_device(threads: int) -> str:
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
