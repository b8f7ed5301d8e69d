"""The rule that decides whether 255, or another conventional id, marks unlabeled pixels or is a class."""

from collections.abc import Sequence
from itertools import pairwise

_CONVENTIONAL_IDS = (255, 65535)
_MIN_LEVEL = 32
_MIN_LEVEL_STEP = 8


def infer_unknown_label(
    values: Sequence[float], *, num_labels: int | None = None, nodata: float | None = None, negative: bool = False
) -> int | None:
    """Return the id that marks unlabeled pixels in a mask, or None if every id is a class.

    255 or 65535 marks unlabeled pixels if it lies above at least two class ids. It is a class in a 0/255 mask, among
    gray levels such as 0, 128 and 255, and where the ids continue up to it.

    Parameters
    ----------
    values : sequence of numbers
        The sorted distinct values of the mask.
    num_labels : int, optional
        Declares the ids 0 to `num_labels - 1` to be classes, present or not.
    nodata : float, optional
        The nodata value that the mask's file declares. 0 does not count, because it is usually the background.
    negative : bool
        Whether a negative id beside other ids marks unlabeled pixels, as it does in mask files.

    Examples
    --------
    >>> [infer_unknown_label(values) for values in ([0, 1, 255], [0, 255], [0, 128, 255])]
    [255, None, None]
    """
    if negative and len(values) > 1 and values[0] < 0:
        return int(values[0])
    if nodata and nodata in values and any(value not in (0, nodata) for value in values):
        return int(nodata)
    if len(values) < 2 or float(values[-1]) not in _CONVENTIONAL_IDS:
        return None
    candidate = int(values[-1])
    if num_labels is not None:
        # With two declared classes, the 255 of a 0/255 mask is more likely the object.
        is_unknown = num_labels <= candidate and (len(values) > 2 or num_labels > 2 or values[0] != 0)
    else:
        is_unknown = len(values) > 2 and values[-2] != candidate - 1 and not are_gray_levels(values)
    return candidate if is_unknown else None


def are_gray_levels(values: Sequence[float]) -> bool:
    """Whether sorted distinct mask values are spread out for display, as 0, 128 and 255 are."""
    nonzero = [value for value in values if value]
    if not nonzero or len(values) > 2 * _MIN_LEVEL:
        return False
    min_level = _MIN_LEVEL * (256 if float(values[-1]) == 65535 else 1)
    return nonzero[0] >= min_level and all(high - low >= _MIN_LEVEL_STEP for low, high in pairwise(values))
