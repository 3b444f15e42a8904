"""The CUDA kernels, in Triton. `binary`, `routines` and `schedule` can be imported without it."""
