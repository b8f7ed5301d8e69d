"""Turning a caller's images into a `PhotoBank`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from crispseg.core.guide_image import prepare_image
from crispseg.refiner.training.photos import PhotoBank, segment_photos
from crispseg.utils.errors import InputError

type NamedImage = tuple[str, NDArray[Any], NDArray[np.integer] | None]
"""A name, an (H, W[, C]) image, and its (H, W) class ids or None."""

_MIN_SIDE = 16
_MAX_VALUE_COUNT = 1 << 30


def create_photo_bank(
    images: Iterable[NamedImage], ignore_index: int | None, device: torch.device
) -> tuple[PhotoBank, dict[str, object]]:
    """Load `images`, which all have masks or all have none, and return the bank and a record of its contents."""
    photos, masks, digest, value_count = [], [], hashlib.sha256(), 0
    for name, image, mask in images:
        if (mask is not None and mask.ndim != 2) or image.ndim > 3 or min(image.shape[:2]) < _MIN_SIDE:
            raise InputError(
                f"The refiner trains on 2-D images of at least {_MIN_SIDE}x{_MIN_SIDE} pixels, but {name} has the "
                f"shape {image.shape}."
            )
        if (value_count := value_count + image.size) > _MAX_VALUE_COUNT:
            raise InputError(f"The images up to {name} hold over {_MAX_VALUE_COUNT:,} values. Train on a subset.")
        if mask is not None:
            if (is_ignored := mask == ignore_index).all():
                continue
            masks.append(mask[tuple(distance_transform_edt(is_ignored, return_distances=False, return_indices=True))])
            digest.update(masks[-1].tobytes())
        colors = prepare_image(image, image.shape[:2], -1 if image.ndim == 3 else None, name=name).colors
        photos.append((colors.astype(np.float32) / 255).clip(0, 1).reshape(*image.shape[:2], -1))
        digest.update(photos[-1].tobytes())
    if not photos:
        raise InputError("There is no image to train on.")
    # Channels are repeated up to the largest count, since the features do not depend on their number.
    channel_count = max(photo.shape[2] for photo in photos)
    photos = [photo[..., np.arange(channel_count) % photo.shape[2]] for photo in photos]
    record = {"image_count": len(photos), "is_labeled": bool(masks), "sha256": digest.hexdigest()}
    return PhotoBank(photos, masks or segment_photos(photos), device), record
