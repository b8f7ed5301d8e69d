"""Trained models for prediction. Requires the [torch] extra."""

from crispseg.utils.errors import require_extra

with require_extra("torch", "Running a model"):
    from crispseg.segmenter.detector import Detector
    from crispseg.segmenter.inputs import Preprocessing
    from crispseg.segmenter.model import Segmenter

__all__ = ["Detector", "Preprocessing", "Segmenter"]
