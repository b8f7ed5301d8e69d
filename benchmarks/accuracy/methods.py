"""The methods that are compared. Each maps an image to a function from logits or a mask to a refined mask."""

from collections.abc import Callable
from functools import partial

import cv2
import numba
import numpy as np
from scipy.special import softmax

import crispseg

type Method = Callable[[np.ndarray], np.ndarray]

_PAMR_DILATIONS, _PAMR_ITERATIONS = (1, 2, 4, 8, 12, 24), 10
_PAMR_PADDING = max(_PAMR_DILATIONS)
_PAMR_OFFSETS = _PAMR_PADDING + np.array(
    [(dilation * y, dilation * x) for dilation in _PAMR_DILATIONS for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
)
_GUIDED_RADIUS, _GUIDED_EPSILON = 6, 65.0
_ZOOM = 4


def convert_to_mask(scores: np.ndarray) -> np.ndarray:
    return (scores if scores.ndim == 2 else scores.argmax(axis=0)).astype(np.uint8)


def _create_crispseg(image: np.ndarray, crf: str | None) -> Method:
    def refine(scores: np.ndarray) -> np.ndarray:
        arguments = {"labels": convert_to_mask(scores)} if scores.ndim == 2 else {"logits": scores}
        return crispseg.refine(image, **arguments, crf=crf, threads=1).labels

    return refine


def _create_enlarged(image: np.ndarray) -> Method:
    """Refine the image and its mask at 4 times their size, and sample the result at the original pixels."""
    refine = _create_crispseg(cv2.resize(image, None, fx=_ZOOM, fy=_ZOOM, interpolation=cv2.INTER_CUBIC), None)
    return lambda mask: refine(mask.repeat(_ZOOM, 0).repeat(_ZOOM, 1))[_ZOOM // 2 :: _ZOOM, _ZOOM // 2 :: _ZOOM]


def _filter_probabilities(filter_plane: Callable[[np.ndarray], np.ndarray], scores: np.ndarray) -> np.ndarray:
    """Apply a linear filter that preserves constants, so the first label's plane follows from the others."""
    ids = np.unique(scores) if scores.ndim == 2 else np.arange(len(scores))
    planes = (scores == ids[:, None, None]).astype(np.float32) if scores.ndim == 2 else softmax(scores, axis=0)
    filtered = [filter_plane(plane) for plane in planes[1:]]
    return ids[np.argmax([1 - sum(filtered, np.zeros_like(planes[0])), *filtered], axis=0)]


@numba.njit(fastmath=True)
def _propagate(padded: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    output = np.zeros(weights.shape[1:], np.float32)
    for row in range(len(output)):
        target = output[row]
        for index in range(len(offsets)):
            source, factors = padded[row + offsets[index, 0], offsets[index, 1] :], weights[index, row]
            for column in range(len(target)):
                target[column] += factors[column] * source[column]
    return output


def _create_pamr(image: np.ndarray) -> Method:
    """Pixel-adaptive mask refinement (Araslanov and Roth, 2020)."""
    pixels, (height, width) = image.transpose(2, 0, 1).astype(np.float32, order="C") / 255, image.shape[:2]
    padded = np.pad(pixels, [(0, 0), *2 * [(_PAMR_PADDING, _PAMR_PADDING)]], "edge")
    differences = [padded[:, y : y + height, x : x + width] - pixels for y, x in _PAMR_OFFSETS]
    # The window also holds the center once for each dilation.
    count = len(differences) + len(_PAMR_DILATIONS)
    variance = (sum(map(np.square, differences)) - sum(differences) ** 2 / count) / (count - 1)
    scale = 1e-8 + 0.1 * np.sqrt(variance.clip(min=0))
    weights = softmax(np.stack([-(np.abs(difference) / scale).mean(axis=0) for difference in differences]), axis=0)
    weights[weights < 1e-12] = 0  # Denormals are slow.

    def filter_plane(plane: np.ndarray) -> np.ndarray:
        for _ in range(_PAMR_ITERATIONS):
            plane = _propagate(np.pad(plane + np.float32(1e-12), _PAMR_PADDING, "edge"), weights, _PAMR_OFFSETS)
        return plane

    return partial(_filter_probabilities, filter_plane)


def _create_guided_filter(image: np.ndarray) -> Method:
    """The color guided filter (He, Sun and Tang, 2013)."""

    def average(values: np.ndarray) -> np.ndarray:
        planes = values.reshape(*values.shape[:2], -1)
        return cv2.blur(planes, (2 * _GUIDED_RADIUS + 1,) * 2, borderType=cv2.BORDER_REFLECT).reshape(values.shape)

    guide = image.astype(np.float32)
    mean = average(guide)
    covariance = average(guide[..., None] * guide[..., None, :]) - mean[..., None] * mean[..., None, :]
    inverse = np.linalg.inv(covariance + _GUIDED_EPSILON * np.eye(3, dtype=np.float32))

    def filter_plane(plane: np.ndarray) -> np.ndarray:
        plane_mean = average(plane)
        slope = np.einsum("yxij,yxj->yxi", inverse, average(guide * plane[..., None]) - mean * plane_mean[..., None])
        intercept = plane_mean - np.einsum("yxi,yxi->yx", slope, mean)
        return np.einsum("yxi,yxi->yx", average(slope), guide) + average(intercept)

    return partial(_filter_probabilities, filter_plane)


METHODS: dict[str, Callable[[np.ndarray], Method]] = {
    "Input": lambda image: convert_to_mask,
    "Default": partial(_create_crispseg, crf=None),
    "PAMR": _create_pamr,
    "Guided filter": _create_guided_filter,
    "DeepLab preset": partial(_create_crispseg, crf="deeplab"),
    "PSA preset": partial(_create_crispseg, crf="psa"),
    "Default, enlarged": _create_enlarged,
    "Input, no grid": lambda image: convert_to_mask,
    "Default, no grid": partial(_create_crispseg, crf=None),
}
