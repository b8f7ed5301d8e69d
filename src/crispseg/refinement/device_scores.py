"""The selected labels' logits of several images on an accelerator, as one tensor with a plane for each channel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor
from crispseg.core.device_batching import describe_array, stack_tensors, upload_to_device
from crispseg.core.hard_labels import HardLabels
from crispseg.core.scores import Scores
from crispseg.utils.types import Shape

PADDING_LABEL = -1
_PADDING_LOGIT, _MAX_MAGNITUDE = -1e38, 1e30


class ScaledScores(NamedTuple):
    """One image's scores. Its logits are `logits * scale + bias`."""

    scores: Scores
    scale: float
    bias: NDArray[np.float32]
    label_logits: NDArray[np.float32] | None = None
    """For hard labels, the (L, L + 1) logits that each value of their index stands for. The default is one-hot."""


def get_score_array(scores: Scores) -> DeviceArray:
    return scores.index if isinstance(scores, HardLabels) else scores.planes


def is_on_device(scores: Scores) -> bool:
    return is_tensor(get_score_array(scores))


def describe_scores(scores: Scores) -> Hashable:
    """Return what scores must have in common for `stack_logits`."""
    return describe_array(get_score_array(scores)), getattr(scores, "are_probs", None)


def pad_labels(label_lists: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Return the (K, B) label of each channel and image, with `PADDING_LABEL` where an image has fewer than K."""
    labels = np.full((max(map(len, label_lists)), len(label_lists)), PADDING_LABEL)
    for column, values in zip(labels.T, label_lists, strict=True):
        column[: len(values)] = values
    return labels


def stack_logits(entries: Sequence[ScaledScores], labels: NDArray[np.int64], shape: Shape) -> DeviceArray:
    """Return the (K, B, *shape) logits of the (K, B) `labels`. Padding gets a logit below all others."""
    from crispseg.backends.tensor.unary import resize_planes

    scores, is_padding = entries[0].scores, labels == PADDING_LABEL
    batch = stack_tensors([get_score_array(entry.scores) for entry in entries])
    if isinstance(scores, HardLabels):
        logits = _look_up_logits(entries, labels, batch)
    else:
        planes = batch[*upload_to_device(np.stack(np.broadcast_arrays(np.arange(len(entries)), labels)), batch.device)]
        planes = planes if scores.cell_shape == shape else resize_planes(planes, shape, -_MAX_MAGNITUDE)
        logits = scores.compute_logits(planes).clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    biases = np.transpose([entry.bias[column] for entry, column in zip(entries, labels.T, strict=True)])
    factors = np.stack(np.broadcast_arrays([entry.scale for entry in entries], biases))
    factors[0, is_padding], factors[1, is_padding] = 0, _PADDING_LOGIT
    scales, biases = upload_to_device(
        factors.astype(np.float32).reshape(*factors.shape, *[1] * len(shape)), batch.device
    )
    return get_namespace(logits).addcmul(biases, logits, scales, out=logits)


def _look_up_logits(entries: Sequence[ScaledScores], labels: NDArray[np.int64], indices: DeviceArray) -> DeviceArray:
    values = np.arange(max(len(entry.bias) for entry in entries) + 1)
    tables = (labels[..., None] == values).astype(np.float32)
    for image, entry in enumerate(entries):
        if entry.label_logits is not None:
            tables[:, image, : len(entry.bias) + 1] = entry.label_logits[labels[:, image]]
    flat_indices = indices.flatten(1).long().expand(len(labels), -1, -1)
    return upload_to_device(tables, indices.device).gather(2, flat_indices).unflatten(2, indices.shape[1:])
