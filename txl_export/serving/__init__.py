"""Serving with NVIDIA Triton Inference Server."""
