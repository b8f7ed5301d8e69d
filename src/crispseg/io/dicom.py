"""Detection of DICOM files and series. SimpleITK is imported only for directories that hold DICOM files."""

from pathlib import Path

SIGNATURE_SIZE = 132
"""A preamble of 128 bytes, then "DICM"."""
_SAMPLED_FILE_COUNT = 8


def has_dicom_signature(path: Path, signature: bytes) -> bool:
    """Whether a file that begins with `signature` is DICOM. A file without the preamble must be named .dcm."""
    return signature[SIGNATURE_SIZE - 4 : SIGNATURE_SIZE] == b"DICM" or path.suffix.lower() == ".dcm"


def is_dicom_file(path: Path) -> bool:
    """Apply `has_dicom_signature` to a file, which need not exist."""
    try:
        with path.open("rb") as file:
            return has_dicom_signature(path, file.read(SIGNATURE_SIZE))
    except OSError:
        return has_dicom_signature(path, b"")


def is_dicom_directory(path: Path) -> bool:
    """Whether a directory holds the slices of a volume, as opposed to separate images.

    It does if two of its first files are DICOM slices with a position and the same series UID. So a directory of
    radiographs, which are one series each, holds separate images.
    """
    if not path.is_dir():
        return False
    candidates = sorted(file for file in path.iterdir() if _may_be_slice(file))[:_SAMPLED_FILE_COUNT]
    slices = [file for file in candidates if file.is_file() and is_dicom_file(file)]
    if len(slices) < 2:
        return False
    from crispseg.io.itk import read_series_uid

    series_uids = [uid for uid in map(read_series_uid, slices) if uid]
    return len(set(series_uids)) < len(series_uids)


def _may_be_slice(path: Path) -> bool:
    """Slices are named .dcm or .ima, by their UID, or without a suffix."""
    suffix = path.suffix.lower()
    return not path.name.startswith(".") and (suffix in ("", ".dcm", ".dicom", ".ima", ".img") or suffix[1:].isdigit())
