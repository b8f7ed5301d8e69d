"""The report's images, as data URIs."""

import base64
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from crispseg.core.labels import LabelSet
from crispseg.evaluation.examples import Example
from crispseg.io import convert_to_rgb, overlay
from crispseg.utils.errors import InputError

CORRECTED_COLOR, REGRESSED_COLOR = (40, 150, 255), (255, 120, 20)
"""Readers with a color vision deficiency can distinguish blue from orange."""

_MIN_DISPLAY_SIDE = 480
_MAP_SIDE = 320
_MAX_MAP_COUNT = 6


class ScoreMaps(NamedTuple):
    """An image, and each method's `(L, H, W)` probabilities for it, to be drawn class by class."""

    name: str
    image: np.ndarray
    probs: Mapping[str, np.ndarray]


def encode_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)  # Chroma subsampling would blur thin colored outlines.
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def draw_example(example: Example, labels: LabelSet) -> dict[str, object]:
    """Draw each mask over the image, and the pixels that the change corrected or made wrong."""
    # Small images are enlarged first, because the outlines would otherwise cover them.
    zoom = max(1, _MIN_DISPLAY_SIDE // max(example.truth.shape))
    image, truth, before, after = (
        pixels.repeat(zoom, 0).repeat(zoom, 1)
        for pixels in (example.image, example.truth, example.before, example.after)
    )
    # Class 0 is transparent, unless it has a color of its own, as in street scenes.
    colors = labels.colors
    transparent_labels = [labels.ignore, *([0] if colors is None or not any(colors[0]) else [])]
    changes = np.repeat((image.mean(-1, keepdims=True) * 0.6).astype(np.uint8), 3, -1)
    is_labeled = truth != labels.ignore
    changes[is_labeled & (after == truth) & (before != truth)] = CORRECTED_COLOR
    changes[is_labeled & (after != truth) & (before == truth)] = REGRESSED_COLOR
    masks = {"before": before, "after": after, "truth": truth}
    views = {name: overlay(image, mask, colors, clear=transparent_labels) for name, mask in masks.items()}
    uris = {name: encode_data_uri(Image.fromarray(pixels)) for name, pixels in (views | {"changes": changes}).items()}
    return {"example": example, "height": truth.shape[0], "width": truth.shape[1], **uris}


def draw_score_maps(maps: ScoreMaps, labels: LabelSet) -> dict[str, object]:
    """Draw each method's probability, from black (0) to white (1), for the classes with the largest areas."""
    probs = {name: np.asarray(values) for name, values in maps.probs.items()}
    if not probs or any(values.ndim != 3 or len(values) != len(labels) for values in probs.values()):
        shapes = [values.shape for values in probs.values()]
        raise InputError(f"The score maps of {maps.name} must be ({len(labels)}, H, W), but their shapes are {shapes}.")
    areas = np.array([values.mean((1, 2)) for values in probs.values()], np.float64).max(0)
    shown_labels = np.argsort(-areas, kind="stable")[:_MAX_MAP_COUNT].tolist()
    rows = {
        name: [_encode_thumbnail((values[label].clip(0, 1) * 255).round().astype(np.uint8)) for label in shown_labels]
        for name, values in probs.items()
    }
    classes = [labels.names[label] for label in shown_labels]
    return {"name": maps.name, "image": _encode_thumbnail(convert_to_rgb(maps.image)), "classes": classes, "rows": rows}


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_MAP_SIDE, _MAP_SIDE))
    return encode_data_uri(image)
