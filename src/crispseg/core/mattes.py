"""Detection of soft masks that are passed as labels."""

import numpy as np
from numpy.typing import NDArray

from crispseg.core.grid_sampling import SliceableArray, create_grid_indices, read_grid
from crispseg.utils.errors import InputError

MIN_MATTE_MAXIMUM = 8
"""A label map with a lower maximum is never taken for a matte."""

_MIN_8_BIT_MAXIMUM = 96
_MIN_RAMP_LEVELS, _MIN_RAMP_COUNT = 12, 24
_GRID_SIZE = 64


def check_not_soft_mask(labels: SliceableArray) -> None:
    """Raise `InputError` if `is_soft_mask` holds."""
    if not is_soft_mask(labels):
        return
    raise InputError(
        "labels= must hold class ids, but its values form ramps, as in a soft mask, an alpha matte, or a mask after "
        "interpolation or JPEG compression. Pass it as probs=. If each value is a class, declare them with "
        "num_labels=.",
        parameter=("labels", "probs", "num_labels"),
    )


def is_soft_mask(labels: SliceableArray) -> bool:
    """Whether the ids of a (1, *cells) label map are the gray levels of a soft mask."""
    if isinstance(labels, np.ndarray) and not labels.max() >= MIN_MATTE_MAXIMUM:
        return False
    *leading_shape, row_count, column_count = labels.shape[1:]
    depth_indices, (rows,) = create_grid_indices(leading_shape, 8), create_grid_indices([row_count], _GRID_SIZE)
    values = read_grid(labels, [*depth_indices, rows, np.arange(column_count)], 1).ravel()
    run_starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    run_values, run_lengths = np.nan_to_num(values[run_starts].astype(float), posinf=0, neginf=0), np.diff(run_starts)
    if (maximum := run_values.max()) < MIN_MATTE_MAXIMUM or len(run_starts) < _MIN_RAMP_COUNT:
        return False
    if _has_edge_artifacts(run_values[:-1], run_lengths):
        return True
    # In a matte, intermediate levels lie on monotonic ramps: steep ones, or gradual ones along both axes.
    runs = 1 + np.flatnonzero((run_values[1:-1] > 0.1 * maximum) & (run_values[1:-1] < 0.9 * maximum))
    rises, is_8_bit = np.diff(run_values), maximum >= _MIN_8_BIT_MAXIMUM
    if len(runs) < _MIN_RAMP_COUNT or np.mean((rises[runs - 1] > 0) == (rises[runs] > 0)) < (0.7 if is_8_bit else 0.85):
        return False
    level_count, typical_rise = len(np.unique(run_values[runs])), np.median(np.abs(rises[runs]))
    if np.median(run_lengths[runs]) <= 2:
        # Ordered classes, such as the layers of a retina, are few and have consecutive ids.
        return bool(level_count >= (_MIN_RAMP_LEVELS if typical_rise < 2 else _MIN_RAMP_LEVELS // 3))
    if typical_rise > 2 or level_count < _MIN_RAMP_LEVELS * (1 if is_8_bit else 1.5):
        return False
    next_values = read_grid(labels, [*depth_indices, np.minimum(rows + 1, row_count - 1), np.arange(column_count)], 1)
    vertical_steps = np.abs(next_values.ravel().astype(float) - values)
    return bool((vertical_steps > 0).any() and np.median(vertical_steps[vertical_steps > 0]) <= 2)


def _has_edge_artifacts(run_values: NDArray[np.float64], run_lengths: NDArray[np.intp]) -> bool:
    """Whether runs of equal values come from a 0/255 mask after interpolation or JPEG compression."""
    is_artifact = (run_values != 0) & (run_values != 255)
    artifacts, lengths = run_values[is_artifact], run_lengths[is_artifact]
    if run_values.max() != 255 or len(artifacts) < _MIN_RAMP_COUNT or lengths.sum() > run_lengths.sum() / 2:
        return False
    is_two_sided = 0.2 < np.mean(artifacts > 127) < 0.8
    return bool(is_two_sided and np.mean(lengths <= 2) > 0.6 and len(set(artifacts.tolist())) >= 3)
