"""The images with the largest gains and losses, reduced to a size that fits in memory and in a report."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from crispseg.data import Sample
from crispseg.io import convert_to_rgb

EXAMPLE_COUNT = 3
_MAX_SIDE = 960


@dataclass(frozen=True, eq=False)
class Example:
    """One image, or one part of a large image, with its masks."""

    name: str
    gain: float
    """The improvement in the whole image's metric."""
    image: np.ndarray
    truth: np.ndarray
    before: np.ndarray
    after: np.ndarray
    part: str = ""
    """The slice of a volume or the window of a raster that is shown."""


class TopKExamples:
    """The `EXAMPLE_COUNT` largest gains and losses among the samples added so far."""

    def __init__(self) -> None:
        self.helped: list[Example] = []
        self.harmed: list[Example] = []

    def accepts_gain(self, gain: float) -> bool:
        """Test whether a sample with `gain` would be kept."""
        examples = self.helped if gain > 0 else self.harmed
        return abs(gain) > (abs(examples[-1].gain) if len(examples) == EXAMPLE_COUNT else 0)

    def add_sample(self, sample: Sample, before: np.ndarray, after: np.ndarray, gain: float) -> None:
        examples = self.helped if gain > 0 else self.harmed
        if self.accepts_gain(gain) and before.ndim > 1:
            examples.append(_create_example(sample, before, after, gain))
            examples.sort(key=lambda example: -abs(example.gain))
            del examples[EXAMPLE_COUNT:]


def _create_example(sample: Sample, before: np.ndarray, after: np.ndarray, gain: float) -> Example:
    view, description = _select_view(before != after)
    truth, before, after = (np.array(mask[view]) for mask in (sample.mask, before, after))
    return Example(sample.name, gain, convert_to_rgb(sample.image[view]), truth, before, after, description)


def _select_view(is_changed: np.ndarray) -> tuple[tuple[int | slice, ...], str]:
    """Return the index and the description of the plane with the most changed pixels.

    The plane is subsampled to `_MAX_SIDE`. A much larger plane is cropped instead, so that boundaries stay visible.
    """
    view: list[int | slice] = [slice(None)] * is_changed.ndim
    descriptions = []
    sliced_axes = sorted(np.argsort(is_changed.shape, kind="stable")[:-2].tolist())
    for axis in sliced_axes:
        change_counts = np.count_nonzero(np.moveaxis(is_changed, axis, 0), tuple(range(1, is_changed.ndim)))
        view[axis] = int(change_counts.argmax())
        descriptions.append(f"slice {view[axis]} of axis {axis}")
    plane = is_changed[tuple(view)]
    window = (slice(None, None, -(-max(plane.shape) // _MAX_SIDE)),) * 2
    if max(plane.shape) > 4 * _MAX_SIDE:
        rows, columns = ([slice(start, start + _MAX_SIDE) for start in range(0, n, _MAX_SIDE)] for n in plane.shape)
        window = max(product(rows, columns), key=lambda candidate: np.count_nonzero(plane[candidate]))
        descriptions.append(f"the window at row {window[0].start}, column {window[1].start}")
    slices = iter(window)
    index = tuple(position if axis in sliced_axes else next(slices) for axis, position in enumerate(view))
    return index, ", ".join(descriptions)
