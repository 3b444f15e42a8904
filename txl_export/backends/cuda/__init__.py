"""Our code on an NVIDIA GPU. `fused-cuda` and TensorRT engines share all of it but their layers."""
