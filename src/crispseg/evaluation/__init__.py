"""Scoring masks against the ground truth, and testing whether a difference is significant."""

from crispseg.evaluation.api import evaluate
from crispseg.evaluation.intervals import Difference
from crispseg.evaluation.result import Evaluation, Row
from crispseg.evaluation.scoring import compare_masks

__all__ = ["Difference", "Evaluation", "Row", "compare_masks", "evaluate"]
