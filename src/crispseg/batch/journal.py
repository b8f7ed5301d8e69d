"""The journal of a directory run: which tasks are finished, from which inputs, and which files they wrote."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from crispseg.batch.output_paths import Task
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.fingerprint import EMPTY_DIGESTS, FileFingerprint, read_file_status
from crispseg.utils.output_log import FORMAT_VERSION, JOURNAL_NAME, LogEntry, OutputLog, encode_entries

_DIGEST_SALT = "0.2.0"
"""Part of every stored settings digest. Changing it marks all finished tasks as unfinished."""


class TaskRecord(NamedTuple):
    """A finished task. The field names are keys of the journal."""

    settings: str
    """The digest of the settings, or "" once a run with other settings has started."""
    stamps: tuple[FileFingerprint, ...]
    """The fingerprints of the inputs, followed by those of the outputs."""


def compute_settings_digest(settings: Mapping[str, object]) -> str:
    """Return the digest of `settings`. It is the same in every release, so that a run resumes after an upgrade."""
    return hashlib.sha256(json.dumps([_DIGEST_SALT, settings], sort_keys=True, default=str).encode()).hexdigest()[:32]


def is_up_to_date(task: Task, record: TaskRecord | None, settings_digest: str) -> bool:
    """Return whether `task` is finished with these settings and no file's status has changed. Reads no contents."""
    if record is None or record.settings != settings_digest:
        return False
    return [fingerprint.status for fingerprint in record.stamps] == list(
        map(read_file_status, (*task.inputs, *task.outputs))
    )


class Journal:
    """The state of an output directory, read once from its log and then kept in step with it.

    An entry has the key of an output and nothing else (a claim), a "digest" (what was written to it), or the fields
    of the `TaskRecord` whose first output it is.
    """

    def __init__(self, directory: Path) -> None:
        self._log = OutputLog(directory / JOURNAL_NAME)
        self._digests: dict[str, str] = {}
        """By claimed output, the digest of what was last written to it, or ""."""
        self._records: dict[str, TaskRecord] = {}
        lines = self._log.read_bytes().splitlines()
        for line in lines:
            self._load_line(line)
        if len(lines) > 8 * len(self._digests) + 1000:
            self._compact_log()

    def is_claimed(self, output: Path) -> bool:
        """Return whether any run has had `output` among its outputs."""
        return self._log.get_key(output) in self._digests

    def reserve_outputs(self, outputs: Iterable[Path]) -> None:
        """Record that this run may write `outputs`."""
        keys = [key for key in map(self._log.get_key, outputs) if key not in self._digests]
        self._digests.update(dict.fromkeys(keys, ""))
        self._log.append_entries({"output": key} for key in keys)

    def get_record(self, task: Task) -> TaskRecord | None:
        """Return the record of the last completion of `task`, if any."""
        return self._records.get(self._log.get_key(task.outputs[0]))

    def get_replaceable_digests(self, task: Task) -> frozenset[str]:
        """Return the digests that the outputs of `task` may have if no one else has written to them."""
        record = self.get_record(task)
        written_digests = (self._digests.get(self._log.get_key(path), "") for path in task.outputs)
        return EMPTY_DIGESTS.union(
            written_digests, (fingerprint.digest for fingerprint in (record.stamps if record else ()))
        )

    def invalidate_records(self, tasks: Iterable[Task]) -> None:
        """Mark `tasks` as unfinished before their outputs are replaced, and keep their fingerprints."""
        self._log.append_entries(
            self._set_record(task, record._replace(settings=""))
            for task in tasks
            if (record := self.get_record(task)) and record.settings
        )

    def add_result(self, task: Task, written_digests: Mapping[int, str], record: TaskRecord | None) -> None:
        """Record the digests of the outputs that were written, by index, and the completion of `task`, if any."""
        entries = [
            self._log.create_digest_entry(task.outputs[index], digest) for index, digest in written_digests.items()
        ]
        self._digests.update(
            (self._log.get_key(task.outputs[index]), digest) for index, digest in written_digests.items()
        )
        self._log.append_entries(entries if record is None else [*entries, self._set_record(task, record)])

    def _set_record(self, task: Task, record: TaskRecord) -> LogEntry:
        key = self._log.get_key(task.outputs[0])
        self._records[key] = record
        return {"output": key, **record._asdict()}

    def _load_line(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
            version, key = entry["version"], entry["output"]
        except (ValueError, KeyError, TypeError):
            return  # A kill truncated the line.
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self._log.path} was written by a newer crispseg: its format version is {version}, and at most "
                f"{FORMAT_VERSION} is supported. Upgrade crispseg, or choose another output directory."
            )
        self._digests[key] = entry.get("digest", self._digests.get(key, ""))
        if "stamps" in entry:
            self._records[key] = TaskRecord(entry["settings"], tuple(map(FileFingerprint._make, entry["stamps"])))

    def _compact_log(self) -> None:
        entries: list[LogEntry] = [{"output": key, "digest": digest} for key, digest in self._digests.items()]
        entries += ({"output": key, **record._asdict()} for key, record in self._records.items())
        with write_atomically(self._log.path) as temporary:
            temporary.write_bytes(encode_entries(entries))
