"""`refine` and its variants: `prepare_inputs`, then `resolve_crf`, then `run_inference`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from crispseg.core.detections import Detections
from crispseg.core.hard_labels import UnknownLabel
from crispseg.core.inputs import prepare_inputs, prepare_point_inputs
from crispseg.core.letterbox import Letterbox
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_fixed_crf
from crispseg.crf.resolution import resolve_crf
from crispseg.crf.terms import Appearance
from crispseg.refinement.result import Refinement
from crispseg.refinement.sam.corrector import SamSpec
from crispseg.refinement.sam.label_maps import refine_with_sam
from crispseg.refinement.solve import run_inference
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Axis


def refine(
    image: ArrayInput,
    *,
    probs: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    labels: ArrayInput | None = None,
    crf: CRFSpec = None,
    max_boundary_error: float | None = None,
    sam: SamSpec = None,
    detections: Detections | None = None,
    segments: ArrayInput | None = None,
    guide: ArrayInput | None = None,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: ArrayInput | None = None,
    unknown: UnknownLabel = "auto",
    num_labels: int | None = None,
    confidence: float = 0.7,
    one_hot: bool = True,
    origin: Sequence[int] | None = None,
    exact: bool = False,
    threads: int | None = None,
) -> Refinement:
    """Align a model's segmentation with the edges of its image. No argument is modified.

    If the scores or the image are torch tensors, so are the result's arrays, on the same device.

    Parameters
    ----------
    image : (H, W[, C]) or (D, H, W[, C]) array
        Any real dtype and any number of channels. The channel axis may also be first.
    probs, logits, labels : array
        Exactly one. Scores of mutually exclusive classes are (L, H, W) or (H, W, L), or (H, W) for a sigmoid;
        probabilities need not sum to 1. Labels are (H, W) ids. All are resized to the image.
    crf : CRF, str or path, optional
        A `CRF`, a preset name, a settings file, "none" or "auto". By default, and with "auto", the settings are
        selected from the input, and the result reports them.
    max_boundary_error : float, optional
        How far the input's boundaries may be from the true ones, in pixels. The `Refiner` term corrects that much, and
        changes no pixel that is farther from a boundary. By default the error is estimated from the input.
    sam : bool, str, path or transformers.Sam2Model, optional
        First let SAM 2 correct each large component, for errors that are too large for local evidence. True selects
        `facebook/sam2.1-hiera-tiny`, which is downloaded. It needs the `[torch]` extra, and seconds on a CPU.
    detections : Detections, optional
        Boxes for the `ObjectCues` term.
    segments : (H, W) ints, optional
        Superpixels for the `Superpixels` term, instead of SLIC's. Negative ids mark pixels that belong to none.
    guide : (K, H, W) array, optional
        Features for `Contrast` and `Affinity`, instead of the colors. With the automatic settings, these three
        arguments add `ObjectCues`, `Superpixels` and `Contrast`.
    channel_axis, label_axis : int, None or "auto"
        The image's channel axis and the scores' label axis. None means that there is no such axis.
    letterbox : "center", "top-left", "stretch" or (x0, y0, x1, y1), optional
        Where the image lies in scores that include padding: centered (YOLO), in the top-left corner (SAM), over all
        of them, or in a box in the scores' own pixels. By default it is detected, and an unclear case is refused.
    check_alignment : bool
        Whether to refuse scores that clearly fit the image better when flipped, rotated or transposed.
    spacing : one float per spatial axis, optional
        The size of a pixel or voxel. Sigmas are then in its units.
    value_range : (low, high), optional
        The image values that map to the levels 0 and 255, the unit of `color_sigma`. Values outside it are clipped,
        as by a CT window, but (0, 255) leaves all values unchanged. By default it is inferred from the image.
    nodata : float, one float per channel, or bool mask, optional
        The image value, or the pixels, that hold no data. They affect no other pixel and keep their labels.
    unknown : int, "auto" or None
        The id in `labels` of unlabeled pixels, which are filled in. "auto" is 255 or 65535 where it lies above two or
        more class ids. With None, every id is a class.
    num_labels : int, optional
        Declares the ids of `labels` to be 0 to `num_labels - 1`, present or not. With 1, one plane is not a sigmoid.
    confidence : float
        The probability that a hard label is correct.
    one_hot : bool
        Whether one-hot `probs` count as hard labels. Otherwise almost no term could overrule them.
    origin : one int per spatial axis, optional
        The offset of this image in a larger raster, so that overlapping tiles agree.
    exact : bool
        Disable the approximations: label pruning, the active set, and the stencil for narrow kernels.
    threads : int, optional
        By default every core, or one inside a worker process. The result is the same for any count.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.repeat([[0, 0, 0, 0, 255, 255, 255, 255]], 8, axis=0).astype(np.uint8)
    >>> mask = np.repeat([[0, 0, 0, 0, 0, 1, 1, 1]], 8, axis=0)
    >>> refine(image, labels=mask, crf="psa").labels[0]
    array([0, 0, 0, 0, 1, 1, 1, 1])
    """
    inputs = prepare_inputs(
        image,
        probs=probs,
        logits=logits,
        labels=labels,
        detections=detections,
        segments=segments,
        guide=guide,
        channel_axis=channel_axis,
        label_axis=label_axis,
        letterbox=letterbox,
        check_alignment=check_alignment,
        spacing=spacing,
        value_range=value_range,
        nodata=nodata,
        unknown=unknown,
        num_labels=num_labels,
        confidence=confidence,
        one_hot=one_hot,
        origin=origin,
        keep_on_device=True,
    )
    select_crf = partial(resolve_crf, crf=crf, max_boundary_error=max_boundary_error)
    if sam:
        return refine_with_sam(inputs, sam, select_crf, exact, threads)
    return run_inference(inputs, select_crf(inputs), exact=exact, threads=threads)


def choose_crf(image: ArrayInput, *, max_boundary_error: float | None = None, **inputs: Any) -> CRF:
    """Return the automatic settings for an image and its scores, without refining. `inputs` are as for `refine`."""
    return resolve_crf(prepare_inputs(image, **inputs, keep_on_device=True), None, max_boundary_error)


def refine_points(
    positions: ArrayInput,
    colors: ArrayInput | None = None,
    *,
    crf: CRFSpec,
    probs: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    labels: ArrayInput | None = None,
    label_axis: Axis = "auto",
    value_range: Sequence[float] | None = None,
    unknown: UnknownLabel = "auto",
    num_labels: int | None = None,
    confidence: float = 0.7,
    exact: bool = False,
    threads: int | None = None,
) -> Refinement:
    """Refine the labels of points that lie on no grid, such as a point cloud or the superpixels of an image.

    Parameters
    ----------
    positions : (N, d) array
        Any features, in the units of the terms' `sigma`, which may hold one value per column.
    colors : (N, C) array, optional
        The additional features of `Appearance` terms, scaled as an image is.
    crf : CRF, str or path
        A `CRF`, a preset name or a settings file. Points have no automatic settings.
    probs, logits, labels : array
        Exactly one: (L, N) or (N, L) scores, (N,) for a sigmoid, or (N,) ids.

    The other arguments are those of `refine`.
    """
    settings = parse_fixed_crf(crf)
    if colors is None and any(isinstance(term, Appearance) for term in settings.terms):
        raise InputError(
            "The CRF has an Appearance term, but no colors were given. Pass colors=, or use Smoothness.",
            parameter="colors",
        )
    inputs = prepare_point_inputs(
        positions,
        colors,
        probs=probs,
        logits=logits,
        labels=labels,
        label_axis=label_axis,
        value_range=value_range,
        unknown=unknown,
        num_labels=num_labels,
        confidence=confidence,
    )
    return run_inference(inputs, settings, exact=exact, threads=threads)
