"""Searching for the CRF settings that suit a data set, and evaluating them on held-out images."""

from crispseg.tuning.result import Tuning
from crispseg.tuning.run import tune

__all__ = ["Tuning", "tune"]
