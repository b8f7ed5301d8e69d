"""The trials of a search, stored in a JSON file so that the search can be resumed."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from crispseg.crf.model import CRF
from crispseg.utils.atomic_write import write_json
from crispseg.utils.errors import InputError

FORMAT = "crispseg-study"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trial:
    """One point of the search space. The field names are keys in the study file."""

    point: dict[str, float]
    figures: list[float]
    """The objective after each stage of the tuning set."""
    complete: bool
    """False if the trial was pruned."""


@dataclass
class Study:
    """One search. A file holds one study for each fingerprint, so a search on other data replaces none."""

    fingerprint: str
    start: CRF | None
    """The settings that the trials' points refer to. None in the studies of version 0.2."""
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def best_trial(self) -> Trial | None:
        return max(
            (trial for trial in self.trials if trial.complete), key=lambda trial: trial.figures[-1], default=None
        )

    def save(self, path: Path | None) -> None:
        if path is not None:
            entry: dict[str, Any] = {"seconds": self.seconds, "trials": [asdict(trial) for trial in self.trials]}
            if self.start is not None:
                entry["start"] = self.start.to_dict()
            entries = _read_entries(path) | {self.fingerprint: entry}
            write_json(path, {"format": FORMAT, "version": FORMAT_VERSION, "studies": entries})


def read_studies(path: Path | None) -> dict[str, Study]:
    """Return the studies in a file by fingerprint. Any other file raises, so that it is not overwritten."""
    entries = {} if path is None else _read_entries(path)
    try:
        return {
            fingerprint: Study(
                fingerprint,
                CRF.from_dict(entry["start"]) if "start" in entry else None,
                [Trial(**trial) for trial in entry["trials"]],
                float(entry["seconds"]),
            )
            for fingerprint, entry in entries.items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The study file {path} is damaged ({error}). Delete it to start a new search.") from error


def _read_entries(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
        entries, version = dict(contents["studies"]), int(contents["version"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} exists and is not a study. Pass another path as study=.", parameter="study"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has study format {version}, but at most {FORMAT_VERSION} is supported. Upgrade crispseg."
        )
    return entries
