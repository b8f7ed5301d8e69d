"""A label map, validated and converted to indices into its sorted ids."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, check_no_invalid_values, is_tensor, to_numeric_array
from crispseg.core.device_batching import look_up_values, read_extremes
from crispseg.core.limits import MAX_LABELS, MAX_SCORES, check_limit
from crispseg.core.unknown_label import infer_unknown_label
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs
from crispseg.utils.types import Shape

type UnknownLabel = float | Literal["auto"] | None
"""The id of unlabeled pixels, "auto" for the result of `infer_unknown_label`, or None if every id is a class."""


@dataclass(frozen=True, eq=False)
class HardLabels:
    """One label per cell. The cells span the image, and may be larger than its pixels."""

    index: DeviceArray
    """Each cell's int32 index into `ids`, or `len(ids)` where the label is unknown. It may be on an accelerator."""
    ids: NDArray[Any]
    confidence: float
    unknown: float | None = None
    """The id that marked unlabeled pixels in the input."""
    nodata_mask: NDArray[np.bool_] | None = None
    """The cells that were masked in one-hot probabilities."""

    @property
    def cell_shape(self) -> Shape:
        return tuple(self.index.shape)

    @property
    def table(self) -> NDArray[np.float32]:
        """The (L + 1, L) probabilities that each value of `index` stands for."""
        label_count = len(self.ids)
        table = np.full((label_count + 1, label_count), (1 - self.confidence) / max(label_count - 1, 1), np.float32)
        table[label_count] = 1 / label_count
        np.fill_diagonal(table, self.confidence)
        return table

    def with_ids(self, extra_ids: NDArray[Any]) -> Self:
        """Return the same labels, where pixels may also take those of `extra_ids` that fit the dtype of `ids`."""
        extra_ids = extra_ids[(extra_ids.astype(self.ids.dtype) == extra_ids) & (extra_ids != self.unknown)]
        ids = np.union1d(self.ids, extra_ids.astype(self.ids.dtype))
        if len(ids) == len(self.ids):
            return self
        new_indices = np.append(np.searchsorted(ids, self.ids), len(ids)).astype(np.int32)
        return replace(self, index=new_indices[self.index], ids=ids)

    def decode_ids(self) -> DeviceArray:
        """Return the label map. Unknown cells hold `unknown`, or the first id if that is None."""
        has_unknown = self.unknown is not None and read_extremes(self.index)[1] == len(self.ids)
        unknown_id = np.array([self.unknown if has_unknown else self.ids[0]]).astype(self.ids.dtype)
        table = np.concatenate([self.ids, unknown_id])
        return look_up_values(table, self.index) if is_tensor(self.index) else table.take(self.index)


def prepare_hard_labels(
    labels: NDArray[Any],
    empty_cells: NDArray[np.bool_] | None,
    unknown: UnknownLabel,
    num_labels: int | None,
    confidence: float,
    pixel_count: int,
) -> HardLabels:
    """Validate `labels` for an image of `pixel_count` pixels. The labels of `empty_cells` are unknown."""
    is_auto = isinstance(unknown, str) and unknown == "auto"
    if unknown is not None and not is_auto and to_numeric_array(unknown, "unknown").ndim:
        raise InputError(f"unknown= must be one label id, but it is {unknown!r}.", parameter="unknown")
    if empty_cells is not None:
        if empty_cells.all():
            raise InputError("Every pixel of labels= is masked or nodata. Label at least one.", parameter="labels")
        # The values under the mask must not become classes.
        labels = np.where(empty_cells, labels.flat[empty_cells.argmin()], labels)
    values = np.unique(compute_runs(labels)[0], return_counts=True)[0]  # Without counts, it imports numpy.ma.
    unknown_id = infer_unknown_label(values.tolist(), num_labels=num_labels) if isinstance(unknown, str) else unknown
    is_known = np.ones(len(values), bool) if unknown_id is None else values != unknown_id
    if unknown_id is not None and np.isnan(unknown_id):
        is_known = ~np.isnan(values)
    ids = values[is_known]
    if ids.dtype.kind == "f" and not (np.isfinite(ids) & (ids == np.rint(ids))).all():
        is_invalid = ~np.isfinite(labels) | (labels != np.rint(labels))
        fix = "Labels are class ids. Pass probabilities as probs=."
        check_no_invalid_values(is_invalid, "labels", "fractional or NaN", fix)
    if num_labels is not None:
        if len(ids) and (ids[0] < 0 or ids[-1] >= num_labels):
            raise InputError(
                f"With num_labels={num_labels} the ids must lie in 0..{num_labels - 1}, but labels= holds "
                f"{ids[0] if ids[0] < 0 else ids[-1]}. If that marks unlabeled pixels, pass it as unknown=.",
                parameter=("num_labels", "labels", "unknown"),
            )
        min_dtype = labels.dtype if labels.dtype == bool and num_labels <= 2 else np.min_scalar_type(num_labels - 1)
        declared_ids = [label for label in range(num_labels) if label != unknown_id]
        ids = np.array(declared_ids, np.promote_types(labels.dtype, min_dtype))
    if not len(ids):
        raise InputError(f"Every pixel of labels= is unknown ({unknown_id}). Label at least one.", parameter="labels")
    check_limit(len(ids), MAX_LABELS, "distinct labels", "Check that this is a label map, not an image or scores.")
    check_limit(len(ids) * max(pixel_count, len(ids)), MAX_SCORES, "pixels times labels", "Refine in tiles.")
    index = _replace_values(labels, values, np.where(is_known, np.searchsorted(ids, values), len(ids)))
    if empty_cells is not None:
        index[empty_cells] = len(ids)
    return HardLabels(index, ids, check_confidence(confidence, len(ids)), unknown_id)


def check_confidence(confidence: float, label_count: int) -> float:
    """Return `confidence`, or raise `InputError` if it does not favor a pixel's own label."""
    if label_count > 1 and confidence <= 1 / label_count:
        raise InputError(
            f"confidence={confidence} with {label_count} labels makes a pixel's label no more probable than the "
            f"others. Use a value above {1 / label_count:.3g}.",
            parameter="confidence",
        )
    return confidence


def _replace_values(labels: NDArray[Any], values: NDArray[Any], replacements: NDArray[np.intp]) -> NDArray[np.int32]:
    """Replace each of the sorted distinct `values` of `labels`."""
    if np.array_equal(values, replacements):
        return labels.astype(np.int32, "C")
    if labels.dtype.kind == "f" or values[0] < 0 or values[-1] >= MAX_LABELS:
        return replacements.astype(np.int32).take(np.searchsorted(values, labels))
    table = np.zeros(int(values[-1]) + 1, np.int32)
    table[values.astype(np.intp)] = replacements
    return table.take(labels)
