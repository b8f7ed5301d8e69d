"""Detecting whether a file has changed. A directory, such as a DICOM series, stands for the files in it."""

import hashlib
import stat
from pathlib import Path
from typing import NamedTuple

EMPTY_DIGESTS = frozenset({"", hashlib.sha256().hexdigest()[:32]})
"""The digests of a missing file and of an empty one."""


class FileFingerprint(NamedTuple):
    """The state of a file. `status` is cheap to compare, and `digest` decides where the status differs."""

    status: str
    digest: str


def read_file_status(path: Path) -> str:
    """Return the size and the timestamps of `path` as one string, or "" if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return ""
    if stat.S_ISDIR(status.st_mode):
        return _hash_strings([read_file_status(file) for file in _list_files(path)])
    # Copying tools restore the modification time, but cannot restore the change time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def compute_file_digest(path: Path) -> str:
    """Return the truncated SHA-256 digest of the contents of `path`, or "" if it does not exist."""
    if path.is_dir():
        return _hash_strings([compute_file_digest(file) for file in _list_files(path)])
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_fingerprint(path: Path) -> FileFingerprint:
    """Return the status and the digest of `path`. Reading the file also loads it into the page cache."""
    return FileFingerprint(read_file_status(path), compute_file_digest(path))


def _list_files(directory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, directory.iterdir()))


def _hash_strings(strings: list[str]) -> str:
    return hashlib.sha256(" ".join(strings).encode()).hexdigest()[:32]
