"""Refining each instance against its surroundings, inside its padded box."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, floor, log, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, is_tensor
from crispseg.core.detections import Region
from crispseg.core.device_batching import read_tensor
from crispseg.core.guide_image import GuideImage
from crispseg.crf.auto.default import find_refiner
from crispseg.crf.model import CRF
from crispseg.io.lazy_array import get_window_shape
from crispseg.refinement.batches import map_images
from crispseg.refinement.instances.atlas import Atlas, pack_crops
from crispseg.refinement.instances.coverage import Form, classify_planes, match_coverage
from crispseg.refinement.instances.planes import Plane, create_region, find_overlap, grow_window
from crispseg.refinement.instances.settings import ProblemSelector
from crispseg.refinement.solve import run_inference
from crispseg.utils.types import Shape, Window

_MIN_PADDING, _RELATIVE_PADDING = 12, 0.1
_MIN_CLASS_SIZE, _SIZE_CLASS_RATIO = 16, 3
_PRIOR_WEIGHT = 3.0
_MIN_FRAGMENT_AREA, _MIN_KEPT_AREA = 0.05, 0.1


class RefinedInstance(NamedTuple):
    region: Region
    before: Region
    confidence: NDArray[np.float32]
    """The mean of the foreground's probabilities before and after refinement, at each pixel of `region.window`."""


class Crop(NamedTuple):
    """An instance and the window in which it is refined."""

    plane: Plane
    window: Window
    size: float
    """The geometric mean of the sides of the foreground's bounding box."""


def create_crop(plane: Plane, shape: Shape, crf: CRF | None) -> Crop | None:
    """Select the window in which `plane` is refined, or return None if it has no foreground."""
    if (support := plane.find_support(shape)) is None:
        return None
    size, refiner = prod(get_window_shape(support)) ** (1 / len(shape)), None if crf is None else find_refiner(crf)
    max_error = 0.0 if refiner is None else 2 * (refiner.boundary_error or 0.0)
    window = grow_window(support, ceil(_MIN_PADDING + max(_RELATIVE_PADDING * size, max_error)), shape)
    return Crop(plane.crop(plane.find_cells(tuple((side.start, side.stop) for side in window), 1)), window, size)


def refine_separately(
    image: GuideImage, crops: Sequence[Crop], crf: CRF | None, like: DeviceArray, thread_count: int
) -> list[RefinedInstance]:
    """Refine each of one or more `crops` against its surroundings, on the device of `like` if that is not None."""
    is_planar = len(image.shape) == 2
    soft_planes = [crop.plane for crop in crops if not crop.plane.is_binary_mask]
    form = classify_planes(soft_planes) if soft_planes and is_planar and crf is None else "scores"
    # Pairwise terms may reach from one crop of an atlas to the next.
    if is_planar and (crf is None or crf.terms == (find_refiner(crf),)):
        groups = _pack_similar_crops(crops)
    else:
        groups = [[Atlas.from_crop(index, get_window_shape(crop.window))] for index, crop in enumerate(crops)]
    forms: list[Form] = ["binary" if crops[min(group[0].tiles)].plane.is_binary_mask else form for group in groups]
    selectors = [ProblemSelector(group_form, crf, getattr(like, "device", None)) for group_form in forms]
    results: dict[int, RefinedInstance] = {}

    def refine_atlases(tasks: list[tuple[Atlas, ProblemSelector]]) -> None:
        def refine_task(task_index: int, threads: int) -> None:
            atlas, selector = tasks[task_index]
            results.update(_refine_atlas(image, atlas, [crops[index] for index in atlas.tiles], selector, threads))

        map_images(refine_task, len(tasks), like=like, threads=thread_count)

    # The first atlas of a group makes the estimate, which the others then share.
    refine_atlases([(group[0], selector) for group, selector in zip(groups, selectors, strict=True)])
    refine_atlases(
        [(atlas, selector) for group, selector in zip(groups, selectors, strict=True) for atlas in group[1:]]
    )
    if remaining := [index for index in range(len(crops)) if index not in results]:
        instances = refine_separately(image, [crops[index] for index in remaining], crf, like, thread_count)
        results.update(zip(remaining, instances, strict=True))
    return [results[index] for index in range(len(crops))]


