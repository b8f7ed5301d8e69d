"""NIfTI through nibabel. Arrays keep the file's (i, j, k) axis order."""

from pathlib import Path
from typing import Any

import numpy as np

from crispseg.io.geometry import Geometry
from crispseg.io.lazy_array import LazyArray, RawArray
from crispseg.io.npy import write_values
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError, require_extra

with require_extra("medical", "Reading and writing NIfTI"):
    import nibabel
    from nibabel.openers import ImageOpener

_MILLIMETERS = {1: 1e3, 3: 1e-3}
"""The length of a meter and a micrometer, by their codes in the low bits of `xyzt_units`."""


def open_nifti(path: Path) -> Raster:
    """Open a .nii or .nii.gz file. A fourth axis holds modalities, or one score per label."""
    # With the gzip stream kept open, each slab continues where the previous one ended.
    volume: Any = nibabel.load(path, mmap=False, keep_file_open=path.suffix.lower() == ".gz")
    proxy, shape, header = volume.dataobj, volume.shape, volume.header
    is_scaled = (proxy.slope, proxy.inter) != (1, 0)
    dtype = np.result_type(proxy.dtype, np.float32) if is_scaled else proxy.dtype
    if path.suffix.lower() == ".nii":
        pixels = RawArray(path, shape, proxy.dtype, proxy.offset, "F").to_lazy_array()
        if is_scaled:
            pixels = pixels.map(lambda stored: (stored * np.float64(proxy.slope) + proxy.inter).astype(dtype), dtype)
    else:
        block_shape, storage_order = shape[:2] + (1,) * (len(shape) - 2), tuple(reversed(range(len(shape))))
        pixels = LazyArray(shape, dtype, lambda window: np.array(proxy[window], dtype), block_shape, storage_order)
    for axis in reversed(range(3, len(shape))):
        if shape[axis] == 1:
            pixels = pixels.drop_axis(axis)
    if pixels.ndim > 4:
        raise InputError(f"{path} has the shape {shape}. Expected three spatial axes and at most one channel axis.")
    unit = _MILLIMETERS.get(int(header["xyzt_units"]) & 7, 1.0)
    return Raster(
        path,
        "nifti",
        pixels,
        3 if pixels.ndim == 4 else None,
        spacing=tuple(abs(float(step)) or 1.0 for step in header.get_zooms()[:3]),
        geometry=Geometry(volume.affine, "patient", unit=unit)
        if header["sform_code"] or header["qform_code"]
        else None,
        header=header,
    )


def write_nifti(
    path: Path,
    values: LazyArray,
    rank: int,
    source_header: Any,
    geometry: Geometry | None,
    spacing: tuple[float, ...] | None,
) -> None:
    """Write (i, j, k) ids or (i, j, k, L) probabilities one slab at a time. `rank` counts the spatial axes.

    The first of the last three arguments that is not None gives the position.
    """
    has_planes = values.ndim > rank
    shape = (*values.shape[:rank], *(1,) * (3 - rank), values.shape[-1]) if has_planes else values.shape
    header: Any = nibabel.Nifti1Header() if source_header is None else type(source_header)()
    header.set_data_shape(shape)
    header.set_data_dtype(values.dtype)
    header.set_intent("none" if has_planes else "label")
    if source_header is not None:
        # Only the geometry is copied: the image's scaling, display window and description do not apply to a mask.
        for field in source_header:
            if field.startswith(("quatern_", "qoffset_", "srow_", "qform_", "sform_", "xyzt_")):
                header[field] = source_header[field]
        header["pixdim"][:4] = source_header["pixdim"][:4]
    elif geometry is not None:
        header.set_qform(geometry.affine, "scanner")
        header.set_sform(geometry.affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        header.set_zooms((*(spacing or ()), 1, 1, 1, 1)[: len(shape)])
    with ImageOpener(str(path), "wb") as file:
        header.write_to(file)
        file.write(bytes(header.get_data_offset() - file.tell()))
        stream: Any = file.fobj
        write_values(stream, values.transpose(range(values.ndim)[::-1]))
