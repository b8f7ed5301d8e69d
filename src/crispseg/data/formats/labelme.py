"""labelme's JSON: one file of shapes for each image."""

import base64
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from crispseg.core.detections import Region
from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.class_rows import ClassRow
from crispseg.data.dataset import Dataset, Problem
from crispseg.data.formats.annotation_lookup import ImageFinder, build_label_set
from crispseg.data.formats.editing import RegionEditor, trace_single_ring
from crispseg.data.formats.rasterization import check_image_size, clip_patch, create_background_mask, parse_points
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import apply_split_lists, find_split_lists
from crispseg.io.filenames import infer_split
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster, read_image
from crispseg.io.text import read_json, wrap_format_errors
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import map_files

# The sizes in pixels at which labelme's export draws lines and points.
_LINE_WIDTH = 10
_POINT_RADIUS = 5


def read_labelme(source: DatasetSource) -> Dataset | None:
    """Read every labelme file of `source`, with its image file or its embedded image."""
    paths = source.list_annotation_files((".json",))
    results = dict(zip(paths, map_files(_summarize_file, paths, source.progress), strict=True))
    summaries = {path: summary for path, summary in results.items() if isinstance(summary, tuple)}
    finder = ImageFinder(source)
    errors = {
        path: error
        for path, error in results.items()
        if isinstance(error, Exception) and finder.find_image(path.stem, path)
    }
    if not summaries:
        for error in errors.values():
            raise InputError(str(error))
        return None
    source.problems += [Problem(path, str(error), fatal=True) for path, error in errors.items()]
    used = {name: path for path, (names, _, _) in summaries.items() for name in names}
    table = source.select_class_table(next(iter(summaries)))
    labels, ids = build_label_set(source, table.rows if table else (), used)

    entries = []
    for path, (_, image_name, embedded) in summaries.items():
        # After renaming, `imagePath` keeps the old name, so the name of the JSON file takes precedence.
        split = infer_split(source.get_directories(path))
        listed_path = Path(image_name.replace("\\", "/"))
        image = finder.find_image(str(listed_path.parent / f"{path.stem}{listed_path.suffix}"), path, split)
        image = image or (None if embedded else finder.find_image(image_name, path, split))
        if image is None and not embedded:
            finder.report_missing(image_name or path.stem, path)
            continue
        rasterize = partial(_rasterize_shapes, path, ids, labels)
        entry = source.create_shape_entry(
            image or path, path, rasterize, is_displayed=True, read_instances=partial(_read_instances, path, ids)
        )
        entries.append(
            entry if image else replace(entry, open_image=partial(open_embedded_image, path), open_grid=None)
        )
    finder.report_unannotated(entries)
    return source.create_dataset(apply_split_lists(source, entries, find_split_lists(source)), labels, "labelme")


def _summarize_file(path: Path) -> tuple[set[str], str, bool] | None:
    """Return the class names in a labelme file, its image's name, and whether that image is embedded."""
    document = read_json(path)
    if not (isinstance(document, dict) and "shapes" in document):
        return None
    with wrap_format_errors(path, "labelme"):
        names = {_get_shape_label(shape) for shape in document["shapes"]}
        return names, str(document.get("imagePath") or ""), bool(document.get("imageData"))


def _get_shape_label(shape: dict[str, Any]) -> str:
    if shape["label"] is None or not str(shape["label"]).strip():
        raise ValueError("a shape has no label")
    return " ".join(str(shape["label"]).split())


def open_embedded_image(path: Path) -> Raster:
    """Open the `imageData` of the labelme file `path`."""
    return _open_base64_image(path, read_json(path)["imageData"])


def _open_base64_image(path: Path, text: str) -> Raster:
    try:
        return replace(open_raster(base64.b64decode(text)), path=path)
    except ValueError as error:
        raise InputError(f"{path} holds an image that cannot be read. {error}") from error


def _rasterize_shapes(path: Path, ids: dict[str, int], labels: LabelSet, image: Raster) -> np.ndarray:
    """Draw the shapes in order with Pillow, as labelme's export does."""
    document = read_json(path)
    with wrap_format_errors(path, "labelme"):
        size = _get_image_size(path, document, lambda: image)
        mask = create_background_mask(path, *size, labels)
        for shape in document["shapes"]:
            region = _rasterize_shape(path, shape, size)
            mask[region.window][region.mask] = ids[_get_shape_label(shape)]
    return mask


