"""Scoring, suggestions and generation over long streams, on any backend."""

from txl_export.streams.files import score_file, score_files
from txl_export.streams.generation import Completion, Token
from txl_export.streams.model import Model, load
from txl_export.streams.sampling import Controls, Sampler
from txl_export.streams.scoring import Ranking, Score
from txl_export.streams.stream import Stream
from txl_export.streams.suggestions import Suggestion

__all__ = ["Completion", "Controls", "Model", "Ranking", "Sampler", "Score", "Stream", "Suggestion"]
__all__ += ["Token", "load", "score_file", "score_files"]
