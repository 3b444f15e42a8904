"""Moved to `txl_export.reference.quantization`."""

from txl_export.reference.quantization import INT4_BLOCK, INT8_LIMIT, to_int4, to_int8

__all__ = ["INT4_BLOCK", "INT8_LIMIT", "to_int4", "to_int8"]
