"""The runs and the rows of the CRF-FCN comparison on one backbone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.crf_fcn import plan
from benchmarks.crf_fcn.inputs import Split
from benchmarks.crf_fcn.measurements import Method
from benchmarks.crf_fcn.search import search_parameters
from benchmarks.networks.training import LogListener, get_budget, is_finished, train_run
from crispseg import CRF, Contrast, ObjectCues, Segmenter, train_detector
from crispseg.training import TrainConfig


class Study:
    """`fcn_runs` are the stages of the FCN-8s from which the fine-tuning runs start."""

    def __init__(
        self, data: Path, out: Path, fcn_runs: list[TrainConfig], detector_steps: int, fine_tuning_steps: int
    ) -> None:
        self.out, self.fcn_runs, self.start = out, fcn_runs, fcn_runs[-1].out / "last"
        self.runs = {"fpn": plan.create_detector_config(data, out, detector_steps)} | {
            name: plan.create_fine_tuning_config(data, out, self.start, name, fine_tuning_steps)
            for name in plan.FINE_TUNING_RUNS
        }
        self.val, self.test = Split(data, out, "val"), Split(data, out, "test")

    def train_run(self, name: str) -> None:
        if name != "fpn":
            for config in (*self.fcn_runs, self.runs[name]):
                train_run(config)
        elif not is_finished(self.runs[name]):
            train_detector(self.runs[name], listener=LogListener())

    def get_budgets(self) -> dict[str, Any]:
        return {name: get_budget(run) for name, run in self.runs.items()}

    def create_method(self, row: str) -> Method:
        """Return the model, CRF and detector of one of `plan.ROWS`. A search runs once, and its result is stored."""
        longer, mix = (self.out / name / "last" for name in ("longer", "mix"))
        if candidate := plan.SINGLE_TERM_CANDIDATES.get(row):
            crf = self._load_or_create_crf(row, partial(search_parameters, candidate, self.val, longer))
            return Method(longer, crf, candidate.detector)
        if row in plan.COMBINATIONS:
            parts = [self.create_method(part) for part in plan.COMBINATIONS[row]]
            return Method(longer, CRF([part.crf.terms[0] for part in parts]), parts[-1].detector)
        match row:
            case "start":
                return Method(self.start)
            case "longer" | "decoder":
                return Method(self.out / row / "last")
            case "auto":
                return Method(longer, None)
            case "paper-joint" | "mix":
                return Method(self.out / row / "last", Segmenter.load(self.out / row / "last", device="cpu").crf, "fpn")
            case "mix-no-crf":
                return Method(mix)
            case "mix-fallback":
                return Method(mix, None)
            case "mix-no-contrast":
                return Method(mix, self._remove_mix_terms(Contrast), "fpn")
            case "mix-no-objects":
                return Method(mix, self._remove_mix_terms(ObjectCues))
            case "mix-detr":
                candidate = plan.create_detr_candidate(self._remove_mix_terms(ObjectCues))
                crf = self._load_or_create_crf(row, partial(search_parameters, candidate, self.val, mix))
                return Method(mix, crf, "detr")
        raise ValueError(f"row={row!r} is not in plan.ROWS.")

    def _remove_mix_terms(self, term_type: type) -> CRF:
        crf = self.create_method("mix").crf
        return crf.replace(terms=[term for term in crf.terms if not isinstance(term, term_type)])

    def _load_or_create_crf(self, name: str, create_crf: Callable[[], CRF]) -> CRF:
        path = self.out / "settings" / f"{name}.json"
        if not path.exists():
            create_crf().save(path)
        return CRF.load(path)
