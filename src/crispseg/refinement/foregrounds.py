"""`box_foregrounds`: the foreground estimation of `ObjectCues`, for inspection and reuse."""

from collections.abc import Sequence

from crispseg.core.arrays import to_image_array
from crispseg.core.detections import Detections, check_detections
from crispseg.core.guide_image import prepare_image
from crispseg.crf.terms.foreground import find_foregrounds
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput


def box_foregrounds(
    image: ArrayInput,
    detections: Detections,
    *,
    value_range: Sequence[float] | None = None,
    nodata: ArrayInput | None = None,
) -> Detections:
    """Return the detections with the masks that `ObjectCues` estimates from the image for those without one.

    `image` is (H, W[, C]), or (D, H, W[, C]) for the boxes of a volume. The keywords are those of `refine`.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.zeros((40, 40), np.uint8)
    >>> image[10:30, 12:28] = 200
    >>> detections = box_foregrounds(image, Detections([[10, 8, 30, 32]], [1]))
    >>> int(detections.masks.sum())
    320
    """
    pixels = to_image_array(image, "image")
    check_detections(detections)
    if not len(detections):
        return detections
    rank = detections.boxes.shape[1] // 2
    if pixels.ndim not in (rank, rank + 1):
        raise InputError(f"The boxes have {rank} axes, but the image has shape {pixels.shape}. Put its channels last.")
    channel_axis = None if pixels.ndim == rank else rank
    guide_image = prepare_image(pixels, pixels.shape[:rank], channel_axis, value_range=value_range, nodata=nodata)
    detections.check_image(guide_image.shape)
    return find_foregrounds(guide_image, detections)
