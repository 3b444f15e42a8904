"""Compiles a model's kernels for every chip, and lists what each one uses. It needs no GPU.

python -m benchmarks.kernel_resources [PRESET] [PRECISION]
"""

import argparse
import functools
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import triton

from txl_export.backends.cuda import attention
from txl_export.backends.cuda.compiler import CHIPS, Kernel, KernelSpec, compile_kernel
from txl_export.backends.cuda.head import head_kernels
from txl_export.backends.cuda.weights import ring_contract
from txl_export.bundle import Contract
from txl_export.bundle.contract import Precision
from txl_export.bundle.operator import AttentionSpec
from txl_export.model import ModelConfig
from txl_export.resources import PRESETS
from txl_export.storage.jsonfile import read_json


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool


def preset(name: str) -> ModelConfig:
    return ModelConfig.from_dict(read_json(PRESETS)[name])


def kernels_of(config: ModelConfig, precision: Precision, sm: int) -> list[KernelSpec]:
    """Returns the kernels that depend on a model's sizes. The layers' products depend on none."""
    contract = replace(Contract.default(config), precision=precision)
    if precision == "bf16" and sm < 80:
        return []
    specs = [*head_kernels(contract).values(), *head_kernels(contract, True).values()]
    if not attention.why_no_attention(config.d_head, sm):
        specs += attention.kernel_specs(AttentionSpec.of(ring_contract(contract)))
    return list(dict.fromkeys(specs))


@functools.cache
def resources_of(kernel: Kernel) -> Resources:
    """Reads what `ptxas` recorded in the cubin."""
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
        tensor_cores="mma.sync" in kernel.ptx,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset", nargs="?", default="wt103-base")
    parser.add_argument("precision", nargs="?", default="fp16")
    options = parser.parse_args()
    print("| SM | Kernel | Tile | Registers | Spilled bytes | Shared bytes | Tensor cores |")
    print("|---" * 7 + "|")
    for sm in CHIPS:
        for spec in kernels_of(preset(options.preset), options.precision, sm):
            kernel = compile_kernel(spec, sm)
            names = sm, kernel.name, f"{kernel.rows} by {kernel.columns}"
            cells = itertools.chain(names, vars(resources_of(kernel)).values())
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
