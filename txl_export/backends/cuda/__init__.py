"""The pool and the head on a GPU. TensorRT engines and `fused-cuda` differ only in their body."""
