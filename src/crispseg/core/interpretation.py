"""What only the whole of the scores shows: their true kind, their scale, and where they lie on the image.

`interpret_scores` reads a sparse sample, so it runs once for an array, a tensor on any device or a raster on disk.
"""

from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import AlignmentScorer, ContentBox, NodataSource, ScoreSampler, convert_to_color_planes
from crispseg.core.arrays import DeviceArray
from crispseg.core.grid_sampling import SliceableArray, read_uniform_grid
from crispseg.core.independent_planes import MIN_UNCOVERED_FRACTION, check_exclusive_planes
from crispseg.core.letterbox import Letterbox, crop_to_content, detect_letterbox, is_placement_certain, parse_letterbox
from crispseg.core.mattes import MIN_MATTE_MAXIMUM, check_not_soft_mask
from crispseg.core.orientation import check_orientation, create_screening
from crispseg.core.score_encoding import infer_encoding
from crispseg.core.score_values import ScoreValues
from crispseg.core.scores import MAX_OVERSHOOT, ScoreKind
from crispseg.utils.types import Shape


@dataclass(frozen=True)
class ScoreInterpretation:
    """How to read the planes that `interpret_scores` examined."""

    kind: ScoreKind
    """The kind that the values are, which is "probs" for probabilities that were passed as logits."""
    scale: float = 1.0
    """The value that stands for a probability of 1 in a single plane."""
    content_box: ContentBox | None = None
    """The cells that cover the image, or None if all of them do."""
    is_one_hot: bool = False

    @property
    def is_hard(self) -> bool:
        """Whether the planes are a label map or one-hot."""
        return self.is_one_hot or self.kind == "labels"

    def transform_planes(self, planes: DeviceArray, shape: Shape) -> DeviceArray:
        """Return in-memory (L, *cells) `planes` scaled, without padding, and no larger than an image of `shape`."""
        planes = crop_to_content(planes, self.content_box, shape, is_labels=self.is_hard)
        return planes if self.scale == 1 else planes / np.float32(self.scale)


def interpret_scores(
    image: SliceableArray,
    planes: SliceableArray,
    kind: ScoreKind,
    *,
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    num_labels: int | None = None,
    nodata: NodataSource = None,
) -> ScoreInterpretation:
    """Determine how to read `planes`, and raise `InputError` if they cannot be a segmentation of `image` as they are.

    Parameters
    ----------
    image : (*shape, C) array
    planes : (L, *cells) array
        L is 1 for a label map or a sigmoid. Masked values are ignored.
    nodata : float, one float per channel, or bool array of `shape`, optional
        The image's nodata. The scores there are ignored.

    The other arguments are those of `refine`.
    """
    scorer, cell_shape = AlignmentScorer(image, nodata), tuple(planes.shape[1:])
    box = None if letterbox is None else parse_letterbox(letterbox, scorer.shape, cell_shape)
    values, scale, is_one_hot = ScoreValues(planes, scorer, box), 1.0, False
    if kind == "labels" and num_labels is None:
        check_not_soft_mask(planes)
    is_plain = kind == "labels" or planes.shape[0] == num_labels == 1 or _has_plain_values(values.sample[None], kind)[0]
    if not is_plain:
        kind, scale = infer_encoding(values, kind)
    sampler = ScoreSampler(planes, kind, scale)
    if letterbox is None and (box := detect_letterbox(scorer, sampler)) is not None:
        values, is_plain = ScoreValues(planes, scorer, box), False
    if not is_plain and planes.shape[0] > 1:
        is_one_hot = kind == "probs" and bool((np.count_nonzero(values.sample > 0, axis=0) <= 1).all())
        check_exclusive_planes(values, kind)
    if check_alignment:
        check_orientation(scorer, sampler, box, values.sample)
    return ScoreInterpretation(kind, scale, box, is_one_hot)


def screen_batch(
    images: DeviceArray,
    planes: DeviceArray,
    kind: ScoreKind,
    *,
    check_alignment: bool = True,
    num_labels: int | None = None,
) -> NDArray[np.bool_]:
    """Return for each entry of a batch whether `interpret_scores` is certain to return `ScoreInterpretation(kind)`.

    That holds without `letterbox` and `nodata`. The number of reads does not depend on the batch size.

    Parameters
    ----------
    images : (B, *shape, C) array or tensor
    planes : (B, L, *cells) array or tensor
    """
    shape, cell_shape = tuple(images.shape[1:-1]), tuple(planes.shape[2:])
    may_be_matte = kind == "labels" and num_labels is None and not planes.max() < MIN_MATTE_MAXIMUM
    if may_be_matte or not is_placement_certain(shape, cell_shape):
        return np.zeros(len(images), bool)
    screening = create_screening(shape, cell_shape)
    samples = read_uniform_grid(planes, screening.grid_shape, 2)
    is_exempt = kind == "labels" or planes.shape[1] == num_labels == 1
    is_ordinary = np.ones(len(images), bool) if is_exempt else _has_plain_values(samples, kind)
    if check_alignment:
        colors = convert_to_color_planes(read_uniform_grid(images, screening.grid_shape, 1), len(shape))
        is_ordinary &= screening.is_cleared(screening.compute_evidence(colors, samples, kind))
    return is_ordinary


def _has_plain_values(samples: NDArray[Any], kind: ScoreKind) -> NDArray[np.bool_]:
    """Return for each of (B, L, *grid) `samples` whether it clearly belongs to one softmax or sigmoid."""
    if samples.dtype.kind != "f":
        return np.zeros(len(samples), bool)
    samples = samples.reshape(*samples.shape[:2], -1)
    if kind == "logits":
        worst, best = samples.min(axis=1), samples.max(axis=1)
        has_negatives = worst.min(axis=1) < -MAX_OVERSHOOT
        if samples.shape[1] == 1:
            return has_negatives & (best.max(axis=1) > 0)
        # The lowest of L probabilities or energies is at most log L. Independent planes are all low in the background.
        is_unbounded = has_negatives | (worst.max(axis=1) > log(samples.shape[1]) + MAX_OVERSHOOT)
        return is_unbounded & ((best <= 0).sum(axis=1) < MIN_UNCOVERED_FRACTION * best.shape[1])
    if samples.shape[1] == 1:
        return (samples.max(axis=(1, 2)) <= 1 + MAX_OVERSHOOT) & (np.abs(samples.min(axis=(1, 2)) - 0.2) < 0.25)
    is_soft = (samples.max(axis=1) < 1).any(axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        return is_soft & (np.abs(samples.sum(axis=1, dtype=np.float32) - 1).max(axis=1) < 0.05)
