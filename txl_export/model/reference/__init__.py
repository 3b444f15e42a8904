"""Transformer-XL as the paper writes it: the oracle for parity and the eager baseline."""

from txl_export.model.reference.model import TransformerXL

__all__ = ["TransformerXL"]
