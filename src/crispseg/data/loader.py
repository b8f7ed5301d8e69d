"""Opening a data set from its root directory, with format detection."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from crispseg.core.labels import LabelSet
from crispseg.data.class_tables import load_class_table
from crispseg.data.dataset import Dataset
from crispseg.data.formats import cityscapes, coco, coco_panoptic, cvat, directory, labelme, voc, yolo
from crispseg.data.formats.source import DatasetSource
from crispseg.data.mask_alignment import MaskOrientation
from crispseg.io.dicom import is_dicom_directory
from crispseg.io.filenames import get_suffix, split_words
from crispseg.io.mask_decoding.encoding import MaskValues
from crispseg.io.pairing import list_files
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.types import FilePath, ProgressCallback

Format = Literal["auto", "camvid", "cityscapes", "coco", "cvat", "folder", "labelme", "voc", "yolo"]

AnnotationFormat = Literal["auto", "coco", "labelme", "yolo"]
"""The formats whose shapes can be rewritten."""

# In order of precedence: where an export holds both, mask files come before the polygons that they were drawn from.
_READERS = {
    "cityscapes": cityscapes.read_cityscapes,
    "voc": voc.read_voc,
    "panoptic": coco_panoptic.read_panoptic,
    "folder": directory.read_directory,
    "coco": coco.read_coco,
    "labelme": labelme.read_labelme,
    "cvat": cvat.read_cvat,
    "yolo": yolo.read_yolo,
}
_READERS_BY_FORMAT = {"camvid": ("folder",), "coco": ("panoptic", "coco"), "cvat": ("voc", "cvat")}


def open_dataset(
    path: FilePath,
    split: str | None = None,
    protocol: str | int | None = None,
    *,
    format: Format = "auto",
    images: FilePath | None = None,
    masks: FilePath | None = None,
    classes: FilePath | Sequence[str] | Mapping[Any, Any] | None = None,
    mask_values: MaskValues = "auto",
    mask_orientation: MaskOrientation = "auto",
    background: Iterable[str | int] | None = None,
    ignore: Iterable[str | int] = (),
    merge: Mapping[str, Iterable[str | int] | str] | None = None,
    rest: str | None = None,
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Find the images and annotations under `path`, and infer their format and classes.

    Parameters
    ----------
    path : path
        The data set's root directory, one annotation file in it, or a YOLO `data.yaml`.
    split : str, optional
        `train`, `val`, `test` or another split of the data set; join several with `+`. By default, every sample.
    protocol : 11 or 12, optional
        For CamVid: 11 ignores Unlabelled, as is standard, and 12 makes it a class.
    format : str
        Needed only if the directory holds annotations in several formats.
    images, masks : path, optional
        A directory, a file or a glob pattern such as `*_mask.png`, for ambiguous layouts. Relative to `path` or to
        the working directory.
    classes : path, list of names, mapping or "none", optional
        The class table, which may be a Hugging Face `config.json`. By default one is searched for under `path`.
    mask_values : str
        What mask files store: class `ids`, `one-based` ids with 0 for unlabeled pixels, gray `levels`, `colors`, a
        `binary` mask, or the ids of `instances`.
    mask_orientation : "auto", "displayed" or "stored"
        Whether masks were drawn after ("displayed") or before ("stored") the images' EXIF orientation was applied.
        "auto" decides by shape and edge alignment, and raises `InputError` for a sample where neither tells.
    background : classes, optional
        The background classes, by name or id, after merging.
    ignore, merge, rest
        Classes to exclude, groups to merge, and a name for all other classes: see `LabelSet.regroup`.
    progress : callable, optional
        Called with (completed, total) while files are read to infer the classes.
    """
    for name, value, choices in (
        ("format", format, get_args(Format)),
        ("mask_values", mask_values, get_args(MaskValues)),
        ("mask_orientation", mask_orientation, get_args(MaskOrientation)),
    ):
        if value not in choices:
            raise InputError(f"{name}= is {value!r}, but it must be one of: {', '.join(choices)}.", parameter=name)
    source = _create_source(Path(path).expanduser(), images, masks)
    source.mask_values, source.mask_orientation, source.progress = mask_values, mask_orientation, progress
    source.is_format_explicit = format != "auto"
    source.protocol = str(protocol) if protocol is not None else "11" if format == "camvid" else None
    if isinstance(classes, str) and classes.lower() == "none":
        source.use_tables = False
    elif isinstance(classes, str | os.PathLike) and os.path.isfile(source.root / classes):  # noqa: PTH113
        source.table = load_class_table(source.root / classes)
    elif classes is not None:
        source.table = load_class_table(classes)

    dataset = _read_dataset(source, format)
    if source.protocol is not None and dataset.format != "CamVid":
        parameter = "format" if protocol is None else "protocol"
        raise InputError(
            f"{parameter}={protocol or format} is for CamVid, whose masks hold the ids 0 to 11, but this is "
            f"{dataset.description}. Omit it.",
            parameter=parameter,
        )
    ignore = _to_list(ignore)
    if merge or ignore or rest:
        dataset = dataset.regroup(merge, rest=rest, ignore=ignore)
    if background is not None:
        labels = dataset.labels
        ids = map(labels.id_of, _to_list(background))
        dataset = replace(dataset, labels=LabelSet(labels.names, labels.colors, ids, labels.ignore))
    return dataset.split(split) if split else dataset


