"""Running models that have no vocabulary head: classifiers, taggers, encoders and agents."""

from txl_export.tasks.agent import Agent, Decision
from txl_export.tasks.files import RunSummary, TableComparison, compare_on_table, run_files
from txl_export.tasks.predictor import Predictor, Result

__all__ = [
    "Agent",
    "Decision",
    "Predictor",
    "Result",
    "RunSummary",
    "TableComparison",
    "compare_on_table",
    "run_files",
]
