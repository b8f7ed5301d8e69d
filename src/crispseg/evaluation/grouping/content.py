"""What pixel content says about the source of each image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_TEXTURE_SIDE = 24
_COLOR_SIDE = 8
_BLOCK_SIZE = 512
_MAX_AUGMENTED_COUNT = 4000
"""The search is quadratic, so larger sets are not searched for flipped and rotated copies, which costs 8 times more."""

# Texture similarities, above the median of the set. That of unrelated photos has a standard deviation of 0.04.
_DUPLICATE_SIMILARITY = 0.45
_NEIGHBOR_SIMILARITY = 0.2
_SLOW_SEQUENCE_SIMILARITY = 0.08
_DUPLICATE_VOLUME_SIMILARITY = 0.9
"""Absolute, and higher than for photos, because registered scans of different patients resemble each other."""


class ImageSignature(NamedTuple):
    """Thumbnails of an image, or of the central slice of a volume."""

    gray: np.ndarray
    color: np.ndarray
    is_volume: bool


def compute_signature(image: np.ndarray, spatial_shape: tuple[int, ...]) -> ImageSignature:
    """Compute the signature of a channels-last image from at most about 200x200 of its pixels."""
    shape = (1, *spatial_shape) if len(spatial_shape) == 1 else spatial_shape
    plane = image.reshape(*shape, -1)[..., :3]
    while plane.ndim > 3:
        axis = int(np.argmin(plane.shape[:-1]))
        plane = np.moveaxis(plane, axis, 0)[plane.shape[axis] // 2]
    steps = [max(1, side // (4 * _TEXTURE_SIDE)) for side in plane.shape[:2]]
    plane = np.nan_to_num(plane[:: steps[0], :: steps[1]].astype(np.float32), posinf=0, neginf=0).clip(-1e9, 1e9)
    size = (_TEXTURE_SIDE, _TEXTURE_SIDE)
    channels = [Image.fromarray(channel).resize(size, Image.Resampling.BOX) for channel in np.moveaxis(plane, -1, 0)]
    thumbnail = np.resize(np.stack([np.asarray(channel) for channel in channels]), (3, *size))
    factor = _TEXTURE_SIDE // _COLOR_SIDE
    color = thumbnail.reshape(3, _COLOR_SIDE, factor, _COLOR_SIDE, factor).mean((2, 4))
    return ImageSignature(thumbnail.mean(0), color.ravel(), len(spatial_shape) > 2)


class ContentIndex:
    """Pairwise comparisons of a set of images.

    Texture similarity is the cosine between the signs of the thumbnails' second differences. Every pixel has the same
    weight in it, so photos that only share a layout, such as a centered object, stay dissimilar.
    """

    def __init__(self, signatures: Sequence[ImageSignature]) -> None:
        self._grays = np.stack([signature.gray for signature in signatures])
        self._colors = np.stack([signature.color for signature in signatures]).astype(np.float64)
        self._colors -= self._colors.mean(0)
        self._has_volumes = any(signature.is_volume for signature in signatures)
        self._textures = _compute_textures(self._grays)
        first, second = np.random.default_rng(0).integers(len(signatures), size=(2, 1000))
        first, second = first[first != second], second[first != second]
        median_similarity = float(np.median(self._compute_similarities(first, second)))
        # If most pairs are near-duplicates, the median describes one scene instead of unrelated images.
        self._baseline = max(0.0, median_similarity) if median_similarity < _DUPLICATE_SIMILARITY else 0.0
        self._median_distance = float(np.median(self._compute_distances(first, second)))

    def _compute_similarities(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", self._textures[first], self._textures[second])

    def _compute_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(self._colors[first] - self._colors[second]).mean(1)

    def find_duplicates(self) -> Iterator[list[int]]:
        """Yield sets of identical or nearly identical images, including flipped and rotated copies."""
        first_indices: dict[bytes, int] = {}
        for index in np.flatnonzero(self._textures.any(1)).tolist():  # Blank slices must not join two patients.
            yield [first_indices.setdefault(self._grays[index].tobytes(), index), index]
        threshold = _DUPLICATE_VOLUME_SIMILARITY if self._has_volumes else self._baseline + _DUPLICATE_SIMILARITY
        variants = [np.rot90(grays, turns, (1, 2)) for grays in (self._grays, self._grays.mT) for turns in range(4)]
        for grays in variants if len(self._grays) <= _MAX_AUGMENTED_COUNT else variants[:1]:
            for start in range(0, len(grays), _BLOCK_SIZE):
                is_similar = (
                    _compute_textures(grays[start : start + _BLOCK_SIZE]) @ self._textures[start:].T > threshold
                )
                for offset in np.flatnonzero(is_similar.any(1)).tolist():
                    yield [start + offset, *(start + np.flatnonzero(is_similar[offset])).tolist()]

    def find_continuations(self, sequence: Sequence[int]) -> Iterator[list[int]]:
        """Yield the consecutive pairs of `sequence` in which the second image continues the first."""
        if self._has_volumes or len(sequence) < 2:
            return
        first, second = np.array(sequence[:-1]), np.array(sequence[1:])
        similarities = self._compute_similarities(first, second) - self._baseline
        is_linked = similarities > _NEIGHBOR_SIMILARITY
        if len(sequence) >= 8 and np.median(similarities) > _SLOW_SEQUENCE_SIMILARITY:
            # A video with a low frame rate: link all frames except across a cut.
            is_linked |= self._compute_distances(first, second) < 0.7 * self._median_distance
        yield from np.column_stack([first, second])[is_linked].tolist()

    def find_nearest_neighbors(self) -> np.ndarray:
        """Return the index of each image's nearest other image, by the color thumbnails."""
        squared_norms, neighbors = np.square(self._colors).sum(1), []
        for start in range(0, len(self._colors), _BLOCK_SIZE):
            distances = squared_norms - 2 * self._colors[start : start + _BLOCK_SIZE] @ self._colors.T
            np.fill_diagonal(distances[:, start:], np.inf)
            neighbors.append(distances.argmin(1))
        return np.concatenate(neighbors)


def _compute_textures(grays: np.ndarray) -> np.ndarray:
    differences = np.concatenate([np.diff(grays, 2, axis).reshape(len(grays), -1) for axis in (1, 2)], 1)
    signs = np.sign(differences) * (np.abs(differences) > 1e-5 * np.abs(grays).max((1, 2))[:, None])
    # The floor on the norm keeps two mostly flat images from being similar through one common edge.
    return signs / np.sqrt(np.maximum(np.count_nonzero(signs, axis=1), signs.shape[1] / 2), dtype=np.float32)[:, None]
