"""The CUDA kernels, in Triton. Only `compiler` imports them, so running an engine needs no Triton.

An argument that is annotated as `tl.int32` is a number, one in capitals is fixed at compile time,
and the others are pointers. An optional pointer that is absent is None at compile time.
"""

KEY_SPLITS = 8  # the most programs that share one tile of queries
SPLIT_PROGRAMS = 512  # the most in a launch that splits keys; the workspace has a counter for each
VOCABULARY_SPLITS = 256  # the most programs that share one cluster
