"""Applying a `Refiner` term: from prepared inputs to refined logits, on the CPU or on the device of the scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor, to_numeric_array
from crispseg.core.device_batching import read_presence, upload_batched
from crispseg.core.device_images import concatenate_guide_images, describe_guide_image
from crispseg.core.guide_image import GuideImage
from crispseg.core.hard_labels import HardLabels
from crispseg.core.inputs import PreparedInputs
from crispseg.core.limits import MAX_SCORES, check_limit
from crispseg.core.scores import SoftScores, convert_to_soft_scores
from crispseg.crf.model import CRF
from crispseg.crf.terms import Refiner
from crispseg.refinement.device_scores import (
    ScaledScores,
    describe_scores,
    get_score_array,
    is_on_device,
    pad_labels,
    stack_logits,
)
from crispseg.refinement.unary import compute_label_margins, resample_planes, select_bias
from crispseg.refiner import network
from crispseg.refiner.cpu_ops import CpuOps
from crispseg.refiner.features import MARGIN
from crispseg.refiner.inference import refine_margins, select_labels
from crispseg.utils.lockstep import call_batched
from crispseg.utils.types import Shape

_PRUNING_MARGIN = 2.0
"""Of more than two labels, one that is this far behind the best at every pixel has no active block."""
_MIN_LOGIT, _MAX_MARGIN = -1e30, 6 * MARGIN


class LearnedUnary(NamedTuple):
    margins: DeviceArray
    """(K, H, W): the refined one-vs-rest margins of the active labels. Of two labels, only the second has a plane."""
    active_labels: NDArray[np.int64]
    argmax_labels: DeviceArray
    """(H, W) indices into `active_labels`, as is `initial_argmax_labels`."""
    initial_argmax_labels: DeviceArray

    def compute_logits(self, label_count: int) -> DeviceArray:
        """Compute (label_count, H, W) logits. Where two labels compete, their softmax is the network's probability."""
        xp = get_namespace(self.margins)
        margins, device = self.margins, self.margins.device
        active = 0.5 * (margins if len(margins) == len(self.active_labels) else xp.concatenate([-margins, margins]))
        # Where a weak component was removed, the selected label gets the largest logit by a small margin.
        is_selected = xp.arange(len(active), device=device)[:, None, None] == self.argmax_labels
        largest_other = xp.amax(xp.where(is_selected, -_MAX_MARGIN, active), 0)
        logits = xp.full((label_count, *margins.shape[1:]), -2 * _MAX_MARGIN, dtype=xp.float32, device=device)
        logits[self.active_labels] = xp.where(is_selected & (active < largest_other), largest_other + 0.01, active)
        return logits

    def compute_probs(self, label_count: int) -> DeviceArray:
        logits = self.compute_logits(label_count)
        xp = get_namespace(logits)
        odds = xp.exp(logits - xp.amax(logits, 0))
        return odds / odds.sum(0)


class _Problem(NamedTuple):
    image: GuideImage
    scaled_scores: ScaledScores
    active_labels: NDArray[np.int64]
    term: Refiner


def compute_learned_unary(
    inputs: PreparedInputs, crf: CRF, term: Refiner, thread_count: int, *, prune: bool
) -> LearnedUnary:
    """Refine the scores of `inputs` after the bias of `crf`. `term` comes from `resolve_refiner`."""
    assert term.margin is not None
    image, scores = inputs.guide_image, inputs.scores
    scale = MARGIN / term.margin
    bias = select_bias(scores, crf) * np.float32(scale * crf.temperature)
    if isinstance(scores, HardLabels) and scores.cell_shape == image.shape:
        scores, active_labels = _select_hard_labels(scores)
        scaled = ScaledScores(scores, MARGIN, bias)
    else:
        scores = convert_to_soft_scores(scores) if isinstance(scores, HardLabels) else scores
        active_labels = _select_soft_labels(scores, image.shape, scale, bias, thread_count, prune)
        scaled = ScaledScores(scores, scale, bias)
    problem = _Problem(image, scaled, active_labels, term)
    if is_on_device(scores):
        return _request_device_refinement(problem)
    margins, labels, initial_labels = _refine_logits(
        CpuOps(thread_count),
        term.load_weights(),
        partial(_compute_logits, problem),
        image.colors.T.reshape(-1, *image.shape),
        problem,
        term.boundary_error or 0.0,
    )
    return LearnedUnary(margins, active_labels, labels, initial_labels)


