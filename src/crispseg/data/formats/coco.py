"""COCO JSON with polygons or run-length encoded masks, including COCO-Stuff and LVIS."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.class_rows import ClassRow
from crispseg.data.dataset import Dataset, Problem
from crispseg.data.formats.annotation_lookup import BOX_ONLY_MESSAGE, ImageFinder, build_label_set
from crispseg.data.formats.coco_records import (
    Record,
    list_image_names,
    load_documents,
    parse_categories,
    parse_segmentation,
    sort_categories,
)
from crispseg.data.formats.coco_rle import decode_segmentations, import_pycocotools, paint_runs
from crispseg.data.formats.rasterization import (
    check_image_size,
    create_background_mask,
    create_box_polygon,
    fill_polygon,
)
from crispseg.data.formats.source import DatasetSource
from crispseg.io.filenames import infer_split
from crispseg.io.raster import Raster
from crispseg.io.text import wrap_format_errors
from crispseg.utils.errors import InputError

_STUFF_OTHER_ID = 183
_MAX_THING_ID = 91


class _Object(NamedTuple):
    label: int
    shape: Any
    """Polygons or RLE, or a box."""
    is_crowd: bool
    area: Any


class _ImageAnnotations(NamedTuple):
    path: Path
    split: str | None
    size: tuple[Any, Any]
    segmentations: list[_Object]
    boxes: list[_Object]
    """The objects that have no segmentation."""
    is_exhaustive: bool
    """False if LVIS states that instances are missing, so that an uncovered pixel may belong to an object."""
    is_lvis: bool


def read_coco(source: DatasetSource) -> Dataset | None:
    """Read every COCO file of `source`. Annotations of one image in several files are merged."""
    paths = source.list_annotation_files((".json",))
    documents = load_documents(paths, lambda record: "segments_info" not in record, all_tasks=source.masks is not None)
    if not documents:
        return None
    import_pycocotools()
    _check_one_vocabulary(documents)
    categories = {path: parse_categories(path, document) for path, document in documents.items()}
    _ignore_stuff_other(source, categories)
    used = {name: path for path in documents for name in _list_used_names(path, documents[path], categories[path])}
    labels, ids = build_label_set(source, sort_categories(categories.values()), used)

    finder = ImageFinder(source)
    annotations_by_image: dict[Path, _ImageAnnotations] = {}
    for path, document in documents.items():
        with wrap_format_errors(path, "COCO"):
            split = source.infer_file_split(path)
            segmentations, boxes = _group_annotations(source, path, document, categories[path], ids)
            for record in document["images"]:
                if (image := find_listed_image(finder, record, path, split)) is None:
                    finder.report_missing(list_image_names(record)[0], path)
                    continue
                image_id, size = str(record["id"]), (record.get("height"), record.get("width"))
                is_exhaustive = not record.get("not_exhaustive_category_ids")
                annotations = _ImageAnnotations(
                    path,
                    split,
                    size,
                    segmentations[image_id],
                    boxes[image_id],
                    is_exhaustive,
                    "neg_category_ids" in record,
                )
                if image in annotations_by_image:
                    annotations = _merge_annotations(source, image, annotations_by_image[image], annotations)
                annotations_by_image[image] = annotations
            if unknown := (segmentations.keys() | boxes.keys()) - {str(record["id"]) for record in document["images"]}:
                message = f"Annotations for the image id {min(unknown)}, which it does not list, are skipped."
                source.problems.append(Problem(path, message))
    if annotations_by_image and not any(annotations.segmentations for annotations in annotations_by_image.values()):
        raise InputError(
            f"{next(iter(documents))} holds no segmentation. If it holds boxes, export the data set again as COCO "
            "segmentation."
        )
    if count := sum(not annotations.is_exhaustive for annotations in annotations_by_image.values()):
        source.notes.append(f"In {count:,} images that are not exhaustively annotated, the background is unlabeled.")
    entries = [
        source.create_shape_entry(
            image,
            each.path,
            partial(_rasterize_annotations, each, labels),
            each.split,
            read_instances=partial(_read_instances, each),
        )
        for image, each in annotations_by_image.items()
    ]
    finder.report_unannotated(entries)
    return source.create_dataset(entries, labels, "COCO", extra_files=documents)


def find_listed_image(finder: ImageFinder, record: Record, path: Path, split: str | None) -> Path | None:
    """Find the file of the image `record` in the COCO file `path`."""
    return next(filter(None, (finder.find_image(name, path, split) for name in list_image_names(record))), None)


def _check_one_vocabulary(documents: Mapping[Path, Record]) -> None:
    """Reject LVIS beside COCO: both annotate the same objects, with different categories and splits."""
    paths_by_kind = {}
    for path, document in documents.items():
        with wrap_format_errors(path, "COCO"):
            paths_by_kind[any("neg_category_ids" in record for record in document["images"][:1])] = path
    if len(paths_by_kind) > 1:
        raise InputError(
            f"{paths_by_kind[True]} is LVIS and {paths_by_kind[False]} is COCO, whose categories cannot be merged. "
            "Select the files of one of them with masks=.",
            parameter="masks",
        )


def _ignore_stuff_other(source: DatasetSource, categories: Mapping[Path, dict[int, ClassRow]]) -> None:
    """Replace COCO-Stuff's "other", which covers all things and unlabeled pixels, if the things have own classes."""
    if not any(0 < category_id <= _MAX_THING_ID for rows in categories.values() for category_id in rows):
        return
    for rows in categories.values():
        if _STUFF_OTHER_ID in rows and rows[_STUFF_OTHER_ID].name == "other":
            rows[_STUFF_OTHER_ID] = ClassRow("__ignore__")
            source.notes.append("COCO-Stuff's 'other' is unlabeled wherever no object covers it.")


