"""Mean-field inference on an accelerator. The images of a batch that have the same settings are one problem.

Each image keeps its own selection of labels. They occupy its first channels, and the other channels are padding.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import NO_LABELS, Message
from crispseg.core.device_batching import upload_to_device
from crispseg.core.device_images import concatenate_guide_images, describe_guide_image
from crispseg.core.guide_image import GuideImage
from crispseg.core.hard_labels import HardLabels
from crispseg.core.scores import Scores, SoftScores, convert_to_soft_scores
from crispseg.crf.mean_field import MeanFieldResult, run_mean_field
from crispseg.crf.model import CRF
from crispseg.crf.terms.base import TermContext, compute_pruning_margin
from crispseg.kernels.row_ops import PADDING_LOGIT
from crispseg.refinement.device_scores import PADDING_LABEL, ScaledScores, describe_scores, pad_labels, stack_logits
from crispseg.refinement.pruning import LabelSelection
from crispseg.refinement.unary import compute_logit_floor, prune_labels, select_bias
from crispseg.utils.lockstep import call_batched

_STAGE = 2
"""After the refiner, whose output the terms may read."""
_MAX_BATCH_VALUES = 1 << 27
"""Pixels times channels in one problem. More images are solved in parts."""


class DeviceSolution(NamedTuple):
    result: MeanFieldResult
    active_labels: NDArray[np.int64]
    residual_channel: int


class _Problem(NamedTuple):
    guide_image: GuideImage
    scaled_scores: ScaledScores
    selection: LabelSelection
    crf: CRF
    exact: bool
    find_initial_argmax: bool


def run_device_terms(
    guide_image: GuideImage, scores: Scores, crf: CRF, exact: bool, find_initial_argmax: bool
) -> DeviceSolution:
    """Run mean-field inference on the device of `scores`."""
    bias, shape = select_bias(scores, crf), guide_image.shape
    if isinstance(scores, HardLabels) and scores.cell_shape == shape:
        selection, label_logits = LabelSelection(np.arange(len(bias)), NO_LABELS), np.log(scores.table.T)
    else:
        scores = convert_to_soft_scores(scores) if isinstance(scores, HardLabels) else scores
        selection, label_logits = prune_labels(scores, shape, crf, bias, exact=exact, thread_count=1)[1], None
    can_batch = all(term.can_batch for term in crf.terms)
    guide_image = guide_image if can_batch else guide_image.copy_to_host()
    scaled_scores = ScaledScores(scores, 1 / crf.temperature, bias, label_logits)
    problem = _Problem(guide_image, scaled_scores, selection, crf, exact, find_initial_argmax)
    return call_batched(
        _solve_problems,
        problem,
        key=_describe_problem(problem) if can_batch else object(),
        stage=_STAGE,
        max_count=_MAX_BATCH_VALUES // (prod(shape) * max(4, sum(map(len, selection)))),
    )


def _describe_problem(problem: _Problem) -> Hashable:
    scores, crf = problem.scaled_scores.scores, problem.crf
    # Only terms that disable pruning can have settings for each label.
    ids = scores.ids.tobytes() if compute_pruning_margin(crf.terms) == inf else None
    has_choice = len(problem.selection.active_labels) > 1
    inputs = describe_guide_image(problem.guide_image), describe_scores(scores), ids, has_choice
    return *inputs, crf, problem.exact, problem.find_initial_argmax


def _solve_problems(problems: Sequence[_Problem]) -> Iterator[DeviceSolution]:
    from crispseg.backends.tensor import factory

    widest = max(problems, key=lambda problem: len(problem.selection.active_labels))
    (scores, scale, bias, _), crf, shape = widest.scaled_scores, widest.crf, widest.guide_image.shape
    active, residual = map(pad_labels, zip(*(problem.selection for problem in problems), strict=True))
    # Logits are interpolated inside each step. Probabilities are interpolated first, and not as logarithms.
    interpolation = (
        scores.create_interpolation(shape) if isinstance(scores, SoftScores) and not scores.are_probs else None
    )
    entries, labels = [problem.scaled_scores for problem in problems], np.concatenate([active, residual])
    logits = stack_logits(entries, labels, shape if interpolation is None else scores.cell_shape)
    backend = factory.create_torch_backend(
        shape, len(active), logits.device, residual_channel_count=min(1, len(residual)), batch_size=len(problems)
    )
    table = backend.pack_logits(
        logits.flatten(1),
        np.arange(len(active)),
        residual_labels=np.arange(len(active), len(labels)),
        floor=compute_logit_floor(scores, scale, bias) if isinstance(scores, SoftScores) else -inf,
    )
    del logits
    is_padding = upload_to_device(labels[: len(active) + 1].T[:, None] == PADDING_LABEL, table.device)
    table.unflatten(0, (len(problems), -1))[..., : is_padding.shape[2]].masked_fill_(is_padding, float(PADDING_LOGIT))

    guide_image = concatenate_guide_images([problem.guide_image for problem in problems])
    context = TermContext(guide_image, backend, scores.ids, widest.selection.active_labels, widest.exact)
    factors, iterations = [term.create_factor(context) for term in crf.terms], crf.iterations * (len(active) > 1)
    *arrays, reports = run_mean_field(
        Message(interpolation, table), factors, iterations, backend, find_initial_argmax=widest.find_initial_argmax
    )
    parts = [[None] * len(problems) if array is None else array.chunk(len(problems)) for array in arrays]
    for problem, marginals, argmax, initial_argmax in zip(problems, *parts, strict=True):
        result = MeanFieldResult(marginals, argmax, initial_argmax, reports)
        yield DeviceSolution(result, problem.selection.active_labels, len(active))
