"""Matching scores and masks to a photo with an EXIF orientation, which some tools apply and others ignore."""

from math import log
from typing import Literal

from crispseg.core.interpretation import interpret_scores
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import ScoreKind
from crispseg.io.edge_evidence import select_aligned_raster
from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import ORIENTATIONS, Raster
from crispseg.utils.errors import InputError

type Orientation = Literal["auto", "displayed", "stored"]
"""Whether scores or a mask describe a photo after its EXIF orientation is applied, or its pixels as stored."""

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}
"""The other orientations are their own inverses."""
_MAX_ASPECT_ERROR = 0.1


def match_orientation(
    raster: Raster, image: Raster, orientation: Orientation, *, is_mask: bool, parameter: str
) -> Raster:
    """Apply the EXIF orientation of `image` to `raster` if that describes the stored pixels.

    With "auto", the shapes decide if they can, and otherwise the alignment with the image's edges.
    """
    if orientation not in ("auto", "displayed", "stored"):
        raise InputError(
            f"{parameter}= must be auto, displayed or stored, but it is {orientation!r}.", parameter=parameter
        )
    if image.orientation == 1 or raster.orientation != 1 or orientation == "displayed":
        return raster
    if len(raster.shape) != 2 or len(image.shape) != 2:
        return raster
    oriented = raster.apply_orientation(image.orientation)
    if orientation == "stored":
        return oriented
    aspect, image_aspect = (log(each.shape[0] / each.shape[1]) for each in (raster, image))
    is_transposed = ORIENTATIONS[image.orientation][0]
    by_shape = (raster if aspect * image_aspect > 0 else oriented) if is_transposed and aspect * image_aspect else None
    if by_shape is not None and abs(abs(aspect) - abs(image_aspect)) < _MAX_ASPECT_ERROR:
        return by_shape
    selected = select_aligned_raster(image, [raster, oriented], is_mask=is_mask) or by_shape
    if selected is None:
        raise InputError(
            f"{image.path} has the EXIF orientation {image.orientation}, and neither the shape nor the edges of "
            f"{raster.path} show whether it was applied. Pass {parameter}=displayed if it describes the photo as a "
            f"viewer displays it, or {parameter}=stored if it describes the stored pixels, as Pillow reads them.",
            parameter=parameter,
        )
    return selected


def orient_letterbox(letterbox: Letterbox, kind: ScoreKind, scores: Raster, image: Raster) -> Letterbox:
    """Resolve the `letterbox` of scores that `match_orientation` has oriented, to a box in their new frame.

    The model padded the stored pixels, so that is the frame in which "top-left" applies and padding is detected.
    """
    inverse = _INVERSE_ORIENTATIONS.get(image.orientation, image.orientation)
    pixels, planes = (_open_channels(each.apply_orientation(inverse)) for each in (image, scores))
    box = interpret_scores(pixels, planes.moveaxis(-1, 0), kind, letterbox=letterbox, check_alignment=False).content_box
    if box is None:
        return "stretch"
    is_transposed, *flips = ORIENTATIONS[image.orientation]
    axes = zip(box[::-1] if is_transposed else box, flips, scores.shape, strict=True)
    (top, bottom), (left, right) = (
        (size - stop, size - start) if flip else (start, stop) for (start, stop), flip, size in axes
    )
    return left, top, right, bottom


def _open_channels(raster: Raster) -> LazyArray:
    return raster.pixels.append_axis() if raster.channel_axis is None else raster.move_channels_last().pixels
