"""Training settings whose defaults depend on the data: flipping, preprocessing, crop size and bokeh."""

import math
import re

import numpy as np

from crispseg.bokeh import Bokeh
from crispseg.core.value_range import find_inlier_range
from crispseg.segmenter import Preprocessing
from crispseg.training.checkpoint import RunState
from crispseg.training.config import LINEAR_PROBE, TrainConfig
from crispseg.training.listener import Listener
from crispseg.training.preparation import TrainingData
from crispseg.utils.errors import InputError

_SAMPLED_IMAGE_COUNT = 32
"""The number of images from which the channel count and the value range are inferred."""
_MAX_PADDING_MULTIPLE = 128
"""Above this `size_multiple`, a backbone has a fixed input size, and the default crop is a multiple of it."""


def resolve_flip(data: TrainingData, config: TrainConfig, listener: Listener) -> TrainConfig:
    """Disable the default horizontal flip if the class names distinguish left from right."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(data.training.labels.names))}
    if "flip" in config.model_fields_set or not ({"left", "right"} <= words or {"l", "r"} <= words):
        return config
    listener.note("The classes distinguish left from right, so crops are not flipped. Set flip to override this.")
    return config.replace(flip=False)


def infer_preprocessing(
    data: TrainingData, config: TrainConfig, resumed_state: RunState | None, listener: Listener
) -> tuple[int, Preprocessing]:
    """Return the network's channel count, and the value range and size of its input."""
    dataset, channel_counts = data.training, {count for count, _ in data.survey.pixel_format_counts}
    samples, last_channel_varies = [], False
    for index in np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED_IMAGE_COUNT).astype(int)):
        pixels = np.atleast_3d(dataset.read_image(int(index)))
        pixels = pixels.reshape(-1, pixels.shape[2])[:: max(1, pixels[..., 0].size // 50_000) | 1]
        # An alpha channel is opaque or transparent almost everywhere, unlike a measured channel.
        last_channel_varies |= pixels.dtype.kind == "f" or float(np.isin(pixels[:, -1], (0, 255, 65535)).mean()) < 0.9
        if pixels.dtype != np.uint8:
            samples.append(pixels)
    channels = max(channel_counts)
    if channels <= 4 and (len(channel_counts) > 1 or channels == 1 or not last_channel_varies):
        channels = 3

    value_range = None
    if samples:
        values = np.concatenate(
            [pixels[:, : 1 if pixels.shape[1] < channels else channels].ravel() for pixels in samples]
        )
        value_range = _resolve_value_range(values[np.isfinite(values)].astype(np.float64), resumed_state)
        listener.note(f"The images are not 8-bit: {value_range[0]:.5g} is scaled to 0 and {value_range[1]:.5g} to 1.")

    max_side = config.max_side
    size_limit = 672 if config.network == LINEAR_PROBE else 1024
    median_side = float(np.median([max(shape) for shape in data.survey.shape_counts.elements()]))
    if max_side is None and median_side > size_limit:
        max_side = size_limit
        listener.note(f"Downscaling images to {size_limit} pixels on their longer side. max_side=0 keeps their size.")
    # DINOv2 has one token per 14 x 14 patch, so small images are upscaled to get enough tokens.
    zoom = max(1, 224 / median_side) if config.network == LINEAR_PROBE else 1
    return channels, Preprocessing(value_range=value_range, max_side=max_side or None, zoom=zoom, window=size_limit)


def _resolve_value_range(values: np.ndarray, resumed_state: RunState | None) -> tuple[float, float]:
    """Return the range of `values` without outliers and padding or, for a resumed run, the range that it began with."""
    low, high = values.min(), values.max()
    if resumed_state is None:
        low, high = find_inlier_range(values, low, high)
    elif stored_range := resumed_state.identity.get("value_range"):
        low, high = stored_range
    else:  # A checkpoint of crispseg 0.2.0 does not store its range, which was this percentile range.
        interior = values[(values > low) & (values < high)]
        if interior.size and np.ptp(percentiles := np.percentile(interior, [0.1, 99.9])) > 0:
            low, high = percentiles
    return float(low), float(high if high > low else low + 1)


def resolve_crop_shape(
    data: TrainingData, config: TrainConfig, preprocessing: Preprocessing, size_multiple: int
) -> tuple[int, ...]:
    """Return `config.crop` if it is set. Otherwise fit the default to the images and the network, to avoid padding."""
    if "crop" in config.model_fields_set:
        return config.crop
    input_shapes = [preprocessing.compute_input_shape(shape) for shape in data.survey.shape_counts]
    max_shape = (max(2, math.ceil(max(sizes) / 32)) * 32 for sizes in zip(*input_shapes, strict=True))
    crop_shape: tuple[int, ...] = config.crop
    if size_multiple > _MAX_PADDING_MULTIPLE:
        crop_shape = (size_multiple, size_multiple)
    return tuple(map(min, crop_shape, max_shape))


def create_bokeh(data: TrainingData, config: TrainConfig, listener: Listener) -> Bokeh | None:
    if not config.bokeh:
        return None
    labels = data.training.labels
    names = [labels.names[label] for label in labels.background if label != labels.ignore]
    if not names:
        raise InputError(
            "Bokeh dims the background, but this data has no background class for the first pass to predict. "
            "Name one with the data option background= or, for CamVid, use protocol=12.",
            parameter=("background", "protocol"),
        )
    rate = data.survey.background_rate if config.background_rate is None else config.background_rate
    listener.note(f"Bokeh dims {', '.join(names)}, with a background rate of {rate:.4f}.")
    return Bokeh(rate, labels.background, shrink=config.shrink, fusion=config.fusion)
