"""Scoring, suggestions and generation over long streams, on any backend."""

from txl_export.streams.controls import Controls
from txl_export.streams.generation import Completion, Token
from txl_export.streams.model import Model, load
from txl_export.streams.sampling import Sampler
from txl_export.streams.scoring import Score
from txl_export.streams.stream import Stream
from txl_export.streams.suggestions import Suggestion

__all__ = [
    "Completion", "Controls", "Model", "Sampler", "Score", "Stream", "Suggestion", "Token", "load",
]  # fmt: skip
