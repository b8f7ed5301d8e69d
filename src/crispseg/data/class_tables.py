"""Finding and reading class tables: files that list the name of each class, with its mask value or color."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, override

from crispseg.core.limits import MAX_LABELS, check_limit
from crispseg.data.class_rows import CLASS_LIST_KEYS, ClassRow, parse_document_rows, parse_text_rows
from crispseg.io.filenames import IMAGE_SUFFIXES
from crispseg.io.text import read_json, read_text, read_yaml, wrap_format_errors
from crispseg.utils.errors import InputError

MAX_TABLE_BYTES = 1 << 24

_TABLE_NAME_PATTERN = re.compile(
    r"(.*[_ .-])?(class(es)?|labels?|categor(y|ies)|colou?rs?|palette|legend|id2label)"
    r"[_ -]?(names?|dict|map(ping)?|list|table|ids?|index|colou?rs?|rgb)?(_seg)?\.(txt|csv|tsv|json|ya?ml)"
    r"|.*\.(names|ya?ml)|dataset\.json|objectInfo150\.(txt|csv)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ClassTable:
    """The classes in their listed order, and the file that lists them."""

    rows: tuple[ClassRow, ...]
    path: Path | None = None
    has_model_indices: bool = False
    """Whether the rows' values are a model's output indices (`id2label`), which need not be the mask values."""
    reduces_labels: bool = False
    """Whether the classes are known to be stored from 1 in masks, with 0 for unlabeled pixels."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise InputError(f"{self} lists no class. Expected one class per line, such as `1,road`.")
        check_limit(len(self.rows), MAX_LABELS, f"classes in {self}", "Merge the rare ones.")
        without_value = [row.name for row in self.rows if row.value is None and not row.is_ignore]
        if without_value and any(row.value is not None and not row.is_ignore for row in self.rows):
            raise InputError(
                f"{self} gives some classes a mask value, but not {without_value[0]!r}. Give one for each."
            )
        without_color = [row.name for row in self.rows if row.color is None and row.value is None and not row.is_ignore]
        if without_color and self.path and self.path.suffix.lower() == ".csv" and any(row.color for row in self.rows):
            raise InputError(f"{self} gives some classes a color, but not {without_color[0]!r}. Give one for each.")
        for value, row_count in Counter(row.value for row in set(self.rows) if row.value is not None).items():
            if row_count > 1 and not all(row.is_ignore or row.is_void for row in self.rows if row.value == value):
                raise InputError(f"{self} gives the value {value} to {row_count} classes. Each needs its own.")
        for row in self.rows:
            if not row.name:
                raise InputError(f"{self} has a class without a name. Give each class one.")
            if row.color and not all(0 <= level <= 255 for level in row.color):
                raise InputError(f"{self} gives {row.name!r} the color {row.color}, but channels range from 0 to 255.")

    @property
    def numbered_rows(self) -> list[ClassRow]:
        """The rows that take up an id when ids are assigned by position: all but labelme's `__ignore__`."""
        return [row for row in self.rows if not (row.is_ignore and (row.name.startswith("_") or (row.value or 0) < 0))]

    @override
    def __str__(self) -> str:
        return str(self.path or "The class list")


def load_class_table(classes: str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any]) -> ClassTable:
    """Create a table from a file, comma-separated names, a list of names or a mapping."""
    if not isinstance(classes, str | os.PathLike):
        with wrap_format_errors(Path("classes"), "class table"):
            return ClassTable(tuple(parse_document_rows(classes)))
    if os.path.isfile(classes):  # noqa: PTH113  (accepts strings that are too long to be paths)
        return read_class_table(Path(classes))
    if isinstance(classes, str) and ("," in classes or not re.search(r"[./\\]", classes)):
        return ClassTable(tuple(ClassRow(name.strip()) for name in classes.split(",")))
    raise InputError(
        f"classes= is {str(classes)!r}, which does not exist. Expected a file, or comma-separated names.",
        parameter="classes",
    )


def find_class_tables(files: Iterable[Path], skip: Callable[[Path], bool]) -> list[ClassTable]:
    """Read the class tables among `files`. Tables with colors come first, then those with mask values."""
    tables = []
    for path in files:
        has_table_name = _TABLE_NAME_PATTERN.fullmatch(path.name) and not skip(path)
        if has_table_name and 0 < path.stat().st_size <= MAX_TABLE_BYTES and _is_class_table(path):
            tables.append(read_class_table(path))
    return sorted(tables, key=lambda table: (table.rows[-1].color is None, table.rows[-1].value is None))


def _is_class_table(path: Path) -> bool:
    """Distinguish a class table from similarly named file lists, configurations and annotations."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml") and path.stem.lower() not in CLASS_LIST_KEYS:
        if not re.search(rf"^\W*({'|'.join(CLASS_LIST_KEYS)})\W*:", read_text(path), re.MULTILINE):
            return False
        document = read_yaml(path)
        return isinstance(document, dict) and any(isinstance(document.get(key), list | dict) for key in CLASS_LIST_KEYS)
    if suffix == ".json":
        document = read_json(path)
        if isinstance(document, dict) and path.stem.lower() == "dataset":
            return "labels" in document
        if isinstance(document, dict) and {"shapes", "images"} & document.keys():
            return False
    text = read_text(path).lower()
    return bool(re.search(r"[^\W\de]", text)) and not any(suffix in text for suffix in IMAGE_SUFFIXES)


def read_class_table(path: Path) -> ClassTable:
    """Read a table from text, CSV, JSON or YAML."""
    check_limit(path.stat().st_size, MAX_TABLE_BYTES, f"bytes in the class table {path}", "Is it the right file?")
    reader = {".json": read_json, ".yaml": read_yaml, ".yml": read_yaml}.get(path.suffix.lower())
    with wrap_format_errors(path, "class table"):
        if reader is None:
            return ClassTable(tuple(parse_text_rows(read_text(path))), path)
        document = reader(path)
        rows = parse_document_rows(document)
    if path.stem != "id2label" and not (isinstance(document, dict) and "id2label" in document):
        return ClassTable(tuple(rows), path)
    # Rows with equal names are one class in other tables, but a model has one output for each.
    name_counts = Counter(row.name for row in rows)
    rows = [row if name_counts[row.name] == 1 else replace(row, name=f"{row.name} ({row.value})") for row in rows]
    return ClassTable(tuple(rows), path, has_model_indices=True, reduces_labels=_read_reduce_labels(path.parent))


def _read_reduce_labels(model_directory: Path) -> bool:
    """Read `do_reduce_labels` from the image processor of a Hugging Face model."""
    path = model_directory / "preprocessor_config.json"
    config = read_json(path) if path.is_file() else None
    return isinstance(config, dict) and bool(config.get("do_reduce_labels", config.get("reduce_labels")))
