"""Ways to run a bundle, behind one interface. Each loads its libraries only when it is opened."""

from txl_export.backends.backend import Backend, State
from txl_export.backends.distribution import Distribution
from txl_export.backends.prediction import Prediction
from txl_export.backends.registry import BackendOptions, open_backend
from txl_export.machine.cores import default_threads

__all__ = [
    "Backend",
    "BackendOptions",
    "Distribution",
    "Prediction",
    "State",
    "default_threads",
    "open_backend",
]
