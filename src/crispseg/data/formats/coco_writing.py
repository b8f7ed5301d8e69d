"""Replacing the segmentations of a COCO file, and keeping everything else."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crispseg.core.run_lengths import convert_runs_to_region
from crispseg.data.formats.annotation_lookup import ImageFinder
from crispseg.data.formats.coco import find_listed_image
from crispseg.data.formats.coco_records import Record, parse_segmentation
from crispseg.data.formats.coco_rle import decode_region, decode_segmentations, encode_region
from crispseg.data.formats.editing import RegionEditor, trace_rings
from crispseg.data.formats.rasterization import check_image_size
from crispseg.io.raster import Raster
from crispseg.io.text import wrap_format_errors


class ImageSegmentations(NamedTuple):
    """The `segmentation` fields of one image, as a COCO file stores them."""

    image_path: Path
    size: tuple[Any, Any]
    indices: list[int]
    """The position of each in the file's `annotations`."""
    segmentations: list[Any]


def group_segmentations(finder: ImageFinder, path: Path, document: Record) -> list[ImageSegmentations]:
    """List the segmentations of each image of `document` that has any and exists."""
    indices_by_image: dict[str, list[int]] = defaultdict(list)
    images: dict[str, ImageSegmentations] = {}
    with wrap_format_errors(path, "COCO"):
        annotations, split = document["annotations"], finder.source.infer_file_split(path)
        for index, annotation in enumerate(annotations):
            if annotation.get("segmentation"):
                indices_by_image[str(annotation["image_id"])].append(index)
        for record in document["images"]:
            image_id = str(record["id"])
            if (indices := indices_by_image.get(image_id)) and (
                image := find_listed_image(finder, record, path, split)
            ):
                if image_id in images and images[image_id].image_path != image:
                    raise ValueError(f"{images[image_id].image_path.name} and {image.name} both have the id {image_id}")
                size = record.get("height"), record.get("width")
                segmentations = [annotations[index]["segmentation"] for index in indices]
                images[image_id] = ImageSegmentations(image, size, indices, segmentations)
    return list(images.values())


def edit_segmentations(
    path: Path, image: ImageSegmentations, raster: Raster, edit: RegionEditor, tolerance: float | None
) -> dict[int, Record]:
    """Return the new `segmentation`, `area` and `bbox` of each annotation that `edit` replaces, by its position."""
    with wrap_format_errors(path, "COCO", f" for {image.image_path.name}"):
        shape = check_image_size(path, *map(int, image.size if all(image.size) else raster.shape[:2]))
        parsed = dict(zip(image.indices, map(parse_segmentation, image.segmentations), strict=True))
        parsed = {index: segmentation for index, segmentation in parsed.items() if segmentation}
        runs = decode_segmentations(list(parsed.values()), *shape)
    regions = edit([convert_runs_to_region(lengths, shape[0]) for lengths in runs], shape)
    changes: dict[int, Record] = {}
    for (index, original), region in zip(parsed.items(), regions, strict=True):
        if region is None:
            continue
        if isinstance(original, list):
            rings = trace_rings(region, "coco", tolerance)
            segmentation: object = [ring.ravel().tolist() for ring in rings]
            region = decode_region(rings, shape)
        else:
            counts = encode_region(region, shape, compressed=not isinstance(original["counts"], list))["counts"]
            segmentation = original | {"counts": counts}
        left, top, right, bottom = region.box
        area, box = int(np.count_nonzero(region.mask)), [left, top, right - left, bottom - top]
        changes[index] = {"segmentation": segmentation, "area": area, "bbox": box}
    return changes


def encode_document(document: Record, changes: Iterable[tuple[int, Record]]) -> Iterator[str]:
    """Yield the ASCII JSON of `document`, with `changes` to its annotations, which must be sorted by position."""
    encode = json.JSONEncoder(separators=(",", ":")).encode
    pending = iter(changes)
    for key_index, (key, value) in enumerate(document.items()):
        yield f"{',' if key_index else '{'}{encode(key)}:"
        if key != "annotations":
            yield encode(value)
            continue
        yield "["
        changed_index, fields = next(pending, (None, {}))
        for index, annotation in enumerate(value):
            if index == changed_index:
                annotation, (changed_index, fields) = annotation | fields, next(pending, (None, {}))
            yield f"{',' if index else ''}{encode(annotation)}"
        yield "]"
    yield "}\n"
