"""The files beside a raster that hold part of its data or metadata."""

import os
import re
from importlib import import_module
from pathlib import Path

from crispseg.utils.errors import MissingExtraError

_DATA_FILE = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
_POSITION_ELEMENTS = re.compile(rb"<(GeoTransform|GCPList|SRS)\b|domain=\"RPC\"")
_VALUE_ELEMENTS = re.compile(rb"<(NoDataValue|Scale|Offset)\b|NODATA_VALUES")
_GDAL_ELEMENTS = re.compile(_POSITION_ELEMENTS.pattern + b"|" + _VALUE_ELEMENTS.pattern)


def list_sidecar_files(path: Path) -> list[Path]:
    """List the existing files besides `path` that affect how it is read. No pixels are read."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file())
    if suffix in (".mhd", ".nhdr"):
        candidates = [path.parent / name for name in _DATA_FILE.findall(path.read_text("utf-8", "replace"))]
    elif suffix == ".npz":
        candidates = [path.with_suffix(".pkl"), path.with_name("plans.json")]
    else:
        return list_gdal_sidecars(path)
    return [candidate for candidate in candidates if candidate.is_file()]


def list_gdal_sidecars(path: Path) -> list[Path]:
    """List the world files, mask files and .aux.xml files that give GDAL georeferencing, nodata or a scale."""
    # Every image that is opened pays for these checks, and string operations are much faster than Path's.
    name, extension = str(path), path.suffix[1:].lower()
    stem = name.removesuffix(path.suffix)
    world_suffixes = [f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld", *[".j2w"] * (extension == "jp2")]
    candidates = [stem + world_suffix for world_suffix in (*world_suffixes, world_suffixes[0].upper())]
    sidecars = [Path(each) for each in (*candidates, f"{name}.msk", f"{name}.aux.xml") if os.access(each, os.R_OK)]
    # GIS programs write a .aux.xml with statistics beside every file that they open.
    return [sidecar for sidecar in sidecars if sidecar.suffix != ".xml" or _GDAL_ELEMENTS.search(sidecar.read_bytes())]


def find_world_file(path: Path) -> Path | None:
    """Return the world file of an image, if it is the only sidecar with georeferencing."""
    sidecars = list_gdal_sidecars(path)
    return sidecars[0] if len(sidecars) == 1 and sidecars[0].suffix not in (".xml", ".msk") else None


def has_value_sidecar(path: Path) -> bool:
    """Whether a sidecar declares nodata or a scale, as opposed to only a position."""
    metadata_name = f"{path}.aux.xml"
    if os.access(metadata_name, os.R_OK) and _VALUE_ELEMENTS.search(Path(metadata_name).read_bytes()):
        return True
    return os.access(f"{path}.msk", os.R_OK)


def is_gdal_available() -> bool:
    """Whether the [geo] extra is installed."""
    try:
        import_module("crispseg.io.geotiff")
    except MissingExtraError:
        return False
    return True


def read_unparsed_position(path: Path) -> bytes | None:
    """Return bytes that identify the position of a georeferenced file, if it must and can be read without GDAL."""
    if has_value_sidecar(path) or is_gdal_available():
        return None
    return b"".join(sidecar.read_bytes() for sidecar in list_gdal_sidecars(path)) or os.fsencode(path)


def is_georeferenced_bitmap(path: Path) -> bool:
    """Whether a PNG, JPEG or similar file has GDAL sidecars, or is a JPEG 2000 file with a GeoJP2 or GMLJP2 box."""
    if path.suffix.lower() == ".jp2" and path.is_file():
        with path.open("rb") as file:
            while len(header := file.read(8)) == 8:
                size, box_type, start = int.from_bytes(header[:4]), header[4:], file.tell() - 8
                size = int.from_bytes(file.read(8)) if size == 1 else size
                if box_type in (b"uuid", b"asoc") and re.search(rb"\xb1\x4b\xf8\xbd|gml\.data", file.read(16)):
                    return True
                if size < 8:  # The last box extends to the end of the file.
                    break
                file.seek(start + size)
    return bool(list_gdal_sidecars(path))