def open_annotations(
    path: Path,
    format: AnnotationFormat,
    images: FilePath | None,
    select_files: Callable[[Path], list[Path]],
) -> tuple[DatasetSource, Dataset] | None:
    """Open a data set of shapes, or return None if `path` holds none. `select_files` lists the files under its root."""
    if format not in get_args(AnnotationFormat):
        choices = ", ".join(get_args(AnnotationFormat))
        raise InputError(f"format= is {format!r}, but it must be one of: {choices}.", parameter="format")
    source = _create_source(path, images, None, select_files)
    source.is_format_explicit = format != "auto"
    dataset = _read_first_format(source, get_args(AnnotationFormat)[1:] if format == "auto" else [format])
    return None if dataset is None else (source, dataset)


def _to_list(classes: Iterable[str | int] | int) -> list[str | int]:
    return [classes] if isinstance(classes, str | int) else list(classes)


def _create_source(
    path: Path, images: FilePath | None, masks: FilePath | None, select_files: Callable[[Path], list[Path]] = list_files
) -> DatasetSource:
    if not path.exists():
        raise InputError(f"{path} does not exist. Expected the root directory of a labeled data set.")
    root, config_path = path, None
    if not path.is_dir():
        suffix = get_suffix(path)
        if suffix not in (".json", ".xml", ".yaml", ".yml"):
            fix = "Unpack it first." if suffix in (".zip", ".tar", ".gz", ".7z") else "Pass its directory."
            raise InputError(f"{path} is a file, but a data set is a directory of images and annotations. {fix}")
        root = path.parent
        if split_words(root.resolve().name) == ("annotations",):
            root = Path(os.path.normpath(root / ".."))
        if suffix in (".yaml", ".yml"):
            config_path = path
        elif path.name != "dataset.json":
            masks = masks or path.resolve()
    source = DatasetSource(root, select_files(root), config_path=config_path)
    source.images = None if images is None else _select_files(source, images, "images")
    source.masks = None if masks is None else _select_files(source, masks, "masks")
    return source


def _select_files(source: DatasetSource, selection: FilePath, parameter: str) -> list[Path]:
    """Expand a directory, a file or a glob pattern to paths that are spelled as in `source.files`."""
    selected = Path(selection).expanduser()
    for base in (source.root, Path()):
        pattern = os.path.join(glob.escape(str(base)), selected)  # noqa: PTH118
        paths = [str(base / selected)] if (base / selected).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        matches = sorted(map(Path, paths))
        if files := [file for match in matches for file in _expand_path(match)]:
            return [source.respell_path(file) for file in dict.fromkeys(files)]
    if files := [file for file in source.files if not selected.is_absolute() and file.match(str(selected))]:
        return files
    raise InputError(
        f"{parameter}= is {str(selection)!r}, but no file in {source.root} or the working directory matches it.",
        parameter=parameter,
    )


def _expand_path(path: Path) -> list[Path]:
    return list_files(path) if path.is_dir() and not is_dicom_directory(path) else [path]


def _read_first_format(source: DatasetSource, reader_names: Iterable[str]) -> Dataset | None:
    candidates: list[Dataset] = []
    for name in reader_names:
        source.problems, source.notes, source.used_table_paths = [], [], []
        try:
            dataset = _READERS[name](source)
        except CrispsegError:
            if any(candidates):
                continue
            raise
        if dataset is not None:
            candidates.append(dataset)
            # With more unpaired files than samples, a later format may cover more: a few masks among many polygons.
            if len(dataset) > len(dataset.problems):
                break
    if candidates:
        dataset = max(candidates, key=len)
        if not len(dataset):
            example = f" For example, {dataset.problems[0]}" if dataset.problems else ""
            raise InputError(
                f"{source.root} holds {dataset.format} annotations, but none of their images. Move the images there, "
                f"or select their directory with images=.{example}",
                parameter="images",
            )
        return dataset
    return None


def _read_dataset(source: DatasetSource, format: Format) -> Dataset:
    dataset = _read_first_format(source, _READERS if format == "auto" else _READERS_BY_FORMAT.get(format, (format,)))
    if dataset is not None:
        return dataset
    suffix_counts = Counter(get_suffix(path) or "other" for path in source.files).most_common(5)
    contents = ", ".join(f"{count:,} {suffix}" for suffix, count in suffix_counts) or "no"
    expected = "images with labels" if format == "auto" else f"data set in the format {format!r}"
    raise InputError(
        f"Found no {expected} in {source.root}, which holds {contents} files. Expected a directory with images and "
        "masks, such as images/a.jpg and masks/a.png, or an export in the format of COCO, labelme, CVAT or YOLO. "
        "If the masks are elsewhere, select their directory with masks=.",
        parameter="masks",
    )
