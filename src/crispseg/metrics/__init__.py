"""Segmentation metrics. Overlap metrics are fractions from 0 to 1; distances are in the units of the pixel spacing."""

from crispseg.metrics.boundary import BoundaryIoU, TrimapIoU
from crispseg.metrics.confusion import ConfusionMatrix
from crispseg.metrics.surface_distance import SurfaceMetrics, compute_surface_metrics

__all__ = ["BoundaryIoU", "ConfusionMatrix", "SurfaceMetrics", "TrimapIoU", "compute_surface_metrics"]
