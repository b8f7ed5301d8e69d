"""Parsing the rows of a class table from delimited text or from a JSON or YAML document."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from crispseg.core.labels import Color
from crispseg.io.filenames import normalize_name, split_words

_NAME_COLUMNS = ("name", "names", "classname", "labelname", "title", "class", "classes", "label", "labels", "category")
_VALUE_COLUMNS = ("pixelvalue", "value", "pixel", "gray", "grey", "id", "classid", "labelid", "index", "idx", "code")
_COLOR_COLUMNS = ("color", "colour", "rgb", "hex", "colorrgb", "rgbcolor", "hexcolor")
_CHANNEL_COLUMNS = (("r", "red"), ("g", "green"), ("b", "blue"))
CLASS_LIST_KEYS = ("names", "id2label", "labels", "classes", "categories")
_INTEGER = re.compile(r"[+-]?\d{1,10}([.,]0+)?|\d(\.\d+)?[eE]\+0\d")
_HEX = re.compile(r"#([0-9a-f]{2})([0-9a-f]{2})([0-9a-f]{2})", re.IGNORECASE)
_CVAT_ROW = re.compile(r"([^:]*):([^:]*):[^:]*:[^:]*")
# A comment, Excel's delimiter hint or a Markdown fence. Hex colors and spreadsheet errors also start with #.
_COMMENT = re.compile(r'"?(#(?![0-9a-fA-F]{6}\b|[A-Z/0]+[!?]|N/A)|sep=|```)')


@dataclass(frozen=True)
class ClassRow:
    """One class, with its mask value and color if the table specifies them."""

    name: str
    value: int | None = None
    color: Color | None = None

    @property
    def is_background(self) -> bool:
        return "".join(split_words(self.name)) in ("background", "bg", "backgrounds")

    @property
    def is_ignore(self) -> bool:
        return split_words(self.name) in (("ignore",), ("ignored",)) or (self.value is not None and self.value < 0)

    @property
    def is_excluded(self) -> bool:
        """Whether the row is no class: it is named "ignore", or it names the conventional ignore index."""
        is_marker = self.value in (255, 65535) and (self.is_void or self.name.casefold() in ("border", "none"))
        return self.is_ignore or is_marker

    @property
    def is_void(self) -> bool:
        """Whether the name means "no class", which is the background in some data sets and ignored in others."""
        return "".join(split_words(self.name)) in ("void", "unlabeled", "unlabelled", "unknown", "undefined", "nodata")


def format_class_name(name: object, class_id: int) -> str:
    """Return `name` without extra whitespace, or "class N" if it is null or empty.

    >>> format_class_name(" road ", 1), format_class_name(None, 2)
    ('road', 'class 2')
    """
    return ("" if name is None else str(name).strip()) or f"class {class_id}"


def parse_document_rows(document: Any) -> list[ClassRow]:
    """Parse a list or a mapping of classes, which may be nested under one of `CLASS_LIST_KEYS`."""
    if isinstance(document, Mapping):
        if "regions_class_order" in document:
            return _parse_regions(document["labels"])
        for key in CLASS_LIST_KEYS:
            if isinstance(document.get(key), list | dict):
                return parse_document_rows(document[key])
        rows = [_parse_mapping_item(key, item) for key, item in document.items()]
        return _fill_missing_names(sorted(rows, key=lambda row: row.value or 0))
    if document is None or isinstance(document, str):
        raise ValueError("expected a list or a mapping of classes")
    return _fill_missing_names(
        [_parse_record(item) if isinstance(item, Mapping) else ClassRow(_clean_cell(item)) for item in document]
    )


def _fill_missing_names(rows: list[ClassRow]) -> list[ClassRow]:
    return [
        replace(row, name=format_class_name(row.name, index if row.value is None else row.value))
        for index, row in enumerate(rows)
    ]


def _parse_regions(regions: Mapping[str, Any]) -> list[ClassRow]:
    """Parse nnU-Net's overlapping regions. Each mask value is named after the smallest region that contains it."""
    members = {name: values if isinstance(values, list) else [values] for name, values in regions.items()}
    by_size = sorted(members, key=lambda name: -len(members[name]))
    names = {_parse_integer(value): name for name in by_size for value in members[name]}
    all_names = list(names.values())
    return [
        ClassRow(name if all_names.count(name) == 1 else f"{name} ({value})", value)
        for value, name in sorted(names.items())
    ]


