"""The CUDA kernels, in Triton. Only `compiler` imports them, so running an engine needs no Triton.

An argument that is annotated as `tl.int32` is a number, one in capitals is fixed at compile time,
and the others are pointers. An optional pointer that is absent is None at compile time.
"""
