"""`Refinement`: the result of `refine`, for NumPy arrays and for torch tensors."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import override

import numpy as np

from crispseg.core.arrays import DeviceArray, get_namespace, to_numeric_array
from crispseg.crf.model import CRF


class Refinement:
    """The refined labels, and how they differ from the input.

    If the scores or the image were torch tensors, the arrays are tensors on the same device, without gradients.

    Attributes
    ----------
    labels : array of the image's spatial shape
        Hard labels keep their ids and dtype. Scores give the smallest unsigned dtype that fits, or int64 in a tensor.
    before : array of the same shape
        The labels without a CRF.
    label_ids : (L,) array
        The label id of each plane of `probs`.
    crf : CRF
        The settings that were used. Pass them as `crf=` to pin them.
    validity : (n,) array or None
        With `detections`, the posterior probability that each detection is correct.
    """

    def __init__(
        self,
        labels: DeviceArray,
        before: DeviceArray,
        label_ids: DeviceArray,
        crf: CRF,
        compute_probs: Callable[[], DeviceArray],
        validity: DeviceArray = None,
    ) -> None:
        self.labels, self.before, self.label_ids, self.crf = labels, before, label_ids, crf
        self.validity, self._compute_probs = validity, compute_probs

    @cached_property
    def probs(self) -> DeviceArray:
        """The (L, H, W) float32 marginals, computed on first use. Pruned labels share their total equally."""
        return get_namespace(self.labels).asarray(self._compute_probs(), device=self.labels.device)

    @cached_property
    def changed(self) -> float:
        """The fraction of pixels whose label changed, from 0 to 1. Unknown pixels count as changed."""
        return int(get_namespace(self.labels).count_nonzero(self.labels != self.before)) / prod(self.labels.shape)

    @cached_property
    def vanished(self) -> tuple[int, ...]:
        """The ids of the classes that have pixels in `before` and none in `labels`."""
        labels, before, ids = (
            to_numeric_array(array, "labels") for array in (self.labels, self.before, self.label_ids)
        )
        shrunk_ids = np.intersect1d(before[labels != before], ids)
        return tuple(int(label) for label in shrunk_ids if not (labels == label).any())

    @override
    def __repr__(self) -> str:
        return f"Refinement(shape={tuple(self.labels.shape)}, changed={self.changed:.2%}, vanished={self.vanished})"
