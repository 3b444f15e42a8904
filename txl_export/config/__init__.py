"""One description of a Transformer-XL, whichever implementation trained it."""

from txl_export.config.ends import Dense, DenseActivation
from txl_export.config.model import Activation, ModelConfig, Projection
from txl_export.config.weights import weight_table

__all__ = ["Activation", "Dense", "DenseActivation", "ModelConfig", "Projection", "weight_table"]