def create_instance(
    window: Window, values: NDArray[np.bool_ | np.float32], mask: NDArray[np.bool_], probs: NDArray[np.float32]
) -> RefinedInstance:
    """Crop the result in a `window`: the refined `mask` and `probs`, and the `values` from `Plane.read_window`."""
    region = create_region(mask, window)
    inner = find_overlap(window, region.window)[0]
    prior = 0.3 + np.float32(0.4) * values[inner] if values.dtype == bool else 0.5 + 0.5 * np.tanh(values[inner] / 2)
    return RefinedInstance(
        region, create_region(values > 0, window), np.asarray((probs[inner] + prior) / 2, np.float32)
    )


def read_arrays(*arrays: DeviceArray) -> list[DeviceArray]:
    """Return `arrays` on the host."""
    return [read_tensor(array) if is_tensor(array) else array for array in arrays]


def _pack_similar_crops(crops: Sequence[Crop]) -> list[list[Atlas]]:
    """Group `crops` by their size, and pack each group."""
    groups: dict[tuple[bool, int], dict[int, Shape]] = defaultdict(dict)
    # Sorting by position makes the layout independent of the order of the instances.
    for index, crop in sorted(enumerate(crops), key=lambda item: [side.start for side in item[1].window]):
        size_class = floor(log(max(crop.size / _MIN_CLASS_SIZE, 1), _SIZE_CLASS_RATIO))
        groups[crop.plane.is_binary_mask, size_class][index] = get_window_shape(crop.window)
    return [list(pack_crops(shapes)) for shapes in groups.values()]


def _refine_atlas(
    image: GuideImage, atlas: Atlas, crops: list[Crop], selector: ProblemSelector, thread_count: int
) -> dict[int, RefinedInstance]:
    """Refine the `crops` of `atlas`. The result lacks those that need other settings than the rest."""
    guide_image = atlas.paste_image(image, [crop.window for crop in crops])
    values = atlas.paste_crops([crop.plane.read_window(crop.window, image.shape) for crop in crops])
    problem = selector.select_problem(atlas, guide_image, values, [crop.plane for crop in crops])
    result = run_inference(problem.inputs, problem.crf, threads=thread_count)
    labels, probs = read_arrays(result.labels, result.probs[1])
    instances = {}
    for crop, (index, tile) in zip(crops, atlas.tiles.items(), strict=True):
        if problem.indices is not None and index not in problem.indices:
            continue
        mask, before = labels[tile] > 0, values[tile] > 0
        if problem.are_cells_trusted:
            logits = np.log((probs[tile] + 0.0025) / (1.0025 - probs[tile])) + _PRIOR_WEIGHT * np.tanh(values[tile] / 2)
            if selector.form == "fractions":
                logits = match_coverage(logits, crop.window, crop.plane, image.shape)
            mask = logits > 0
            if image.valid is not None:
                mask = np.where(image.valid.reshape(image.shape)[crop.window] > 0, mask, before)
        instances[index] = create_instance(crop.window, values[tile], _clean_mask(mask, before), probs[tile])
    return instances


def _clean_mask(mask: NDArray[np.bool_], before: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Remove the components that are new or small pieces of one in `before`. Return `before` if little remains."""
    from scipy.ndimage import label

    if np.count_nonzero(is_shared := mask & before) < _MIN_KEPT_AREA * np.count_nonzero(before):
        return before
    structure = np.ones((3,) * mask.ndim, bool)
    if np.array_equal(mask, before) or (labeling := label(mask, structure))[1] <= 1:
        return mask
    (components, count), (initial_components, initial_count) = labeling, label(before, structure)
    pairs, areas = np.unique_counts(components[is_shared] * np.int64(initial_count + 1) + initial_components[is_shared])
    pieces, sources = np.divmod(pairs, initial_count + 1)
    largest_areas = np.zeros(initial_count + 1, np.int64)
    np.maximum.at(largest_areas, sources, areas)
    is_kept = np.zeros(count + 1, bool)
    is_kept[pieces[areas >= _MIN_FRAGMENT_AREA * largest_areas[sources]]] = True
    return is_kept[components]
