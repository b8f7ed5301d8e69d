"""The one definition of the refiner's networks, in terms of operations that the CPU and torch both implement.

Three U-Nets refine a label's one-vs-rest margin, at strides 4, 2 and 1. Each recomputes its color features from
the previous one's output, and runs only on the 4x4 blocks where that output is uncertain or changes sign. The
convolutions are submanifold sparse: inactive pixels are 0 in every layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple, Protocol

from array_api_compat import array_namespace

from crispseg.refiner.features import CELL_SIZES, FEATURE_COUNT
from crispseg.refiner.guide import Array, Guide, downsample_guide, pool_planes

type Weights = Mapping[str, Array]
"""For each layer, a (taps * inputs + 1, outputs) matrix whose last row is the bias."""


class Stage(NamedTuple):
    name: str
    level: int
    """The pyramid level on which it runs, at a stride of `2**level`."""
    widths: tuple[int, ...]
    """The channel count of each U-Net level. All are multiples of 16."""
    threshold: float
    """A block is active if its neighborhood has a margin above `-threshold` and one below `threshold`."""
    radius: int
    """The radius of that neighborhood, in blocks."""


STAGES = (
    Stage("coarse", 2, (32, 32, 48, 48), 4.5, 2),
    Stage("middle", 1, (16, 32, 32), 3.5, 1),
    Stage("fine", 0, (16,), 3.0, 1),
)
"""The stages with the thresholds of training."""


def create_stages(**thresholds: float) -> list[Stage]:
    """Create the named stages, with thresholds that select fewer blocks than in training."""
    return [stage._replace(threshold=thresholds[stage.name], radius=1) for stage in STAGES if stage.name in thresholds]


LEVEL_COUNT = STAGES[0].level + 1
ALIGNMENT = CELL_SIZES[-1] << STAGES[0].level
"""Image sizes are multiples of the coarsest cell."""
STAGE_HALO = 64
"""The receptive field's radius, in pixels of a stage."""
ESTIMATOR_WIDTHS = (32, 32, 48)
PATCH_SIZE = 48
_OUTPUT_GAIN = 4.0


class Ops[Sites, Hidden](Protocol):
    """`Sites` is a set of active pixels, and `Hidden` has a feature vector for each pixel of such a set."""

    max_window_side: int
    max_batch_pixels: int
    """A larger image is split into windows, and its labels into batches, which bounds the memory of a stage."""

    def find_argmax(self, planes: Array) -> Array:
        """Find the (H, W) index of the largest of (B, H, W) planes."""

    def convert_to_margins(self, logits: Array) -> Array:
        """Subtract from each of the (B, H, W) `logits`, which may be overwritten, the largest of the others."""

    def upsample(self, planes: Array) -> Array:
        """Double the size of (B, H, W) planes by bilinear interpolation."""

    def find_sites(self, margins: Array, coverage: Array, threshold: float, radius: int) -> Sites:
        """Select the active 4x4 blocks, as `Stage` describes. Pixels without data are ignored."""

    def compute_features(self, guide: Guide, margins: Array, inputs: Array, log_errors: Array, sites: Sites) -> Hidden:
        """Compute the input features from the current `margins` and the network's `inputs`, both (B, H, W)."""

    def convolve(self, hidden: Hidden, layer: Array, stride: int = 1) -> Hidden:
        """Apply a 3x3 convolution and a ReLU. With stride 2, a pixel is active if one of its 2x2 block is."""

    def merge(self, skip: Hidden, coarse: Hidden, layer: Array) -> Hidden:
        """Add a 1x1 convolution of `coarse`, upsampled by repetition, to `skip`."""

    def add_output(self, margins: Array, hidden: Hidden, layer: Array) -> Array:
        """Add a 1x1 convolution with one output to `margins`, which may be overwritten."""

    def remove_weak_components(
        self, labels: Array, margins: Array, initial_labels: Array, label_count: int, min_evidence: float, weight: float
    ) -> Array:
        """Apply `kernels.components.remove_weak_components` to int32 `labels`, which may be overwritten."""

    def average(self, hidden: Hidden) -> Array:
        """Compute the (B, channels) sum over the active pixels, divided by the pixel count of a plane."""


def list_layers() -> Iterator[tuple[str, int, int]]:
    """Yield each layer's name, fan-in and output count."""
    for name, _, widths, _, _ in STAGES:
        yield f"{name}.stem", 9 * FEATURE_COUNT, widths[0]
        for level, (fine, coarse) in enumerate(pairwise(widths)):
            yield f"{name}.down{level}", 9 * fine, coarse
            yield f"{name}.encode{level}", 9 * coarse, coarse
            yield f"{name}.merge{level}", coarse, fine
        for level, width in enumerate(widths[:-1] or widths):
            yield f"{name}.decode{level}", 9 * width, width
        yield f"{name}.output", widths[0], 1
    for level, (fine, coarse) in enumerate(pairwise((FEATURE_COUNT, *ESTIMATOR_WIDTHS))):
        yield f"estimator.down{level}", 9 * fine, coarse
        if level:
            yield f"estimator.encode{level}", 9 * coarse, coarse
    yield "estimator.dense", ESTIMATOR_WIDTHS[-1], ESTIMATOR_WIDTHS[-1]
    yield "estimator.output", ESTIMATOR_WIDTHS[-1], 2