def _parse_mapping_item(key: Any, item: Any) -> ClassRow:
    """Parse one item of a mapping from value to name, or from name to value or color."""
    has_integer_key = _INTEGER.fullmatch(_clean_cell(key))
    if isinstance(item, Mapping):
        return _parse_record({"id" if has_integer_key else "name": key, **item})
    if has_integer_key:
        return ClassRow(_clean_cell(item), _parse_integer(key))
    if _INTEGER.fullmatch(_clean_cell(item)):
        return ClassRow(_clean_cell(key), _parse_integer(item))
    return ClassRow(_clean_cell(key), color=parse_color(item))


def _parse_record(record: Mapping[Any, Any]) -> ClassRow:
    """Parse a row whose cells are keyed by column name."""
    cells = {
        _normalize_column_name(key): cell for key, cell in record.items() if cell is not None and _clean_cell(cell)
    }
    name_cells = [cells[column] for column in _NAME_COLUMNS if column in cells]
    # In `label,name`, `label` holds the value.
    name = next(
        (cell for cell in name_cells if not _INTEGER.fullmatch(_clean_cell(cell))),
        name_cells[0] if name_cells else None,
    )
    values = [cells[column] for column in _VALUE_COLUMNS if column in cells]
    if name is None and not values:
        raise ValueError(f"the row {list(record.values())} has no name")
    values += [cell for cell in name_cells if cell is not name and _INTEGER.fullmatch(_clean_cell(cell))]
    channels = [cells[column] for columns in _CHANNEL_COLUMNS for column in columns if column in cells]
    color_cell = next((cells[column] for column in _COLOR_COLUMNS if column in cells), None)
    color: Any = channels or color_cell
    return ClassRow(
        _clean_cell(name), _parse_integer(values[0]) if values else None, parse_color(color) if color else None
    )


