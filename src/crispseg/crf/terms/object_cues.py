"""The object detection potential of Arnab et al. (2016)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field
from math import inf
from typing import Annotated, Any, ClassVar, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from crispseg.backends.base import Array, LinearOperator, Message
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.detections import Detections, Region
from crispseg.crf.factor import Factor
from crispseg.crf.settings import BoundedFloat, FloatVector, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext, check_grid_input
from crispseg.crf.terms.foreground import find_foregrounds
from crispseg.utils.errors import InputError

_SCORE_EPSILON = 1e-4
_PARTITION_BYTES = 48
"""Per pixel: the foreground masks, and the sort in `partition_pixels` for a detection that covers the image."""


@define_settings
class ObjectCues(Term):
    """The detection potential: each detection raises its class's logit on its foreground, if the pixels support it.

    A detection with the score s has a latent validity v, initialized to s. It adds `weight * s * (2 * v - 1)` to its
    class on its foreground, so a rejected detection lowers that logit. With Q the class's mean marginal there, each
    iteration sets v to `sigmoid(logit(s) + validity_weight * s * (2 * Q - 1))`. The result's `validity` holds each
    detection's final v, or NaN if the detection was not used.

    Parameters
    ----------
    weight : float, or one per label
        The maximum that one detection adds to a logit.
    validity_weight : float, or one per label
        The maximum change of a detection's log-odds. 0 keeps the detector's scores.
    min_score : float
        Detections with a lower score are ignored.
    shared : bool
        Whether to divide `weight` by the foreground's pixel count. With equal weights, this is the published energy.
    score_bias : float, or one per label, optional
        Added to `logit(s)` in the prior of v. Positive values calibrate an underconfident detector.
    """

    learned: ClassVar[LearnableFields] = {
        "weight": "per_label",
        "validity_weight": "per_label",
        "score_bias": "per_label",
    }
    auxiliary_input: ClassVar[str] = "detections"
    can_batch: ClassVar[bool] = False

    weight: BoundedFloat | FloatVector = 2.0
    validity_weight: BoundedFloat | FloatVector = 1.0
    min_score: Annotated[float, Field(ge=0, le=1)] = 0.5
    _: KW_ONLY
    shared: bool = False
    score_bias: BoundedFloat | FloatVector | None = field(default=None, metadata={"stored_if_set": True})

    @property
    @override
    def halo(self) -> float:
        """Pixels interact only through each detection's validity."""
        return 0.0

    @property
    @override
    def max_message_gain(self) -> float:
        """A detection raises its label's logit regardless of the label's probability."""
        return inf

    @override
    def create_factor(self, context: TermContext) -> Factor:

        guide_image = context.guide_image
        check_grid_input(guide_image, "ObjectCues")
        detections: Detections = Detections([], []) if guide_image.detections is None else guide_image.detections
        detections.check_image(guide_image.shape)
        _find_channels(detections.class_ids, context)
        active_detections = np.flatnonzero(detections.scores >= self.min_score)
        regions: Any = find_foregrounds(guide_image, detections[active_detections]).regions
        if guide_image.valid is not None:
            valid = guide_image.valid.reshape(guide_image.shape)
            regions = [Region(window, mask & (valid[window] > 0)) for window, mask in regions]
        nonempty = np.flatnonzero([region.mask.any() for region in regions])
        return ObjectCuesFactor(
            context, self, detections, active_detections[nonempty], [regions[row] for row in nonempty]
        )

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        return sizes.estimate_sparse_operator(1) + _PARTITION_BYTES


def _find_channels(class_ids: NDArray[Any], context: TermContext) -> NDArray[Any]:
    label_ids = context.label_ids[context.active_labels]
    if len(unknown_ids := class_ids[~np.isin(class_ids, label_ids)]):
        raise InputError(
            f"A detection has the class {unknown_ids[0]}, but the input's {len(label_ids)} labels, "
            f"with ids up to {label_ids.max()}, do not include it. "
            "Map the detector's ids to labels with Detections.match."
        )
    return np.searchsorted(label_ids, class_ids)


