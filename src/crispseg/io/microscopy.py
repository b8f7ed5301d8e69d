"""The pixel size in ImageJ and OME-TIFF metadata."""

import tifffile

_MICROMETERS = {
    **dict.fromkeys(("µm", "μm", "um", "\\u00b5m", "micron", "microns", "micrometer", "micrometers"), 1.0),
    **{"pm": 1e-6, "å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "meter": 1e6, "in": 25400.0, "inch": 25400.0},
}

type _Length = tuple[float | None, str]


def read_calibration(file: tifffile.TiffFile, spatial_axes: str) -> tuple[tuple[float, ...] | None, float | None]:
    """Return the spacing along `spatial_axes` in pixel widths, and the pixel width in micrometers.

    Either is None if the file does not declare it. Square pixels of a 2-D image have no spacing.
    """
    if spatial_axes not in ("YX", "ZYX", "IYX") or not (file.is_ome or file.is_imagej):
        return None, None
    lengths = (_read_ome_lengths(file) if file.is_ome else _read_imagej_lengths(file))[-len(spatial_axes) :]
    lengths = [(abs(float(size or 0)), unit.lower()) for size, unit in lengths]
    width, width_unit = lengths[-1]
    if not width:
        return None, None
    width_factor = _MICROMETERS.get(width_unit)
    spacing = []
    for size, unit in lengths:
        factor = _MICROMETERS.get(unit)
        if size and unit == width_unit:
            spacing.append(size / width)
        else:
            spacing.append(size * factor / (width * width_factor) if size and factor and width_factor else 1.0)
    return None if spacing == [1, 1] else tuple(spacing), width_factor and width * width_factor


def _read_ome_lengths(file: tifffile.TiffFile) -> list[_Length]:
    images = tifffile.xml2dict(file.ome_metadata or "")["OME"].get("Image", {})
    pixels = (images[0] if isinstance(images, list) else images).get("Pixels", {})
    return [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "ZYX"]


def _read_imagej_lengths(file: tifffile.TiffFile) -> list[_Length]:
    metadata = file.imagej_metadata or {}
    x_resolution, y_resolution = file.pages.first.resolution
    unit = str(metadata.get("unit", ""))
    # ImageJ omits the z step of a calibrated stack if it is 1.
    z_step = metadata.get("spacing", 1.0 if unit else None)
    return [
        (z_step, str(metadata.get("zunit", unit))),
        (y_resolution and 1 / y_resolution, str(metadata.get("yunit", unit))),
        (x_resolution and 1 / x_resolution, unit),
    ]
