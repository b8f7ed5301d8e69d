"""CVAT's XML format "CVAT for images": polygons, masks, boxes and ellipses."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.limits import MAX_PIXELS
from crispseg.data.class_rows import ClassRow, parse_color
from crispseg.data.dataset import Dataset, Problem
from crispseg.data.formats.annotation_lookup import ImageFinder, build_label_set
from crispseg.data.formats.rasterization import (
    create_background_mask,
    create_box_polygon,
    fill_polygon,
    parse_points,
    paste_patch,
)
from crispseg.data.formats.source import DatasetSource
from crispseg.io.filenames import infer_split
from crispseg.io.raster import Raster
from crispseg.io.text import read_xml, wrap_format_errors
from crispseg.utils.errors import InputError

_AREA_ELEMENTS = ("polygon", "mask", "box", "ellipse")
_NON_AREA_SHAPES = ("polyline", "points", "cuboid", "skeleton")
_NON_AREA_TYPES = (*_NON_AREA_SHAPES, "tag")
_Shape = tuple[str, dict[str, str]]
"""The name and the attributes of an element."""


def read_cvat(source: DatasetSource) -> Dataset | None:
    """Read every CVAT XML file of `source`."""
    documents = {path: read_xml(path) for path in source.list_annotation_files((".xml",)) if _is_cvat(path)}
    if not documents:
        return None
    labels, ids = build_label_set(source, *_collect_classes(source, documents))
    finder, entries = ImageFinder(source), []
    for path, document in documents.items():
        with wrap_format_errors(path, "CVAT"):
            task_subset = document.findtext("meta/*/subset") or ""
            for record in document.iterfind("image"):
                name, split = record.attrib["name"], infer_split([record.get("subset", task_subset)])
                if image := finder.find_image(name, path, split):
                    shapes = [(shape.tag, shape.attrib) for shape in record if shape.tag in _AREA_ELEMENTS]
                    size = int(record.attrib["height"]), int(record.attrib["width"])
                    rasterize = partial(_rasterize_shapes, path, size, shapes, ids, labels)
                    entries.append(source.create_shape_entry(image, path, rasterize, split))
                else:
                    finder.report_missing(name, path)
    finder.report_unannotated(entries)
    return source.create_dataset(entries, labels, "CVAT XML")


def _is_cvat(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotations>" in file.read(2048).replace(b"\0", b"")  # zero bytes occur in UTF-16


def _collect_classes(
    source: DatasetSource, documents: Mapping[Path, ElementTree.Element]
) -> tuple[list[ClassRow], dict[str, Path]]:
    """Return the declared classes, and a file that uses each name.

    A label that has no area shape is no class if its type or its use is a tag, a polyline, points or a skeleton.
    """
    declared: list[ClassRow] = []
    used: dict[str, Path] = {}
    non_area_names: set[str] = set()
    for path, document in documents.items():
        if document.find("track") is not None:
            raise InputError(f"{path} holds video tracks. Export the task as 'CVAT for images' or as masks.")
        with wrap_format_errors(path, "CVAT"):
            for label in document.iterfind("meta//labels/label"):
                color = (label.findtext("color") or "").strip()
                if name := label.findtext("name", "").strip():
                    declared.append(ClassRow(name, color=parse_color(color) if color else None))
                if label.findtext("type", "").strip() in _NON_AREA_TYPES:
                    non_area_names.add(name)
            elements = document.findall("image/*")
            non_area_names |= {each.get("label", "").strip() for each in elements if each.tag in _NON_AREA_TYPES}
            used |= {each.attrib["label"].strip(): path for each in elements if each.tag in _AREA_ELEMENTS}
            if "" in used:
                raise ValueError("a shape has an empty label")
        if skipped_count := sum(element.tag in _NON_AREA_SHAPES for element in elements):
            source.problems.append(Problem(path, f"{skipped_count:,} of its shapes have no area, and are not drawn."))
    return [row for row in declared if row.name in used or row.name not in non_area_names], used


def _rasterize_shapes(
    path: Path, size: tuple[int, int], shapes: list[_Shape], ids: Mapping[str, int], labels: LabelSet, _image: Raster
) -> np.ndarray:
    mask = create_background_mask(path, *size, labels)
    with wrap_format_errors(path, "CVAT"):
        for kind, shape in sorted(shapes, key=lambda shape: int(shape[1].get("z_order", 0))):
            label = ids[shape["label"].strip()]
            if kind == "mask":
                paste_patch(mask, _decode_mask_shape(shape), int(shape["left"]), int(shape["top"]), label)
            else:
                fill_polygon(mask, _convert_to_polygon(kind, shape), label)
    return mask


def _decode_mask_shape(shape: Mapping[str, str]) -> np.ndarray:
    """Decode runs that alternate between outside and inside, in row-major order within the shape's box."""
    lengths, height, width = np.array(shape["rle"].split(","), np.int64), int(shape["height"]), int(shape["width"])
    if not lengths.sum() == height * width <= MAX_PIXELS:
        raise ValueError("the runs of a mask do not add up to its size")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)


def _convert_to_polygon(kind: str, shape: Mapping[str, str]) -> np.ndarray:
    if kind == "polygon":
        return parse_points(shape["points"].replace(";", ",").split(","))
    if kind == "box":
        points = create_box_polygon(*(float(shape[side]) for side in ("xtl", "ytl", "xbr", "ybr")))
    else:
        x, y, radius_x, radius_y = (float(shape[key]) for key in ("cx", "cy", "rx", "ry"))
        angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
        points = parse_points(np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1))
    angle, center = np.radians(float(shape.get("rotation", 0))), points.mean(0)
    return center + (points - center) @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
