"""Serving: over HTTP, and with NVIDIA Triton Inference Server. Both run on one scheduler."""