def _get_image_size(path: Path, document: dict[str, Any], open_grid: Callable[[], Raster]) -> tuple[int, int]:
    size: tuple[Any, ...] = document.get("imageHeight"), document.get("imageWidth")
    return check_image_size(path, *map(int, size if all(size) else open_grid().shape[:2]))


def _get_shape_type(shape: dict[str, Any]) -> str:
    return str(shape.get("shape_type") or "polygon")


def _rasterize_shape(path: Path, shape: dict[str, Any], size: tuple[int, int]) -> Region:
    points = parse_points(shape["points"])
    if _get_shape_type(shape) == "mask":
        patch = read_image(_open_base64_image(path, shape["mask"]))
        left, top = points.min(0).astype(int).tolist()
        return clip_patch((patch if patch.ndim == 2 else patch[..., 0]) > 0, left, top, size)
    canvas = Image.new("1", size[::-1])
    if len(points):
        _draw_shape(ImageDraw.Draw(canvas), _get_shape_type(shape), list(map(tuple, points.tolist())))
    left, top, right, bottom = canvas.getbbox() or (0, 0, 0, 0)
    patch = np.asarray(canvas.crop((left, top, right, bottom)), np.uint8).reshape(bottom - top, right - left) > 0
    return Region((slice(top, bottom), slice(left, right)), patch)


def _draw_shape(draw: ImageDraw.ImageDraw, kind: str, points: list[tuple[float, ...]]) -> None:
    def draw_disc(x: float, y: float, radius: float) -> None:
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], outline=1, fill=1)

    if kind == "circle":
        draw_disc(points[0][0], points[0][1], math.dist(points[0], points[1]))
    elif kind in ("point", "points"):
        for x, y in points:
            draw_disc(x, y, _POINT_RADIUS)
    elif kind in ("line", "linestrip"):
        draw.line(points, fill=1, width=_LINE_WIDTH)
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], outline=1, fill=1)
    elif kind in ("polygon", "oriented_rectangle", "rotation"):
        draw.polygon(points * (2 if len(points) == 1 else 1), outline=1, fill=1)
    else:
        raise ValueError(f"the shape type {kind!r} is unknown")


def _read_instances(path: Path, ids: dict[str, int], open_grid: Callable[[], Raster]) -> InstanceMasks:
    """Rasterize the objects. Shapes with the same label and `group_id` are one object, as in labelme's export."""
    document, groups = read_json(path), defaultdict(list)
    with wrap_format_errors(path, "labelme"):
        size = _get_image_size(path, document, open_grid)
        for index, shape in enumerate(document["shapes"]):
            group = index if shape.get("group_id") is None else str(shape["group_id"])
            groups[ids[_get_shape_label(shape)], group].append(_rasterize_shape(path, shape, size))
    regions = []
    for parts in groups.values():
        mask = np.zeros(size, bool)
        for part in parts:
            mask[part.window] |= part.mask
        regions.append(Region.from_mask(mask))
    return InstanceMasks.from_regions(size, regions, [label for label, _ in groups])


def edit_shapes(path: Path, image: Raster, image_name: str | None, edit: RegionEditor, tolerance: float | None) -> str:
    """Return the JSON of `path` with the polygons and masks that `edit` replaces, and with `imagePath` as `image_name`.

    Other shapes stay, and so do those labeled `__ignore__`, whose outlines follow no edge.
    """
    document = read_json(path, normalize=False)
    with wrap_format_errors(path, "labelme"):
        size = _get_image_size(path, document, lambda: image)
        shapes = [
            shape
            for shape in document["shapes"]
            if (_get_shape_type(shape) == "mask" or (_get_shape_type(shape) == "polygon" and len(shape["points"]) > 2))
            and not ClassRow(_get_shape_label(shape)).is_ignore
        ]
        regions = [_rasterize_shape(path, shape, size) for shape in shapes]
    for shape, region in zip(shapes, edit(regions, size), strict=True):
        if region is not None and _get_shape_type(shape) == "polygon":
            shape["points"] = trace_single_ring(region, "pillow", tolerance).tolist()
        elif region is not None:
            left, top, right, bottom = map(float, region.box)
            buffer = io.BytesIO()
            Image.fromarray(region.mask.astype(np.uint8)).save(buffer, "PNG")
            shape.update(
                points=[[left, top], [right - 1, bottom - 1]], mask=base64.b64encode(buffer.getvalue()).decode()
            )
    listed_name = str(document.get("imagePath") or "").replace("\\", "/")
    if image_name is not None and os.path.normpath(listed_name) != os.path.normpath(image_name):
        document["imagePath"] = image_name
    return json.dumps(document, ensure_ascii=False, indent=2) + "\n"
