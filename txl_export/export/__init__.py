"""Turns a model into ONNX graphs and packed weights."""
