"""The fused attention operator: its one definition, then its CPU and CUDA kernels."""