def _refine_logits(
    ops: network.Ops[Any, Any],
    weights: network.Weights,
    compute_logits: Callable[[], DeviceArray],
    colors: DeviceArray,
    problem: _Problem,
    boundary_error: float | Sequence[float],
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the refined margins, the labels and the initial labels, for (K, H, W) or (K, B, H, W) logits."""
    image, term, logits = problem.image, problem.term, compute_logits()
    initial_labels = ops.find_argmax(logits)
    margins = logits[1:] - logits[:1] if len(logits) == 2 else ops.convert_to_margins(logits)
    del logits
    if len(problem.active_labels) == 1 or not term.boundary_error:
        return margins.clip(-_MAX_MARGIN, _MAX_MARGIN), initial_labels, initial_labels

    xp, valid = get_namespace(margins), None if image.valid is None else image.valid.reshape(image.shape)
    refined = refine_margins(
        ops, weights, colors, valid, margins, boundary_error, term.working_stride, image.origin, term.levels
    )
    if term.weight != 1:
        refined = term.weight * refined + (1 - term.weight) * margins.clip(-MARGIN, MARGIN)
    labels = select_labels(ops, refined, initial_labels, valid, term.working_stride)
    is_fixed = None if valid is None else valid == 0
    if term.max_distance is not None:
        planes = to_numeric_array(initial_labels, "labels").reshape(-1, *image.shape)
        is_distant = np.reshape(
            [_compute_boundary_distance(plane) > term.max_distance for plane in planes], labels.shape
        )
        is_fixed = is_distant if is_fixed is None else is_fixed | is_distant
    if is_fixed is not None:
        is_fixed = xp.asarray(is_fixed, device=margins.device)
        refined = xp.where(is_fixed, margins.clip(-_MAX_MARGIN, _MAX_MARGIN), refined)
        labels = xp.where(is_fixed, initial_labels, labels)
    return refined, xp.asarray(labels, dtype=initial_labels.dtype), initial_labels


def _request_device_refinement(problem: _Problem) -> LearnedUnary:
    """Refine `problem` together with the other images of its batch that have the same size and stride."""
    from crispseg.refiner.triton_ops import select_ops_type

    image, scaled, active_labels, term = problem
    device, label_count = get_score_array(scaled.scores).device, len(active_labels)
    settings = term.replace(boundary_error=float(bool(term.boundary_error)), margin=None, stride=term.working_stride)
    # The images of one problem share their coverage.
    image_key = describe_guide_image(image) if image.valid is None else image
    max_pixels = select_ops_type(device, image.colors.shape[1]).get_max_batch_pixels(device)
    return call_batched(
        _refine_on_device,
        problem,
        key=(image_key, describe_scores(scaled.scores), min(label_count, 3), settings),
        stage=1,
        max_count=max_pixels // (prod(image.shape) * (label_count if label_count > 2 else 1)),
    )


def _refine_on_device(problems: Sequence[_Problem]) -> Iterator[LearnedUnary]:
    from crispseg.refiner.triton_ops import select_ops_type

    first, shape = problems[0], problems[0].image.shape
    colors = concatenate_guide_images([problem.image for problem in problems]).colors
    device = get_score_array(first.scaled_scores.scores).device
    ops, labels = select_ops_type(device, colors.shape[1])(device), pad_labels([p.active_labels for p in problems])
    margins, labels, initial_labels = _refine_logits(
        ops,
        ops.upload_weights(first.term.load_weights()),
        partial(stack_logits, [problem.scaled_scores for problem in problems], labels, shape),
        get_namespace(colors).moveaxis(colors.reshape(len(problems), *shape, -1), -1, 1),
        first,
        [problem.term.boundary_error or 0.0 for problem in problems],
    )
    for index, (_, _, active_labels, _) in enumerate(problems):
        yield LearnedUnary(margins[: len(active_labels), index], active_labels, labels[index], initial_labels[index])


def _select_hard_labels(labels: HardLabels) -> tuple[HardLabels, NDArray[np.int64]]:
    """Return the labels with unknown pixels filled in, and the indices of the labels that occur."""
    index, label_count = labels.index, len(labels.ids)
    if is_tensor(index):
        is_present = read_presence(index, label_count + 1)
    else:
        is_present = np.bincount(index.ravel(), minlength=label_count + 1) > 0
    if is_present[-1] and is_present[:-1].any():
        from scipy.ndimage import distance_transform_edt

        # An unknown pixel starts with the nearest label.
        known = to_numeric_array(index, "labels")
        known = known[tuple(distance_transform_edt(known == label_count, return_distances=False, return_indices=True))]
        labels = replace(labels, index=upload_batched(known, index.device) if is_tensor(index) else known)
    return labels, np.flatnonzero(is_present[:-1]) if is_present[:-1].any() else np.arange(1)


def _select_soft_labels(
    scores: SoftScores, shape: Shape, scale: float, bias: NDArray[np.float32], thread_count: int, prune: bool
) -> NDArray[np.int64]:
    """Return the indices of the labels that may win."""
    limit, table = _PRUNING_MARGIN if prune and len(bias) > 2 else inf, scores.compute_logits().reshape(len(bias), -1)
    active_labels = np.flatnonzero(
        compute_label_margins(scores, table, shape, scale, bias, limit, thread_count) <= limit
    )
    check_limit(prod(shape) * len(active_labels), MAX_SCORES, "pixels times labels", "Refine in tiles.")
    return active_labels


def _compute_logits(problem: _Problem) -> NDArray[np.float32]:
    """Return the scaled full-size logits of the active labels, on the CPU."""
    (scores, scale, bias, _), active_labels = problem.scaled_scores, problem.active_labels
    if isinstance(scores, HardLabels):
        logits = (scores.index == active_labels.astype(scores.index.dtype)[:, None, None]).astype(np.float32)
    else:
        planes = scores.planes if len(active_labels) == len(bias) else scores.planes[active_labels]
        if (interpolation := scores.create_interpolation(problem.image.shape)) is not None:
            planes = resample_planes(planes, interpolation)
        logits = scores.compute_logits(planes).clip(_MIN_LOGIT, -_MIN_LOGIT)
    logits *= scale
    if bias.any():
        logits += bias[active_labels, None, None]
    return logits


def _compute_boundary_distance(labels: NDArray[Any]) -> NDArray[np.float64]:
    """Compute each pixel's distance to the nearest pixel across a boundary, to within a pixel."""
    from scipy.ndimage import distance_transform_edt, morphological_gradient

    is_interior = morphological_gradient(labels, footprint=[[0, 1, 0], [1, 1, 1], [0, 1, 0]]) == 0
    return np.full(labels.shape, np.inf) if is_interior.all() else distance_transform_edt(is_interior) + 1
