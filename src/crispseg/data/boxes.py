"""Ground-truth bounding boxes, from PASCAL VOC annotations or from the connected components of a mask."""

from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
from scipy import ndimage

from crispseg.core.detections import Detections
from crispseg.core.labels import LabelSet
from crispseg.data.dataset import Dataset
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import apply_split_lists, find_split_lists
from crispseg.io.pairing import list_files
from crispseg.io.raster import Raster
from crispseg.io.text import read_text, read_xml, wrap_format_errors

MIN_REGION_AREA = 16
"""Smaller connected components, in pixels, are annotation noise or fragments of occluded objects."""


def read_ground_truth_boxes(dataset: Dataset, index: int) -> Detections:
    """Return the objects of one sample. Boxes of classes that its VOC annotation lacks are computed from its mask."""
    mask = dataset.read_mask(index)
    detections = compute_mask_boxes(mask, len(dataset.labels))
    if dataset.root is not None and (path := find_voc_annotation(dataset.entries[index].image_path)) is not None:
        boxes, names = read_voc_boxes(path)
        # Appending the labels' names prevents an error when none of this image's classes matches a label.
        annotated = Detections(boxes, np.arange(len(names))).match([*names, *dataset.labels.names], dataset.labels)
        unannotated = detections[~np.isin(detections.class_ids, annotated.class_ids)]
        detections = Detections(
            np.vstack([annotated.boxes, unannotated.boxes]), np.append(annotated.class_ids, unannotated.class_ids)
        )
    return detections.with_regions(detections.regions, mask.shape)


def open_box_dataset(root: Path) -> Dataset | None:
    """Open the images under `root` that have a VOC annotation, with filled boxes as masks. Return None if none has."""
    source = DatasetSource(root, list_files(root))
    images = [path for path in source.image_paths if not path.parent.name.lower().startswith("segmentation")]
    files = {image: path for image in images if (path := find_voc_annotation(image))}
    names = sorted({name for path in files.values() for name in read_voc_boxes(path)[1]} - {"background"})
    if not names:
        return None
    labels = LabelSet(["background", *names])
    entries = [
        source.create_shape_entry(image, path, partial(_rasterize_boxes, path, labels), is_displayed=True)
        for image, path in files.items()
    ]
    lists = find_split_lists(source)
    lists = [path for path in lists if path.parent.name == "Main"] or lists
    return source.create_dataset(apply_split_lists(source, entries, lists), labels, "VOC boxes")


def _rasterize_boxes(path: Path, labels: LabelSet, image: Raster) -> np.ndarray:
    mask = np.zeros(image.shape[:2], labels.dtype)
    for (left, top, right, bottom), name in zip(*read_voc_boxes(path), strict=True):
        mask[int(top) : ceil(bottom), int(left) : ceil(right)] = labels.id_of(name)
    return mask


def find_voc_annotation(image: Path) -> Path | None:
    """Find the XML file of `image`: in VOC's `Annotations` directory, or beside the image as labelImg writes it."""
    candidates = (image.parent.parent / "Annotations" / f"{image.stem}.xml", image.with_suffix(".xml"))
    return next((path for path in candidates if path.is_file() and "<annotation" in read_text(path)), None)


def read_voc_boxes(path: Path) -> tuple[np.ndarray, list[str]]:
    """Read (n, 4) boxes and their class names. VOC's coordinates are one-based and inclusive."""
    root = read_xml(path)
    boxes, names = [], []
    with wrap_format_errors(path, "PASCAL VOC"):
        for item in root.findall("object"):
            fields = {part.tag: part.text or "" for part in (*item, *item.findall("bndbox/*"))}
            x_range, y_range = (sorted(float(fields[axis + end]) for end in ("min", "max")) for axis in "xy")
            boxes.append([max(0, x_range[0] - 1), max(0, y_range[0] - 1), x_range[1], y_range[1]])
            if not (name := fields["name"].strip()):
                raise ValueError("an object has an empty name")
            names.append(name)
    return np.array(boxes).reshape(-1, 4), names


def compute_mask_boxes(mask: np.ndarray, label_count: int) -> Detections:
    """Compute the box of each connected component of each class. Touching objects of one class share a box.

    >>> mask = np.full((8, 12), 255)
    >>> mask[1:6, 2:7] = 1
    >>> compute_mask_boxes(mask, 2).boxes
    array([[2., 1., 7., 6.]])
    """
    boxes, class_ids = [], []
    ids = np.where(mask < label_count, mask.astype(np.int32) + 1, 0)
    for label, extent in enumerate(ndimage.find_objects(ids)):
        if extent is None:
            continue
        regions, _ = ndimage.label(ids[extent] == label + 1, np.ones((3, 3)))
        top, left = extent[0].start, extent[1].start
        for (rows, columns), area in zip(ndimage.find_objects(regions), np.bincount(regions.ravel())[1:], strict=True):
            if area >= MIN_REGION_AREA:
                boxes.append([left + columns.start, top + rows.start, left + columns.stop, top + rows.stop])
                class_ids.append(label)
    return Detections(boxes, class_ids)
