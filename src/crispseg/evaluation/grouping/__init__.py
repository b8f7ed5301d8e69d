"""Groups of dependent images: frames of a video, slices of a patient, tiles of a scene, and near-duplicates."""

from crispseg.evaluation.grouping.api import Groups, detect_groups, find_groups, resolve_groups
from crispseg.evaluation.grouping.content import ImageSignature, compute_signature

__all__ = ["Groups", "ImageSignature", "compute_signature", "detect_groups", "find_groups", "resolve_groups"]
