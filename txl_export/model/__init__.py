"""One description of a Transformer-XL, whichever implementation trained it."""

from txl_export.model.config import Activation, Dense, DenseActivation, ModelConfig, Projection
from txl_export.model.weights import weight_table

__all__ = ["Activation", "Dense", "DenseActivation", "ModelConfig", "Projection", "weight_table"]
