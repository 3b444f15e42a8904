"""A strict simulator of an NVIDIA GPU, which runs the PTX that we ship behind a stand-in libcuda.

    driver.py        the CUDA driver's functions, which cuda.bindings and our C++ really call
    ptx.py           parses a kernel
    threads.py       runs a launch, with all of its threads side by side in NumPy arrays
    instructions.py  what each instruction does, as NVIDIA's PTX manual defines it
    memory.py        global and shared memory, and their rules

These are faults: an access that is outside an allocation or misaligned; a read of shared memory that
is unwritten or still being copied; two warps that touch one byte, one of them writing, with no
barrier or atomic between; a barrier that some threads miss; and an opcode that isn't known here.

It runs PTX, not the machine code that `ptxas` makes of it. A warp's threads move in step, and
approximate instructions such as `ex2.approx` are exact. It says nothing about speed.
"""

from tests.simulator.driver import SimulatedGpu
from tests.simulator.memory import Fault

__all__ = ["Fault", "SimulatedGpu"]