def parse_text_rows(text: str) -> list[ClassRow]:
    """Parse CVAT's label map, delimited text with or without a header, or one name per line."""
    lines = [line.strip(" \xa0") for line in text.splitlines() if line.strip(' \xa0\t,;"')]
    lines = [line for line in lines if not _COMMENT.match(line)]
    cvat = [match for line in lines if (match := _CVAT_ROW.fullmatch(line))]
    if 2 * len(cvat) > len(lines) or (lines and all(line.endswith("::") for line in lines)):
        # Only a title may be skipped. Skipping a damaged row would shift the ids of all others.
        for line in lines[not lines[0].endswith("::") :]:
            if not _CVAT_ROW.fullmatch(line):
                raise ValueError(f"expected a line such as road:128,64,128:: but got {line!r}")
        rows = [ClassRow(_clean_cell(row[1]), color=parse_color(row[2]) if row[2].strip() else None) for row in cvat]
        return _fill_missing_names(rows)

    for delimiter in "\t;,| ":
        table = list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True))
        for start, cells in enumerate(table):
            if _is_header(cells):
                columns = [_normalize_column_name(cell) for cell in cells]
                body = [row for row in table[start + 1 :] if list(map(_normalize_column_name, row)) != columns]
                return _fill_missing_names([_parse_record(_create_record(columns, row, delimiter)) for row in body])

    rows = [_parse_line(line) for line in lines]
    rows_with_code = [row for row in rows if row.value is not None or row.color is not None]
    # "class 1" and "class 2" are names, and so is one "route 66" among others.
    delimited = any(row.color for row in rows_with_code) or all(re.search(r"[,;:=|\t]", line) for line in lines[1:])
    if len(rows_with_code) > max(len(rows) / 2, 1) and (
        delimited or len({row.name for row in rows_with_code}) == len(rows_with_code)
    ):
        return rows[rows.index(rows_with_code[0]) :]
    if len(lines) == 1:
        return rows_with_code or [ClassRow(_clean_cell(name)) for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    names = [_clean_cell(line.rstrip(",;\t")) for line in lines]
    return [ClassRow(name) for name in names[bool(names) and _normalize_column_name(names[0]) in _NAME_COLUMNS :]]


def _is_header(cells: list[str]) -> bool:
    columns = {_normalize_column_name(cell) for cell in cells}
    known_columns = columns & {*_NAME_COLUMNS, *_VALUE_COLUMNS, *_COLOR_COLUMNS, "r", "g", "b"}
    return len(known_columns) > 1 and not any(map(_INTEGER.fullmatch, cells))


def _create_record(columns: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    """Key `cells` by `columns`. Extra cells belong to an unquoted color, or to a name that contains `delimiter`."""
    while len(cells) > len(columns) and not cells[-1].strip():
        cells = cells[:-1]
    if (extra_count := len(cells) - len(columns)) > 0:
        choices = (*_COLOR_COLUMNS * (extra_count == 2), *_NAME_COLUMNS)
        split_index = next((columns.index(column) for column in choices if column in columns), len(columns) - 1)
        cells = [
            *cells[:split_index],
            delimiter.join(cells[split_index : split_index + extra_count + 1]),
            *cells[split_index + extra_count + 1 :],
        ]
    record = dict(zip(columns, cells, strict=False))
    if not record.keys() & set(_NAME_COLUMNS):
        # The name column may have any header, such as `species`.
        others = [
            column for column in record if column not in (*_VALUE_COLUMNS, *_COLOR_COLUMNS, *chain(*_CHANNEL_COLUMNS))
        ]
        record["name"] = next(
            (record[column] for column in others if not _INTEGER.fullmatch(record[column].strip())), ""
        )
    return record


def _parse_line(line: str) -> ClassRow:
    """Parse a row without a header: a name, with a value, a color or both before or after it."""
    tokens = list(re.finditer(r"[^\s,;:=|()\[\]\"']+", line))
    text = [token for token in tokens if not (_INTEGER.fullmatch(token[0]) or _HEX.fullmatch(token[0]))]
    if not text:
        return ClassRow(_clean_cell(line))
    start, end = text[0].start(), text[-1].end()
    if re.search(r"[,;:=|\t]", line[:start] + line[end:]):
        # Between separators, a number belongs to the name: `3,class 3`.
        start = max(line.rfind(field, 0, start) for field in ",;:=|\t") + 1
        end += len(re.split(r"[,;:=|\t(\[]", line[end:])[0])
    elif start and sum(token.start() > end for token in tokens) in (1, 2):
        end = len(line)
    fields = [token[0] for token in tokens if not start <= token.start() < end]
    numbers = [_parse_integer(field) for field in fields if not _HEX.fullmatch(field)]
    color = next((parse_color(field) for field in fields if _HEX.fullmatch(field)), None)
    if len(numbers) in (3, 4):
        numbers, color = numbers[:-3], parse_color(numbers[-3:])
    if len(numbers) > 1:
        raise ValueError(f"the numbers in {line!r} are ambiguous; add a header such as id,name,r,g,b")
    return ClassRow(_clean_cell(line[start:end]), numbers[0] if numbers else None, color)


def _clean_cell(cell: Any) -> str:
    return "" if cell is None else " ".join(str(cell).split()).strip('"').strip()


def _normalize_column_name(cell: Any) -> str:
    return re.sub(r"[\s_\"-]", "", normalize_name(str(cell)))


def _parse_integer(cell: Any) -> int:
    if not _INTEGER.fullmatch(text := _clean_cell(cell)):
        raise ValueError(f"expected an integer, but got {text!r}")
    return round(float(text.replace(",", ".")))


def parse_color(cell: Any) -> Color:
    """Parse a hex string, a string of three integers or a sequence of them. An alpha value is dropped."""
    if isinstance(cell, str) and (match := _HEX.fullmatch("#" + _clean_cell(cell).removeprefix("#"))):
        return int(match[1], 16), int(match[2], 16), int(match[3], 16)
    levels = (
        re.findall(r"[^\s,;()\[\]]+", _clean_cell(cell).lower().removeprefix("rgb")) if isinstance(cell, str) else cell
    )
    if len(levels) not in (3, 4):
        raise ValueError(f"expected a color such as 128,64,0 or #804000, but got {cell!r}")
    return _parse_integer(levels[0]), _parse_integer(levels[1]), _parse_integer(levels[2])
