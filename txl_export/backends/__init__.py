"""Ways to run a bundle, behind one interface."""

from txl_export.backends.backend import Backend
from txl_export.backends.distribution import Distribution
from txl_export.backends.prediction import Prediction

__all__ = ["Backend", "Distribution", "Prediction"]
