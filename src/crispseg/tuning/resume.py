"""Recognizing the stored study that a search continues, and the outputs of its earlier runs."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from crispseg.crf.model import CRF
from crispseg.tuning.result import Tuning
from crispseg.tuning.space import SearchSpace
from crispseg.tuning.study import Study, Trial
from crispseg.tuning.tuning_set import TuningSet

_REPLAY_TOLERANCE = 1e-3
"""Allows for the few pixels whose labels differ between CPUs."""


def compute_fingerprint(tuning_set: TuningSet, **request: object) -> str:
    """Return the key of a study: a digest of the data and of the JSON-serializable arguments in `request`."""
    return hashlib.sha256(json.dumps([tuning_set.digest, request], sort_keys=True).encode()).hexdigest()[:32]


def find_study_by_replay(studies: Iterable[Study], tuning_set: TuningSet, space: SearchSpace) -> Study | None:
    """Return the study whose first and best trials give their stored objectives again on `tuning_set` in `space`.

    This identifies the studies of version 0.2. Their keys cannot be recomputed reliably, because they are digests of
    pickles and of internal values.
    """

    def is_reproduced(trial: Trial | None) -> bool:
        if (
            trial is None
            or trial.point.keys() != space.ranges.keys()
            or len(trial.figures) != len(tuning_set.stage_sizes)
        ):
            return False
        objectives = tuning_set.iterate_objectives(space.create_crf(trial.point))
        return all(
            abs(actual - stored) <= _REPLAY_TOLERANCE for actual, stored in zip(objectives, trial.figures, strict=True)
        )

    return next(
        (study for study in studies if is_reproduced(study.best_trial) and is_reproduced(study.trials[0])), None
    )


def is_output_of_study(path: Path, result: Tuning) -> bool:
    """Whether `path` holds settings that the study behind `result` explored, or a tuning result of version 0.2."""
    with suppress(OSError, ValueError):
        text = path.read_text(encoding="utf-8")
        if path.suffix.lower() != ".json":
            return '<section id="settings">' in text and "Made with crispseg 0.2" in text and 'id="images"' not in text
        if isinstance(data := json.loads(text), dict):
            if data.get("format") == "crispseg-evaluation":
                return "tuning" in data and "groups" not in data
            return CRF.from_dict(data) in result.explored
    return False
