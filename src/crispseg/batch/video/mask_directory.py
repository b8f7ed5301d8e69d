"""A directory with one mask per frame, and the journal from which an interrupted run resumes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crispseg.batch.journal import Journal, TaskRecord, is_up_to_date
from crispseg.batch.output_paths import Task
from crispseg.io.colors import Colors
from crispseg.io.writing import write_mask
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.fingerprint import compute_file_digest, compute_fingerprint
from crispseg.utils.output_guard import create_overwrite_error


class MaskDirectory:
    """Writes the masks of a video. Without `force`, it replaces only unmodified masks of earlier runs.

    `settings_digest` must cover every input file, because a mask depends on the frames around it.
    """

    def __init__(self, directory: Path, paths: Sequence[Path], settings_digest: str, force: bool) -> None:
        self.paths, self._settings_digest, self._force = paths, settings_digest, force
        self._journal = Journal(directory)

    def count_finished_frames(self) -> int:
        """Count the leading frames whose masks are up to date."""
        for index, path in enumerate(self.paths):
            task = Task((), (path,))
            if not is_up_to_date(task, self._journal.get_record(task), self._settings_digest):
                return index
        return len(self.paths)

    def check_replaceable(self, index: int) -> None:
        """Raise `InputError` if the mask of frame `index` exists and may not be replaced."""
        replaceable_digests = self._journal.get_replaceable_digests(Task((), (self.paths[index],)))
        if not self._force and compute_file_digest(self.paths[index]) not in replaceable_digests:
            raise create_overwrite_error(self.paths[index])

    def write_frame(self, index: int, ids: np.ndarray, colors: Colors) -> None:
        task = Task((), (path := self.paths[index],))
        with write_atomically(path, is_durable=False) as temporary:
            write_mask(temporary, ids, colors)
            self.check_replaceable(index)
            # Recording precedes the rename, so that a kill cannot leave an unrecorded output.
            self._journal.add_result(task, {0: compute_file_digest(temporary)}, None)
        self._journal.add_result(task, {}, TaskRecord(self._settings_digest, (compute_fingerprint(path),)))
