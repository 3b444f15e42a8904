"""The CUDA kernels, in Triton. Only `binary` and `schedule` can be imported without it."""
