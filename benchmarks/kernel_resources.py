"""Compiles the kernel for every chip, and lists what each build uses. It needs no GPU.

python -m benchmarks.kernel_resources
"""

import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

from benchmarks.kernel_cases import geometry_of
from txl_export.backends.cuda.kernels.binary import Kernel
from txl_export.backends.cuda.kernels.compiler import compile_kernel
from txl_export.backends.cuda.kernels.schedule import Variant
from txl_export.model import ModelConfig
from txl_export.resources import PRESETS
from txl_export.storage.jsonfile import read_json

# The most that one block may ask for, from the CUDA programming guide's table of compute capabilities.
SHARED_LIMITS = {
    sm: kib * 1024 for sm, kib in {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}.items()
}
PRESET_OF_HEAD = {41: "wt103-standard", 64: "wt103-base", 80: "lm1b-large", 128: "enwik8-large"}


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool


def preset(name: str) -> ModelConfig:
    return ModelConfig.from_dict(read_json(PRESETS)[name])


def resources_of(kernel: Kernel) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin)]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", report)}
    return Resources(
        registers=used["REG"],
        spilled_bytes=used["STACK"] + used["LOCAL"],
        shared_bytes=used["SHARED"] + kernel.shared_bytes,
        tensor_cores=bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.ptx)),
    )


def main() -> None:
    print(
        "| Precision | Head | Kernel | SM | Registers | Spilled bytes | Shared bytes | Tensor cores |"
    )
    print("|---" * 8 + "|")
    variants: tuple[Variant, ...] = ("wide", "narrow", "alone")
    for precision, head, variant, sm in itertools.product(
        ("fp16", "bf16", "fp32"), PRESET_OF_HEAD, variants, SHARED_LIMITS
    ):
        geometry = geometry_of(preset(PRESET_OF_HEAD[head]), precision)
        used = resources_of(compile_kernel(geometry, variant, sm))
        cells = precision, head, variant, sm, *vars(used).values()
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
