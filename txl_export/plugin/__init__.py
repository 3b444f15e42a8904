"""`txl::RelativeAttention`: one Triton kernel, and the ways in which TensorRT calls it.

Building needs Triton (`kernel`, `compiler`) and onnx (`fusion`). Running an engine needs neither.
"""
