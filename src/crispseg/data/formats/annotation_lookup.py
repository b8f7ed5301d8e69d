"""Resolving the class names and image names in annotation files, for COCO, labelme and CVAT."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from crispseg.core.class_matching import format_class_names, match_class_names
from crispseg.core.labels import LabelSet
from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.data.dataset import Entry, Problem
from crispseg.data.formats.directory import is_mask_path
from crispseg.data.formats.source import DatasetSource
from crispseg.data.label_mapping import create_label_set
from crispseg.io.filenames import count_common_suffix, get_stem, infer_split, normalize_name
from crispseg.utils.errors import InputError

BOX_ONLY_MESSAGE = "a box but no segmentation. Pixels in such boxes are unlabeled"


def build_label_set(
    source: DatasetSource, declared: Iterable[ClassRow], used: Mapping[str, Path], *, needs_background: bool = True
) -> tuple[LabelSet, dict[str, int]]:
    """Return the labels, and the id of each name in `used`.

    The labels are the background, the `declared` classes, and then the other names in `used`. A class table that the
    caller passed replaces `declared`, and keeps its order. `used` maps each annotated name to a file that has it.
    """
    table = source.table
    if table is not None:
        declared = sorted(table.rows, key=lambda row: row.value or 0)
        source.used_table_paths += [table.path] if table.path else []
    rows_by_name: dict[str, ClassRow] = {}
    for row in declared:
        rows_by_name.setdefault(normalize_name(row.name), row)
    rows = [row for row in rows_by_name.values() if not row.is_excluded]
    background = next((row for row in rows if row.is_background), None)
    if table is None or background is None:
        rows = [row for row in rows if not row.is_background]
        background = background or (ClassRow("background") if needs_background else None)
        rows = [background, *rows] if background else rows

    excluded_names = {name for name, row in rows_by_name.items() if row.is_excluded}
    ignored = {name for name in used if ClassRow(name).is_ignore or normalize_name(name) in excluded_names}
    names = sorted(used.keys() - ignored, key=normalize_name)
    matches = dict(zip(names, match_class_names(names, [row.name for row in rows]), strict=True))
    if background is not None:
        matches |= {name: rows.index(background) for name in names if ClassRow(name).is_background}
    if table is not None:
        _check_unmatched_names(table, rows, matches)
    added: dict[str, int] = {}
    ids = {}
    for name, label in matches.items():
        if label is None and normalize_name(name) not in added:
            if rows_by_name:
                message = f"The class {name!r} is not in the class list, so it is added."
                source.problems.append(Problem(used[name], message))
            added[normalize_name(name)] = len(rows)
            rows.append(ClassRow(name))
        ids[name] = added[normalize_name(name)] if label is None else label
    labels = create_label_set(rows, background=[rows.index(background)] if background else [])
    return labels, ids | dict.fromkeys(ignored, labels.ignore)


def _check_unmatched_names(table: ClassTable, rows: Sequence[ClassRow], matches: Mapping[str, int | None]) -> None:
    """Reject annotated names without a row while rows are unused, because they may be the same classes."""
    unmatched = [name for name, label in matches.items() if label is None]
    matched_labels = set(matches.values())
    unused = [row.name for label, row in enumerate(rows) if label not in matched_labels and not row.is_background]
    if unmatched and unused:
        raise InputError(
            f"The annotations use the classes {format_class_names(unmatched)}, which {table} lacks, and none uses its "
            f"classes {format_class_names(unused)}. Rename the classes that are the same in classes=, and add the "
            "others to it.",
            parameter="classes",
        )


class ImageFinder:
    """Finds the images that annotation files name, which may have been moved or converted after annotation."""

    def __init__(self, source: DatasetSource, image_paths: Sequence[Path] | None = None) -> None:
        self.source = source
        self.paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in source.image_paths if image_paths is None else image_paths:
            self.paths_by_stem[normalize_name(get_stem(path))].append(path)

    def find_image(self, name: str, document: Path, split: str | None = None) -> Path | None:
        """Return the image that best matches `name` in the annotation file `document`, or None if none or two do."""
        listed_path = PureWindowsPath(name)
        candidates = self.paths_by_stem.get(normalize_name(get_stem(listed_path)))
        candidates = candidates or self.paths_by_stem.get(normalize_name(listed_path.name), [])
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        def score_candidate(path: Path) -> tuple[int, ...]:
            return (
                path.parts == (*document.parent.parts, *listed_path.parts),
                count_common_suffix(path.parts[:-1], listed_path.parts[:-1]),
                split is not None and infer_split(self.source.get_directories(path)) == split,
                not (is_mask_path(self.source, path) or self.source.is_model_output(path)),
                path.parent == document.parent,
                count_common_suffix(path.parts[:-1], document.parts[:-1]),
                normalize_name(path.name) == normalize_name(listed_path.name),
            )

        ranked = sorted(((score_candidate(path), path) for path in candidates), reverse=True)
        return ranked[0][1] if ranked[0][0] != ranked[1][0] else None

    def report_unannotated(self, entries: Sequence[Entry]) -> None:
        """Report images without annotations: each one beside annotated images, and other directories as a whole."""
        used = {entry.image_path for entry in entries}
        annotated_directories = {path.parent for path in used}
        counts_by_directory: Counter[Path] = Counter()
        for path in self.source.image_paths:
            if path in used or self.source.is_model_output(path):
                continue
            if path.parent in annotated_directories:
                self.source.problems.append(Problem(path, "No annotation file lists this image, so it is skipped."))
            elif not is_mask_path(self.source, path):
                counts_by_directory[path.parent] += 1
        for directory, count in counts_by_directory.items():
            message = f"No annotation file lists any of its images ({count:,}), so they are skipped."
            self.source.problems.append(Problem(directory, message))

    def report_missing(self, name: str, document: Path) -> None:
        """Report that `find_image` found no image for `name`."""
        is_ambiguous = len(self.paths_by_stem.get(normalize_name(get_stem(PureWindowsPath(name))), ())) > 1
        cause = "several images have that name" if is_ambiguous else "that image does not exist"
        self.source.problems.append(Problem(document, f"It annotates {name!r}, but {cause}, so it is skipped."))
