"""Detections from COCO JSON: a list of results, or a complete data set with `images` and `categories`."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, override

import numpy as np

from crispseg.core.class_matching import ClassAliases, LabelNames, match_classes
from crispseg.core.detections import Detections, Region
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.formats.coco_records import list_image_names, parse_category_names, parse_segmentation
from crispseg.data.formats.coco_rle import decode_region, decode_segmentations
from crispseg.io.filenames import SCORE_SUFFIXES, count_common_suffix, get_stem, get_suffix, normalize_name
from crispseg.io.text import read_json, wrap_format_errors
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath


class CocoDetections:
    """The detections of any number of images, from one file.

    Parameters
    ----------
    path : path
        Each record has a `category_id`, a `bbox` or a `segmentation` or both, and optionally a `score`.
    labels : LabelSet, list of names, or None
        The segmentation's classes, to which categories are matched by name. None: category ids are label ids.
    index : path, optional
        A COCO file with the `categories` and `images` that a list of results refers to. Without `images`, an
        `image_id` is the stem of the image's file name, or the integer that the stem spells.
    aliases : {category: label or None}, optional
        Maps categories to labels that have another name.
    default_index : function, optional
        Returns the `index`, if there is none and `path` turns out to be a list of results.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        labels: LabelNames | None,
        index: FilePath | None = None,
        aliases: ClassAliases | None = None,
        default_index: Callable[[], FilePath | None] | None = None,
    ) -> None:
        self.path = Path(path)
        document = _read_document(self.path)
        if index is None and default_index and isinstance(document, list):
            index = default_index()
        self.files = (self.path,) if index is None else (self.path, Path(index))
        header = document if index is None else _read_document(Path(index))
        self._images: dict[str, list[Any]] = defaultdict(list)
        with wrap_format_errors(self.files[-1], "COCO"):
            header = header if isinstance(header, dict) else {}
            classes = parse_category_names(header.get("categories", ()))
            for record in header.get("images", ()):
                self._images[normalize_name(get_stem(PureWindowsPath(list_image_names(record)[0])))].append(record)
        if labels is not None and not classes:
            raise InputError(
                f"{self.files[-1]} names no categories, so they cannot be matched to the labels. Pass the COCO file "
                "that lists them as the index, or state that the category ids are label ids.",
                parameter="index",
            )
        self._labels = None if labels is None else match_classes(classes, labels, aliases)
        self._records: dict[str | None, list[Any]] = defaultdict(list)
        with wrap_format_errors(self.path, "COCO"):
            for record in document["annotations"] if isinstance(document, dict) else document:
                category_id = int(record["category_id"])
                if labels is not None and category_id not in classes:
                    raise ValueError(f"the category {category_id} is not listed")
                if self._labels is None or category_id in self._labels:
                    self._records[_normalize_image_id(record.get("image_id"))].append(record)
        contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self.files]
        self._digest = hashlib.sha256(repr((contents, self._labels)).encode()).hexdigest()[:16]

    @override
    def __repr__(self) -> str:
        return f"<CocoDetections: {self.path.name}, {self._digest}>"

    def for_image(self, image: FilePath, shape: tuple[int, ...] | None = None) -> Detections:
        """Return the detections of the file `image`. Polygons need `shape`, (height, width), if the JSON lacks it."""
        key, size = self._find_sized_image(Path(image), shape)
        records = self._records.get(key, [])
        with wrap_format_errors(self.path, "COCO", f" for {Path(image).name}"):
            sizes = (mask["size"] for record in records if isinstance(mask := record.get("segmentation"), dict))
            size = size or shape or next((tuple(map(int, mask_size)) for mask_size in sizes), None)
            regions = [_decode_region(record.get("segmentation"), size) for record in records]
            boxes = [_compute_box(record, region) for record, region in zip(records, regions, strict=True)]
            ids = [int(record["category_id"]) for record in records]
            scores = [float(record.get("score", 1)) for record in records]
        try:
            detections = Detections(boxes, ids if self._labels is None else [self._labels[id_] for id_ in ids], scores)
        except InputError as error:
            raise InputError(f"{self.path}, for {Path(image).name}: {error}") from error
        return detections.with_regions(regions, size if any(regions) else None)

    @property
    def detection_count(self) -> int:
        """The number of records whose category has a label."""
        return sum(map(len, self._records.values()))

    def find_image_id(self, image: Path) -> str | None:
        """Return the normalized `image_id` of the file `image`."""
        return self._find_image(image)[0]

    def read_masks(self, image: Path, shape: tuple[int, int]) -> InstanceMasks:
        """Return the run-length masks of the file `image`. Each of its records needs a `segmentation`."""
        records = self._records.get(self._find_sized_image(image, shape)[0], [])
        with wrap_format_errors(self.path, "COCO", f" for {image.name}"):
            segmentations = [
                parse_segmentation(record["segmentation"]) or _create_empty_mask(shape) for record in records
            ]
            ids = [int(record["category_id"]) for record in records]
            scores = np.array([record.get("score", 1) for record in records], np.float64)
            if not np.isfinite(scores).all():
                raise ValueError("a score is not a number")
            labels = np.array(ids if self._labels is None else [self._labels[id_] for id_ in ids], np.int64)
            return InstanceMasks(shape, decode_segmentations(segmentations, *shape), labels, scores)

    def _find_sized_image(
        self, image: Path, shape: tuple[int, ...] | None
    ) -> tuple[str | None, tuple[int, ...] | None]:
        key, size = self._find_image(image)
        if size and shape and size != tuple(shape):
            raise InputError(
                f"{self.path} was made for {image.name} at {size[1]} x {size[0]} pixels, but the image has "
                f"{' x '.join(map(str, shape[::-1]))}. Detect at the image's own size."
            )
        return key, size

    def _find_image(self, image: Path) -> tuple[str | None, tuple[int, ...] | None]:
        """Return the id of `image`, and its (height, width) if the JSON lists it."""
        name = normalize_name(get_stem(image))
        if not self._images:
            keys = self._records.keys()
            if keys == {None}:
                return None, None
            if keys and not name.isdecimal() and all((key or "").isdecimal() for key in keys):
                raise InputError(
                    f"{self.path} identifies its images by number, so {image.name} cannot be matched. "
                    "Pass the COCO file that lists the images as the index."
                )
            return _normalize_image_id(image.name), None
        # Among images with the same name, select the one whose path has the longest common suffix.
        ranks = [_count_shared_parts(list_image_names(record)[0], image) for record in self._images.get(name, ())]
        if not ranks or ranks.count(max(ranks)) > 1:
            raise InputError(f"{self.files[-1]} lists {len(ranks) or 'no'} images named like {image}. Expected one.")
        record = self._images[name][ranks.index(max(ranks))]
        with wrap_format_errors(self.files[-1], "COCO"):
            size = tuple(int(record.get(side) or 0) for side in ("height", "width"))
            return _normalize_image_id(record["id"]), size if all(size) else None


