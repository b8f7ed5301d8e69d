"""Temporary files beside the outputs: creating locked scratch directories, and removing what killed runs left."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from crispseg.utils.atomic_write import compute_name_digest
from crispseg.utils.fingerprint import read_file_status

_LOCK_NAME = "lock"
_DATA_PREFIX = "values"
_PARTIAL_FILE = re.compile(r"\.partial-(?:(?P<name_digest>[0-9a-f]{16})-.+|[0-9a-f]+(?:[.-].+)?)")


@contextmanager
def create_scratch_directory(parent: Path | None) -> Iterator[Iterator[Path]]:
    """Yield an endless iterator of unused paths in a temporary directory, which is locked until it is removed.

    The directory is created in `parent`, or in the system's temporary directory if that is None.
    """
    from filelock import FileLock

    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    # Another run may remove the directory between the release of the lock and the cleanup.
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=parent, ignore_cleanup_errors=True) as directory,
        FileLock(Path(directory, _LOCK_NAME)),
    ):
        yield (Path(directory, f"{_DATA_PREFIX}-{index}") for index in count())


@contextmanager
def clean_partial_files(outputs: Iterable[Path]) -> Iterator[None]:
    """Remove the temporary files that killed runs left beside `outputs`, and keep those of live runs.

    Unlocked scratch directories are removed on entry. A partial file is removed on exit if it has not changed since
    entry, unless its name shows that it belongs to another output.
    """
    outputs_by_directory: dict[Path, list[Path]] = {}
    for output in outputs:
        outputs_by_directory.setdefault(output.parent, []).append(output)
    statuses = {}
    for directory, siblings in outputs_by_directory.items():
        paths = [path for path in directory.glob(".partial-*") if not path.is_symlink()]
        name_digests = {None, *map(compute_name_digest, siblings)} if paths else set()
        for path in paths:
            if path.is_dir():
                _remove_unlocked_scratch(path)
            elif (match := _PARTIAL_FILE.fullmatch(path.name)) and match["name_digest"] in name_digests:
                statuses[path] = read_file_status(path)
    yield
    for path, status in statuses.items():
        if read_file_status(path) == status:
            with suppress(OSError):  # It may belong to another user.
                path.unlink()


def _remove_unlocked_scratch(directory: Path) -> None:
    from filelock import FileLock

    with suppress(OSError):  # This includes filelock's Timeout: the run is alive.
        # A run takes the lock before it creates data, so a directory without data may be about to be locked.
        names = {path.name for path in directory.iterdir()} - {_LOCK_NAME}
        if names and all(name.startswith(_DATA_PREFIX) for name in names):
            FileLock(directory / _LOCK_NAME).acquire(blocking=False).lock.release()
            shutil.rmtree(directory)
