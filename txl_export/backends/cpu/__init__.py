"""The fused CPU backend. `txl.h` is its library's interface, and `kernels/` is the source."""
