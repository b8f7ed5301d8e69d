"""Finding the images of one split that are copies of images in another."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from crispseg.evaluation.grouping.content import ContentIndex, ImageSignature, compute_signature

_MAX_CANDIDATE_COUNT = 16
_MAX_THUMBNAIL_ERROR = 0.12
"""The largest difference at any cell of two copies' thumbnails, as a fraction of their range."""
_MAX_MEAN_THUMBNAIL_ERROR = 0.01
_REDUCED_SHAPE = (48, 48)
_MAX_SAMPLED_SIDE = 512


def compute_copy_signature(image: np.ndarray, spatial_shape: tuple[int, ...]) -> ImageSignature:
    """Average the pixels before `compute_signature`, whose sparse sample shifts when an image is resized or flipped."""
    if len(spatial_shape) != 2:
        return compute_signature(image, spatial_shape)
    row_step, column_step = (max(1, side // _MAX_SAMPLED_SIDE) for side in spatial_shape)
    sample = np.atleast_3d(image)[row_step // 2 :: row_step, column_step // 2 :: column_step, :3]
    channels = (Image.fromarray(channel.astype(np.float32)) for channel in np.moveaxis(sample, -1, 0))
    reduced = [np.asarray(channel.resize(_REDUCED_SHAPE, Image.Resampling.BOX)) for channel in channels]
    return compute_signature(np.stack(reduced, axis=-1), _REDUCED_SHAPE)


def find_copies(first: Sequence[ImageSignature], second: Sequence[ImageSignature]) -> tuple[set[int], set[int]]:
    """Return the indices in each split of the images that the other has re-encoded, resized, flipped or rotated."""
    signatures = [*first, *second]
    grays = np.stack([signature.gray for signature in signatures])
    means, copies = grays.mean((1, 2)), set()
    for index, *similar_indices in ContentIndex(signatures).find_duplicates():
        others = np.array(similar_indices)
        others = others[(others < len(first)) != (index < len(first))]
        # All frames of a fixed camera are similar, and are not copies, so the nearest ones are compared cell by cell.
        others = others[np.argsort(np.abs(means[others] - means[index]))[:_MAX_CANDIDATE_COUNT]]
        if len(others) and (is_copy := _match_thumbnails(grays[index], grays[others])).any():
            copies.update([index, *others[is_copy].tolist()])
    first_copies = {index for index in copies if index < len(first)}
    return first_copies, {index - len(first) for index in copies - first_copies}


def _match_thumbnails(gray: np.ndarray, others: np.ndarray) -> np.ndarray:
    variants = np.stack([np.rot90(each, turns) for each in (gray, gray.T) for turns in range(4)])
    errors, value_span = np.abs(others[:, None] - variants), np.ptp(gray)
    is_close = errors.max((2, 3)) <= _MAX_THUMBNAIL_ERROR * value_span
    return np.any(is_close & (errors.mean((2, 3)) <= _MAX_MEAN_THUMBNAIL_ERROR * value_span), axis=1)
