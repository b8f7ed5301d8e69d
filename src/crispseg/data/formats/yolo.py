"""YOLO segmentation: one text file per image, with a class id and a normalized polygon on each line."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.limits import MAX_LABELS, check_limit
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.data.dataset import Dataset, Problem
from crispseg.data.formats.annotation_lookup import BOX_ONLY_MESSAGE
from crispseg.data.formats.editing import RegionEditor, trace_single_ring
from crispseg.data.formats.rasterization import (
    clip_patch,
    create_background_mask,
    create_box_polygon,
    fill_polygon,
    paste_patch,
    rasterize_contour,
)
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import find_split_lists
from crispseg.data.formats.yolo_config import assign_splits, find_config, list_external_files
from crispseg.data.label_mapping import create_label_set
from crispseg.data.mask_alignment import MaskOrientation
from crispseg.io.pairing import Pairing, pair_files
from crispseg.io.raster import Raster
from crispseg.io.text import read_text
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import map_files

_MAX_OVERSHOOT = 0.5
"""How far a normalized coordinate may lie outside [0, 1]. Larger values indicate pixel coordinates."""
_ROUNDING_ERROR = 1e-6
"""Coordinates are usually written with six decimals, so pixel 40 of 300 reads back as 39.9999."""


def read_yolo(source: DatasetSource) -> Dataset | None:
    """Read the label files of `source`, with the splits and the external files that its `data.yaml` lists."""
    config = find_config(source)
    if config is not None and (external_files := list_external_files(source, config)):
        source = replace(source, files=[*source.files, *external_files])
    images = [path for path in source.image_paths if not source.is_model_output(path)]
    text_files = [path for path in source.list_annotation_files((".txt",)) if not source.is_model_output(path)]
    if not (text_files and images):
        return None
    if config is not None and config.has_keypoints:
        raise InputError(f"{config.path} describes keypoints (kpt_shape), not polygons. Export it for segmentation.")
    other_files = {*find_split_lists(source), *(table.path for table in source.tables)}
    other_files.update(*(config.splits.values() if config else ()))
    pairing = pair_files(images, [path for path in text_files if path not in other_files])
    paths = list(pairing.pairs.values())
    if not (used_ids := _scan_label_files(source, paths)):
        return None
    class_count = max(max(used_ids) + 1, config.class_count if config else 0)
    labels, ids = _create_labels(source, source.select_class_table(paths[0]), class_count)

    # In YOLO, an image without a label file has no objects. A directory without any label file is unannotated.
    annotated_directories = {image.parent for image in pairing.pairs}
    empty_images = [
        image for image in pairing.left_only if image.parent in annotated_directories and image not in pairing.ambiguous
    ]
    message = "This image has no label file, so it is all background."
    source.problems += [Problem(image, message) for image in empty_images]
    label_directories = {path.parent for path in paths}
    unpaired_labels = [path for path in pairing.right_only if path.parent in label_directories]
    unpaired_images = sorted(set(pairing.left_only) - set(empty_images))
    source.report_unpaired(Pairing({}, unpaired_images, unpaired_labels, pairing.ambiguous), "label file")
    rasterize = partial(_rasterize_label_file, ids, labels, source.mask_orientation)
    entries = [
        source.create_shape_entry(
            image,
            path or image,
            partial(rasterize, path),
            is_displayed=True,
            read_instances=partial(_read_instances, ids, source.mask_orientation, path),
        )
        for image, path in sorted({**pairing.pairs, **dict.fromkeys(empty_images)}.items())
    ]
    return source.create_dataset(assign_splits(source, entries, config), labels, "YOLO segmentation")


def _scan_label_files(source: DatasetSource, paths: Sequence[Path]) -> set[int]:
    """Return the class ids that have polygons, and report the lines that have only a box."""
    results = dict(zip(paths, map_files(_summarize_label_file, paths, source.progress), strict=True))
    summaries = {path: result for path, result in results.items() if isinstance(result, tuple)}
    used_ids = {class_id for class_ids, _ in summaries.values() for class_id in class_ids}
    box_counts = {path: box_count for path, (_, box_count) in summaries.items() if box_count}
    if not used_ids:
        for error in (result for result in results.values() if isinstance(result, Exception)):
            raise InputError(str(error))
        for path in box_counts:
            raise InputError(f"Label files such as {path} hold boxes, not polygons. Export them for segmentation.")
    for path, count in box_counts.items():
        message = f"{count} of its lines {'have' if count > 1 else 'has'} {BOX_ONLY_MESSAGE}."
        source.problems.append(Problem(path, message))
    return used_ids


def _create_labels(
    source: DatasetSource, table: ClassTable | None, class_count: int
) -> tuple[LabelSet, dict[int, int]]:
    """Return the labels, and the label of each YOLO class id. `class_count` applies if there is no `table`."""
    listed = {index if row.value is None else row.value: row for index, row in enumerate(table.rows if table else ())}
    class_count = max(listed) + 1 if listed else class_count
    check_limit(class_count, MAX_LABELS, "classes", "Number them from 0.")
    # An id that the table skips stays a class, so that the following ids do not shift.
    rows = [listed.get(class_id, ClassRow(f"class {class_id}")) for class_id in range(class_count)]
    background_ids = [class_id for class_id, row in enumerate(rows) if row.is_background][:1]
    object_ids = [class_id for class_id in range(class_count) if class_id not in background_ids]
    if not background_ids:
        source.notes.append("YOLO has no background class, so it is class 0 here, and YOLO's class n is class n + 1.")
    background = rows[background_ids[0]] if background_ids else ClassRow("background")
    labels = create_label_set([background, *(rows[class_id] for class_id in object_ids)], [0])
    return labels, dict.fromkeys(background_ids, 0) | {class_id: label for label, class_id in enumerate(object_ids, 1)}


def _parse_label_file(path: Path) -> list[tuple[int, int, np.ndarray]]:
    """Return the line number, the class id and the normalized (n, 2) points of each object. A box has two rows."""
    objects = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        location = f"{path}, line {line_number}"
        try:
            values = np.array(fields, np.float64)
        except ValueError:
            field = next((field for field in fields if not re.fullmatch(r"[-+.\deE]+", field)), line)
            raise InputError(f"{location}: expected numbers like 0.25, but found {field[:40]!r}.") from None
        class_id, coordinates = values[0], values[1:]
        if not (0 <= class_id < MAX_LABELS - 1 and class_id.is_integer()) or len(coordinates) % 2 or len(values) < 5:
            raise InputError(f"{location}: expected a class id, then the x and y of three or more points.")
        if not (np.abs(coordinates - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
            raise InputError(
                f"{location}: YOLO's coordinates are normalized from 0 to 1, but this line has "
                f"{coordinates[np.abs(coordinates - 0.5).argmax()]:g}. Divide them by the width and the height."
            )
        objects.append((line_number, int(class_id), coordinates.reshape(-1, 2)))
    return objects


def _summarize_label_file(path: Path) -> tuple[set[int], int]:
    """Return the class ids that have polygons, and the number of boxes."""
    objects = _parse_label_file(path)
    polygon_ids = [class_id for _, class_id, points in objects if len(points) > 2]
    return set(polygon_ids), len(objects) - len(polygon_ids)


def _rasterize_label_file(
    ids: Mapping[int, int], labels: LabelSet, orientation: MaskOrientation, path: Path | None, image: Raster
) -> np.ndarray:
    """Follow Ultralytics: truncate the vertices to pixels, fill with the outline, and draw large objects first."""
    height, width = shape = _get_annotated_shape(image, orientation)
    mask = create_background_mask(image.path, height, width, labels)
    patches = []
    for line_number, class_id, points in _parse_label_file(path) if path else []:
        if len(points) == 2:
            fill_polygon(mask, _convert_box(points) * (width, height), labels.ignore)
        else:
            patches.append((*_rasterize_polygon(points, shape), _get_label(ids, class_id, path, line_number)))
    for patch, left, top, label in sorted(patches, key=lambda item: -np.count_nonzero(item[0])):
        paste_patch(mask, patch, left, top, label)
    return mask


def _get_annotated_shape(image: Raster, orientation: MaskOrientation) -> tuple[int, int]:
    height, width = image.shape[:2]
    return (width, height) if orientation == "stored" and image.orientation > 4 else (height, width)


def _get_label(ids: Mapping[int, int], class_id: int, path: Path | None, line_number: int) -> int:
    if class_id not in ids:
        raise InputError(
            f"{path}, line {line_number}: class {class_id} is not in the class list, which ends at {max(ids)}."
        )
    return ids[class_id]


def _convert_box(center_and_size: np.ndarray) -> np.ndarray:
    center, size = center_and_size
    return create_box_polygon(*(center - size / 2), *(center + size / 2))


def _rasterize_polygon(points: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, int, int]:
    return rasterize_contour(((points + _ROUNDING_ERROR) * shape[::-1]).astype(np.int64))


def _read_instances(
    ids: Mapping[int, int], orientation: MaskOrientation, path: Path | None, open_grid: Callable[[], Raster]
) -> InstanceMasks:
    """Rasterize each line. A box becomes a crowd region."""
    shape, objects = _get_annotated_shape(open_grid(), orientation), _parse_label_file(path) if path else []
    polygons = (_convert_box(points) if len(points) == 2 else points for _, _, points in objects)
    regions = [clip_patch(*_rasterize_polygon(points, shape), shape) for points in polygons]
    labels = [_get_label(ids, class_id, path, line_number) for line_number, class_id, _ in objects]
    is_crowd = np.array([len(points) == 2 for _, _, points in objects], bool)
    return replace(InstanceMasks.from_regions(shape, regions, labels), is_crowd=is_crowd)


def edit_label_file(
    path: Path, image: Raster, orientation: MaskOrientation, edit: RegionEditor, tolerance: float | None
) -> str:
    """Return the text of `path` with the polygons that `edit` replaces. Boxes, comments and the order of lines stay."""
    shape, lines = _get_annotated_shape(image, orientation), read_text(path, normalize=False).splitlines()
    polygons = {line_number: points for line_number, _, points in _parse_label_file(path) if len(points) > 2}
    regions = edit([clip_patch(*_rasterize_polygon(points, shape), shape) for points in polygons.values()], shape)
    decimal_count = max(6, len(str(max(shape))) + 2)
    for line_number, region in zip(polygons, regions, strict=True):
        if region is not None:
            fields, separator, comment = lines[line_number - 1].partition("#")
            coordinates = (trace_single_ring(region, "opencv", tolerance) / shape[::-1]).ravel().tolist()
            numbers = " ".join(f"{coordinate:.{decimal_count}f}" for coordinate in coordinates)
            lines[line_number - 1] = f"{fields.split()[0]} {numbers} {separator}{comment}".rstrip()
    return "".join(f"{line}\n" for line in lines)
