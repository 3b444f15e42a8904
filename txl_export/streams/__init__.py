"""Scoring and generation over long streams, on any backend."""

from txl_export.streams.model import Model, load
from txl_export.streams.sampling import Sampler
from txl_export.streams.scoring import Score
from txl_export.streams.stream import Stream

__all__ = ["Model", "Sampler", "Score", "Stream", "load"]
