"""Finds Transformer-XL's attention in any ONNX graph, and replaces it with the fused operator.

`sites` finds each softmax between matrix products. `scores` and `masks` learn what it computes by
running that part of the graph on chosen numbers, so the exporter's spelling doesn't matter.
`rewrite` puts the operator in its place, and `pipeline` compares the two models before it writes.
"""

from txl_export.fuse.pipeline import FuseReport, ModelComparison, compare_models, fuse_model

__all__ = ["FuseReport", "ModelComparison", "compare_models", "fuse_model"]
