"""Validation of the inputs that only one term reads: detections, segments and guide features."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, check_no_invalid_values, to_numeric_array
from crispseg.core.detections import Detections, check_detections
from crispseg.core.guide_image import GuideImage
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape


def attach_auxiliary_inputs(
    guide_image: GuideImage,
    *,
    detections: Detections | None = None,
    segments: ArrayInput | None = None,
    guide: ArrayInput | None = None,
) -> GuideImage:
    """Return `guide_image` with the inputs that are not None, validated."""
    if detections is not None:
        guide_image = replace(guide_image, detections=check_detections(detections))
    if segments is not None:
        guide_image = replace(guide_image, segments=_prepare_segments(segments, guide_image.shape))
    if guide is not None:
        features = to_numeric_array(guide, "guide")
        check_no_invalid_values(~np.isfinite(features), "guide", "NaN or infinite", "Check the model that produced it.")
        guide_image = replace(guide_image, guide=flatten_guide(features, guide_image.shape))
    return guide_image


def flatten_guide(guide: DeviceArray, shape: Shape) -> DeviceArray:
    """Reshape features of shape (K, *shape), (*shape, K) or `shape` to (N, K)."""
    guide_shape = tuple(guide.shape)
    if shape in (guide_shape, guide_shape[1:]):
        return guide.reshape(-1, np.prod(shape)).T
    if guide_shape[:-1] == shape:
        return guide.reshape(-1, guide_shape[-1])
    raise InputError(
        f"guide= must hold K features for each pixel of {shape}, but its shape is {guide_shape}. Resize it.",
        parameter="guide",
    )


def _prepare_segments(segments: ArrayInput, shape: Shape) -> NDArray[np.int32]:
    ids = to_numeric_array(segments, "segments")
    if ids.shape != shape:
        raise InputError(
            f"segments= must hold one id for each pixel, with shape {shape}, but its shape is {ids.shape}. "
            "Merge a stack of masks into one map of ids, with -1 outside them.",
            parameter="segments",
        )
    if ids.dtype.kind == "f":
        is_invalid = ~np.isfinite(ids) | (ids != np.rint(ids))
        check_no_invalid_values(is_invalid, "segments", "fractional or NaN", "Pass integer ids.")
    ids = ids.reshape(-1)
    # Sorting one id per run is much faster than sorting one per pixel.
    run_starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    distinct_ids, indices = np.unique(ids[run_starts], return_inverse=True)
    indices = np.maximum(indices - np.count_nonzero(distinct_ids < 0), -1).astype(np.int32)
    return np.repeat(indices, np.diff(run_starts, append=len(ids)))
