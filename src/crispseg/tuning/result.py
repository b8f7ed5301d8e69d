"""The result of a tuning run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, override

from crispseg.crf.model import CRF
from crispseg.evaluation import Evaluation
from crispseg.evaluation.api import BASELINE_ROW, DEFAULT_ROW
from crispseg.utils.atomic_write import write_json

BIASES_ROW = "Biases only"
START_ROW = "Starting CRF"
TUNED_ROW = "Tuned CRF"

_VERDICT_PREFIXES = {BIASES_ROW: "No CRF is needed. ", START_ROW: "Tuning did not improve on its starting point. "}


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The selected settings, and the scores of all candidates on the held-out images."""

    best: str
    """The row of `evaluation` that was selected, using only the tuning images."""
    candidates: Mapping[str, CRF]
    """The settings of each row, except for the default, which are selected for each image."""
    evaluation: Evaluation
    tuned_on: tuple[str, ...]
    trials: int
    seconds: float
    is_holdout_independent: bool
    """False if the held-out images share groups with the tuning images, as the frames of a single video do."""
    explored: frozenset[CRF]
    """The settings of every candidate and of every trial, including those of earlier runs."""

    @property
    def crf(self) -> CRF:
        """The selected settings. They have no terms if no CRF is best."""
        return self.candidates[self.best]

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        evaluation = self.evaluation
        verdict = _VERDICT_PREFIXES.get(self.best, "") + evaluation.verdict
        if self.best == BASELINE_ROW:
            baseline, tuned = (
                evaluation.rows[name].format_metric(evaluation.metric) for name in (BASELINE_ROW, TUNED_ROW)
            )
            verdict = (
                "No CRF is best on the tuning images. On the held-out images, "
                f"{evaluation.format_title(evaluation.metric)} is {baseline} without one, and {tuned} with the tuned "
                f"one. {evaluation.describe_missed_cases()}"
            ).rstrip()
        if not self.is_holdout_independent:
            verdict += " The held-out images are related to the tuning images, so a gain may not transfer to new data."
        return verdict

    @property
    def remarks(self) -> list[str]:
        """The contribution of the biases, the comparison with the default, and the size of the search."""
        evaluation, is_distance = self.evaluation, self.evaluation.metric.is_distance
        unit = "" if is_distance else " points"
        gain, bias_change = evaluation.difference(self.best).value, evaluation.difference(BIASES_ROW)
        is_partial_gain = (gain < 0) == is_distance and gain != 0 and 0 < bias_change.value / gain < 1
        contribution = f", which is {bias_change.value / gain:.0%} of the gain" if is_partial_gain else ""
        margin = evaluation.difference(self.best, to=DEFAULT_ROW)
        is_default_sufficient = self.best != BASELINE_ROW and (margin.value >= 0 if is_distance else margin.value <= 0)
        advice = " The default does as well, and needs no settings file." if is_default_sufficient else ""
        return [
            f"Class biases alone, with no CRF, give {bias_change.format_change()}{unit}{contribution}.",
            f"Against the default CRF, these settings give {margin}{unit}.{advice}",
            f"Tuned and selected on {len(self.tuned_on):,} images, with {self.trials:,} trials in "
            f"{self.seconds:.0f} s. Every figure here comes from {len(evaluation.names):,} other images.",
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the evaluation's JSON-serializable data, with the verdict, the candidates and the search's size."""
        search = {
            "best": self.best,
            "candidates": {name: crf.to_dict() for name, crf in self.candidates.items()},
            "tuned_on": list(self.tuned_on),
            "trials": self.trials,
            "seconds": self.seconds,
        }
        return self.evaluation.to_dict() | {"verdict": self.verdict, "tuning": search}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict` as JSON. To write only the settings, use `crf.save`."""
        write_json(path, self.to_dict())

    @override
    def __repr__(self) -> str:
        return f"<Tuning: {self.verdict}>"
