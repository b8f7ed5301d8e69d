"""Reading the text, JSON, YAML and XML files of a data set."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml
from charset_normalizer import from_bytes

from crispseg.utils.errors import CrispsegError, InputError


class _StringLoader(yaml.BaseLoader):
    """A YAML loader whose scalars are strings or None, so that a class named `no` or `007` keeps its name."""


_NULL_TAG = "tag:yaml.org,2002:null"
_StringLoader.add_implicit_resolver(_NULL_TAG, re.compile(r"(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_StringLoader.add_constructor(_NULL_TAG, lambda _loader, _node: None)


def read_text(path: Path, *, normalize: bool = True) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text with LF line endings, in the Unicode form NFC if `normalize` is set."""
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.")
    return (
        (unicodedata.normalize("NFC", str(text)) if normalize else str(text)).replace("\r\n", "\n").replace("\r", "\n")
    )


def read_json(path: Path, *, normalize: bool = True) -> Any:
    """Parse a JSON file."""
    try:
        return json.loads(read_text(path, normalize=normalize))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Export it again.") from error


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. Every scalar other than null is a string."""
    try:
        return yaml.load(read_text(path), _StringLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def read_xml(path: Path) -> ElementTree.Element:
    """Parse an XML file, and return its root element."""
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}. Export it again.") from error


@contextmanager
def wrap_format_errors(path: Path, format_name: str, context: str = "") -> Iterator[None]:
    """Convert the exceptions from traversing a malformed document into an `InputError` that names `path`."""
    try:
        yield
    except CrispsegError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} does not follow the {format_name} format{context}: {cause}.") from error
