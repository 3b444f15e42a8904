"""The fused operator and the layers around it, in C++. `txl.h` is its interface."""
