"""Running TensorRT engines, and the forms in which TensorRT calls our attention kernel."""