def _list_used_names(path: Path, document: Record, categories: Mapping[int, ClassRow]) -> list[str]:
    with wrap_format_errors(path, "COCO"):
        used_ids = {int(annotation["category_id"]) for annotation in document["annotations"]}
        if unlisted := used_ids - categories.keys():
            raise ValueError(f"an annotation has the category {min(unlisted)}, which is not listed")
    return [categories[category_id].name for category_id in sorted(used_ids)]


def _merge_annotations(
    source: DatasetSource, image: Path, first: _ImageAnnotations, second: _ImageAnnotations
) -> _ImageAnnotations:
    """Merge two files' annotations of `image`: things and stuff, or the full data set and one split."""
    if first.split and second.split and first.split != second.split:
        selected = second if second.split == infer_split(source.get_directories(image)) else first
        message = f"{first.path} and {second.path} both list this image. It is kept in {selected.split} only."
        source.problems.append(Problem(image, message))
        return selected
    return first._replace(
        split=first.split or second.split,
        segmentations=first.segmentations + second.segmentations,
        boxes=first.boxes + second.boxes,
    )


def _group_annotations(
    source: DatasetSource, path: Path, document: Record, categories: Mapping[int, ClassRow], ids: Mapping[str, int]
) -> tuple[dict[str, list[_Object]], dict[str, list[_Object]]]:
    """Return by image id the objects that have a segmentation, and those that have only a box."""
    segmentations, boxes = defaultdict(list), defaultdict(list)
    for annotation in document["annotations"]:
        image_id, label = str(annotation["image_id"]), ids[categories[int(annotation["category_id"])].name]
        is_crowd, area = annotation.get("iscrowd") not in (None, 0, "0", ""), annotation.get("area")
        if segmentation := parse_segmentation(annotation.get("segmentation")):
            segmentations[image_id].append(_Object(label, segmentation, is_crowd, area))
        elif annotation.get("bbox"):
            boxes[image_id].append(_Object(label, annotation["bbox"], True, area))
    if count := sum(map(len, boxes.values())):
        message = f"{count:,} of its annotations {'have' if count > 1 else 'has'} {BOX_ONLY_MESSAGE}."
        source.problems.append(Problem(path, message))
    return segmentations, boxes


def _rasterize_annotations(annotations: _ImageAnnotations, labels: LabelSet, image: Raster) -> np.ndarray:
    with wrap_format_errors(annotations.path, "COCO", f" for {image.path.name}"):
        height, width = map(int, annotations.size if all(annotations.size) else image.shape)
        # Column-major, like COCO's runs.
        mask = create_background_mask(annotations.path, height, width, labels).reshape(width, height).T
        if not annotations.is_exhaustive:
            mask[...] = labels.ignore
        for box in annotations.boxes:
            fill_polygon(mask, _convert_box(*box.shape), labels.ignore)
        runs = decode_segmentations([each.shape for each in annotations.segmentations], height, width)
    objects = zip(runs, (each.label for each in annotations.segmentations), strict=True)
    # COCO has no depth order. Ignored regions go first, and then objects by decreasing area, so that none is hidden.
    for lengths, label in sorted(objects, key=lambda item: (item[1] != labels.ignore, -item[0][1::2].sum())):
        paint_runs(mask.T.reshape(-1), lengths, label)
    return np.ascontiguousarray(mask)


def _convert_box(left: float, top: float, width: float, height: float) -> np.ndarray:
    return create_box_polygon(left, top, left + width, top + height)


def _read_instances(annotations: _ImageAnnotations, open_grid: Callable[[], Raster]) -> InstanceMasks:
    """Decode the objects of one image. A box without a segmentation becomes a crowd region."""
    if annotations.is_lvis:
        raise InputError(
            f"{annotations.path} is LVIS, whose images are annotated for only some categories, so COCO's AP does not "
            "apply. Score it with the LVIS API."
        )
    objects = annotations.segmentations + annotations.boxes
    with wrap_format_errors(annotations.path, "COCO"):
        size = annotations.size if all(annotations.size) else open_grid().shape
        shape = check_image_size(annotations.path, *map(int, size))
        boxes = [[_convert_box(*box.shape)] for box in annotations.boxes]
        return InstanceMasks(
            shape,
            decode_segmentations([each.shape for each in annotations.segmentations] + boxes, *shape),
            np.array([each.label for each in objects], np.int64),
            is_crowd=np.array([each.is_crowd for each in objects], bool),
            areas=np.array([each.area or math.nan for each in objects], np.float64),
        )
