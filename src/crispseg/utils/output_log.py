"""An append-only JSON Lines file that records which files crispseg wrote, by name and digest."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

FORMAT_VERSION = 1
JOURNAL_NAME = ".crispseg-journal.jsonl"
"""The log of a directory run, in the root of its output directory."""
MANIFEST_NAME = ".crispseg-outputs.jsonl"
"""The log of the single files that were written to a directory."""

type LogEntry = Mapping[str, object]


class OutputLog:
    """A log file. Entries are only appended, so a kill loses at most the last line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._directory = path.parent.absolute()

    def get_key(self, output: Path) -> str:
        """Return the name of `output` in the log. It is relative where possible, so that the directory can move."""
        output = output.absolute()
        return (output.relative_to(self._directory) if output.is_relative_to(self._directory) else output).as_posix()

    def create_digest_entry(self, output: Path, digest: str) -> LogEntry:
        """Return the entry that says that crispseg wrote contents with `digest` to `output`."""
        return {"output": self.get_key(output), "digest": digest}

    def contains_entry(self, entry: LogEntry) -> bool:
        """Return whether the file has `entry`, without parsing it."""
        return encode_entries([entry]) in self.read_bytes()

    def read_bytes(self) -> bytes:
        """Return the contents of the file, which need not exist."""
        return self.path.read_bytes() if self.path.is_file() else b""

    def append_entries(self, entries: Iterable[LogEntry]) -> None:
        """Append `entries` in one write."""
        if data := encode_entries(entries):
            self._directory.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(data)


def encode_entries(entries: Iterable[LogEntry]) -> bytes:
    """Return the lines of `entries`. The line break comes first, so that a truncated line cannot corrupt the next."""
    return "".join(f"\n{json.dumps({'version': FORMAT_VERSION, **entry})}" for entry in entries).encode()