class ObjectCuesFactor(Factor):
    """Pixels in the same set of detections share a table row, so each has one entry for any depth of overlap."""

    splat_target: LinearOperator

    def __init__(
        self,
        context: TermContext,
        term: ObjectCues,
        detections: Detections,
        active_detections: NDArray[Any],
        regions: Sequence[Region],
    ) -> None:
        backend = self._backend = context.backend
        self._detection_count, self._active_detections = len(detections), active_detections
        index, members = partition_pixels(context.guide_image.shape, regions)
        self.splat_target = backend.create_lookup_operator(index, len(members))
        parts: list[list[int]] = [[] for _ in regions]
        for row, detection_indices in enumerate(members):
            for detection_index in detection_indices:
                parts[detection_index].append(row)
        (member_ids, is_member), (part_ids, is_part) = _pad_lists(members), _pad_lists(parts)
        channels = _find_channels(detections.class_ids[active_detections], context)
        scores = detections.scores[active_detections].clip(_SCORE_EPSILON, 1 - _SCORE_EPSILON)
        sizes = np.array([np.count_nonzero(region.mask) for region in regions])
        indices = (member_ids, part_ids, channels[:, None])
        self._members, self._parts, self._channels = (
            backend.xp.asarray(array, device=backend.device) for array in indices
        )
        self._is_member = backend.asarray(is_member[..., None])
        self._part_weights = backend.asarray(is_part / sizes[:, None])
        log_odds = backend.asarray(np.log(scores / (1 - scores)))
        self._prior_log_odds = log_odds + context.get_gain("score_bias", term.score_bias or 0.0)[channels]
        self._prior = self._compute_sigmoid(self._prior_log_odds)
        strength = scores / sizes if term.shared else scores
        self._class_strengths = backend.asarray((channels[:, None] == np.arange(backend.row_width)) * strength[:, None])
        self._gain = context.get_gain("weight", term.weight)
        self._validity_gain = context.get_gain("validity_weight", term.validity_weight)[channels] * backend.asarray(
            scores
        )

    @override
    def compute_message(self, splatted_marginals: Array, state: Any) -> tuple[Message, Any]:
        xp = self._backend.xp
        validity = self._prior if state is None else state
        class_logits = self._class_strengths * (2 * validity[:, None] - 1)
        support = xp.sum(splatted_marginals[self._parts, self._channels] * self._part_weights, axis=1)
        validity = self._compute_sigmoid(self._prior_log_odds + self._validity_gain * (2 * support - 1))
        return Message(
            self.splat_target, xp.sum(class_logits[self._members] * self._is_member, axis=1), self._gain
        ), validity

    @override
    def get_report(self, state: Any) -> dict[str, Any]:
        validity = np.full(self._detection_count, np.nan, np.float32)
        validity[self._active_detections] = self._backend.to_numpy(self._prior if state is None else state)
        return {"validity": validity}

    def _compute_sigmoid(self, log_odds: Array) -> Array:
        return (1 + self._backend.xp.tanh(log_odds / 2)) / 2


def partition_pixels(shape: tuple[int, ...], regions: Sequence[Region]) -> tuple[NDArray[np.int32], list[list[int]]]:
    """Return each pixel's part index, and the regions that contain each part. No region contains part 0."""
    index, members = np.zeros(shape, np.int32), [list[int]()]
    for detection_index, (window, mask) in enumerate(regions):
        split_parts, position = np.unique(index[window][mask], return_inverse=True)
        index[window][mask] = len(members) + position
        members += [[*members[part], detection_index] for part in split_parts.tolist()]
    return index.reshape(-1), members


def _pad_lists(lists: list[list[int]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return ragged lists as one zero-padded matrix, and the mask of its entries."""
    lengths = np.array([len(items) for items in lists], int)
    is_entry = np.arange(lengths.max(initial=0)) < lengths[:, None]
    matrix = np.zeros(is_entry.shape, np.int64)
    matrix[is_entry] = [item for items in lists for item in items]
    return matrix, is_entry