def run_stage(
    ops: Ops[Any, Any], weights: Weights, stage: Stage, guide: Guide, margins: Array, inputs: Array, log_errors: Array
) -> Array:
    """Refine (B, H, W) `margins`, which may be overwritten. Pixels without data get 0."""
    if prod(margins.shape) <= ops.max_batch_pixels or len(guide.colors) > 1:
        return _run_unet(ops, weights, stage, guide, margins, inputs, log_errors)
    xp, is_whole = array_namespace(margins), max(margins.shape[1:]) <= ops.max_window_side
    output = margins if is_whole else xp.empty_like(margins)
    for row_parts, column_parts in product(*(_split_axis(size, ops.max_window_side) for size in margins.shape[1:])):
        window, core, inner = ((..., *parts) for parts in zip(row_parts, column_parts, strict=True))
        part = Guide(guide.colors[window], guide.color_count, guide.coverage[window], guide.gradients[window])
        group_size = max(1, ops.max_batch_pixels // prod(part.coverage.shape))
        for group in (slice(start, start + group_size) for start in range(0, len(margins), group_size)):
            planes = margins[group] if is_whole else xp.asarray(margins[group][window], copy=True)
            refined = _run_unet(ops, weights, stage, part, planes, inputs[group][window], log_errors[group])
            if refined is not planes or not is_whole:
                output[group][core] = refined[inner]
    return output


def _split_axis(size: int, max_size: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield overlapping windows of an axis, with the core of each relative to the axis and to the window."""
    step = size if size <= max_size else max_size - 2 * STAGE_HALO
    for start in range(0, size, step):
        first, stop = max(start - STAGE_HALO, 0), min(start + step, size)
        yield slice(first, stop + STAGE_HALO), slice(start, stop), slice(start - first, stop - first)


def _run_unet(
    ops: Ops[Any, Any], weights: Weights, stage: Stage, guide: Guide, margins: Array, inputs: Array, log_errors: Array
) -> Array:
    name = stage.name
    sites = ops.find_sites(margins, guide.coverage, stage.threshold, stage.radius)
    skips = [ops.convolve(ops.compute_features(guide, margins, inputs, log_errors, sites), weights[f"{name}.stem"])]
    for level in range(len(stage.widths) - 1):
        hidden = ops.convolve(skips[-1], weights[f"{name}.down{level}"], 2)
        skips.append(ops.convolve(hidden, weights[f"{name}.encode{level}"]))
    hidden = skips.pop()
    for level in reversed(range(max(len(skips), 1))):
        if skips:
            hidden = ops.merge(skips.pop(), hidden, weights[f"{name}.merge{level}"])
        hidden = ops.convolve(hidden, weights[f"{name}.decode{level}"])
    margins = ops.add_output(margins, hidden, _OUTPUT_GAIN * weights[f"{name}.output"])
    xp = array_namespace(margins)
    margins *= xp.astype(guide.coverage > 0, margins.dtype)
    return margins


def build_pyramid(guide: Guide, level_count: int = LEVEL_COUNT) -> list[Guide]:
    guides = [guide]
    while len(guides) < level_count:
        guides.append(downsample_guide(guides[-1]))
    return guides


def pool_margins(margins: Array, guides: Sequence[Guide]) -> list[Array]:
    """Average `margins`, which are 0 at pixels without data, over the pixels with data at every level of `guides`."""
    levels, sums = [margins], margins
    for guide in guides[1:]:
        sums = pool_planes(sums)
        levels.append(sums / (guide.coverage + 1e-12))
    return levels


def run_stages(
    ops: Ops[Any, Any],
    weights: Weights,
    guides: Sequence[Guide],
    inputs: Sequence[Array],
    log_errors: Array,
    stages: Sequence[Stage] = STAGES,
) -> list[Array]:
    """Refine margins from coarse to fine, and return the output of each stage, which the next one may overwrite.

    Parameters
    ----------
    guides, inputs : one for each pyramid level, finest first
        `inputs` are (B, H, W) margins within `MAX_MARGIN`.
    log_errors : (B,) array
        The natural logarithm of the mean boundary error, in pixels of the finest level.
    """
    outputs: list[Array] = []
    # Doubling puts every pixel that the first stage skips beyond the thresholds of the later stages.
    level, margins = stages[0].level, 2 * inputs[stages[0].level]
    for stage in (stages[0]._replace(threshold=2 * stages[0].threshold), *stages[1:]):
        if stage.level < level:
            level, margins = stage.level, ops.upsample(margins)
        margins = run_stage(ops, weights, stage, guides[level], margins, inputs[level], log_errors)
        outputs.append(margins)
    return outputs


def describe_patches(ops: Ops[Any, Any], weights: Weights, guide: Guide, margins: Array) -> Array:
    """Compute the estimator's (B, channels) descriptor of each patch."""
    xp = array_namespace(margins)
    sites = ops.find_sites(margins, guide.coverage, float("inf"), 0)
    hidden = ops.compute_features(guide, margins, margins, xp.zeros_like(margins[:, 0, 0]), sites)
    for level in range(len(ESTIMATOR_WIDTHS)):
        hidden = ops.convolve(hidden, weights[f"estimator.down{level}"], 2)
        if level:
            hidden = ops.convolve(hidden, weights[f"estimator.encode{level}"])
    return ops.average(hidden)


def predict_error(weights: Weights, descriptors: Array) -> Array:
    """From (..., channels) mean descriptors, predict the logit that the mask is exact and its log error otherwise."""
    dense, output = weights["estimator.dense"], weights["estimator.output"]
    hidden = descriptors @ dense[:-1] + dense[-1]
    return (hidden * (hidden > 0)) @ output[:-1] + output[-1]
