"""Finding COCO documents, and parsing the records that instances, panoptic segments and detections share."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from crispseg.data.class_rows import ClassRow, format_class_name
from crispseg.data.formats.rasterization import parse_points
from crispseg.io.text import read_json, wrap_format_errors
from crispseg.utils.errors import InputError

Record = Mapping[str, Any]
"""One JSON object."""

_OTHER_TASKS = ("captions", "person_keypoints", "image_info")


def load_documents(
    paths: Iterable[Path], predicate: Callable[[Record], bool], *, all_tasks: bool
) -> dict[Path, Record]:
    """Load the COCO files among `paths` whose first annotation satisfies `predicate`.

    Files named after COCO's tasks without masks, such as captions, are skipped unless `all_tasks` is set.
    """
    documents: dict[Path, Record] = {}
    for path in paths:
        if (path.name.startswith(_OTHER_TASKS) and not all_tasks) or not _has_coco_keys(path):
            continue
        document = read_json(path)
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
            with wrap_format_errors(path, "COCO"):
                if predicate(next(iter(document["annotations"]), {})):
                    documents[path] = document
    return documents


def _has_coco_keys(path: Path) -> bool:
    """Search the bytes, which avoids parsing the JSON of other tools. Zero bytes are dropped for UTF-16."""
    content = path.read_bytes()
    content = content.replace(b"\0", b"") if b"\0" in content[:4] else content
    if not content.strip() and re.search("coco|instances|annotations", path.name, re.IGNORECASE):
        raise InputError(f"{path} is empty. Export it again, or remove it.")
    return b'"file_name"' in content or b'"category_id"' in content


def list_image_names(record: Record) -> list[str]:
    """List the names that the image of `record` may have on disk, the most specific first.

    LVIS 1.0 has only `coco_url`, and LVIS 0.5 gives the 2014 names of images that are distributed as 2017 files.

    >>> list_image_names({"coco_url": "http://example.org/val2017/01.jpg"})
    ['val2017/01.jpg']
    """
    names = [str(record["file_name"])] if record.get("file_name") else []
    if record.get("coco_url"):
        names.append("/".join(str(record["coco_url"]).split("/")[-2:]))
    if not names:
        raise KeyError("file_name")
    return list(dict.fromkeys([*names, re.sub(r"^COCO_[a-z]+2014_", "", names[0])]))


def parse_category_names(categories: Iterable[Record]) -> dict[int, str]:
    """Return the name of each category id. A category without a name is numbered."""
    return {
        int(category["id"]): format_class_name(category.get("name"), int(category["id"])) for category in categories
    }


def parse_categories(path: Path, document: Record) -> dict[int, ClassRow]:
    """Return the name and color of each category id of `document`."""
    with wrap_format_errors(path, "COCO"):
        categories = document["categories"]
        names = parse_category_names(categories)
        # Roboflow lists the project itself as category 0, the unused supercategory of all others.
        is_zero_parent = 0 in names and names[0] in {category.get("supercategory") for category in categories}
        if is_zero_parent and not any(str(record.get("category_id")) == "0" for record in _list_segments(document)):
            names[0] = "background"
        rows = {}
        for category in categories:
            category_id, color = int(category["id"]), category.get("color")
            is_rgb = isinstance(color, list) and len(color) == 3
            rows[category_id] = ClassRow(names[category_id], color=(color[0], color[1], color[2]) if is_rgb else None)
        return rows


def _list_segments(document: Record) -> list[Record]:
    return [segment for record in document["annotations"] for segment in record.get("segments_info", [record])]


def sort_categories(categories_by_file: Iterable[Mapping[int, ClassRow]]) -> list[ClassRow]:
    """Merge the categories of several files in the order of their ids."""
    items = (item for categories in categories_by_file for item in categories.items())
    return [row for _, row in sorted(items, key=lambda item: item[0])]


def parse_segmentation(segmentation: Any) -> Any:
    """Convert polygons to a list of `(n, 2)` arrays, dropping those with fewer than 3 points. RLE is unchanged."""
    if not isinstance(segmentation, list):
        return segmentation
    is_flat = bool(segmentation) and not isinstance(segmentation[0], list)
    # Arrays take a quarter of the memory of lists, which matters at the size of COCO.
    polygons = map(parse_points, [segmentation] if is_flat else segmentation)
    return [polygon for polygon in polygons if len(polygon) >= 3]