def _read_document(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Expected detections as COCO JSON.")
    return read_json(path)


def _create_empty_mask(shape: tuple[int, int]) -> dict[str, list[int]]:
    return {"size": list(shape), "counts": [shape[0] * shape[1]]}


@lru_cache(maxsize=16)  # Consecutive records have the same image.
def _normalize_image_id(image_id: Any) -> str | None:
    if image_id is None:
        return None
    name = str(int(image_id) if isinstance(image_id, float) else image_id)
    name = normalize_name(
        get_stem(PureWindowsPath(name)) if get_suffix(PureWindowsPath(name)) in SCORE_SUFFIXES else name
    )
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _count_shared_parts(listed: str, image: Path) -> int:
    listed_path, image = PureWindowsPath(listed), image.absolute()
    is_same_name = normalize_name(listed_path.name) == normalize_name(image.name)
    return count_common_suffix(listed_path.parts[:-1], image.parts[:-1]) + is_same_name


def _compute_box(record: Any, region: Region | None) -> list[float]:
    if region is not None:
        return list(region.box)
    left, top, width, height = map(float, record["bbox"])
    return [left, top, left + width, top + height]


def _decode_region(segmentation: Any, size: tuple[int, ...] | None) -> Region | None:
    if not (segmentation := parse_segmentation(segmentation)):
        return None
    if size is None:
        raise InputError("Polygons need the size of their image. Pass its shape, or an index that lists it.")
    return decode_region(segmentation, size)
