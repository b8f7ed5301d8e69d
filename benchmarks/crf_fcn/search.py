"""Choosing a CRF's settings on validation images, one setting after another."""

from functools import cache
from pathlib import Path

from benchmarks.crf_fcn.inputs import Split
from benchmarks.crf_fcn.plan import LABEL_COUNT, Candidate, ParameterGrid
from crispseg import CRF
from crispseg.metrics import ConfusionMatrix


def compute_confusion(split: Split, model: Path, crf: CRF, detector: str | None = None) -> ConfusionMatrix:
    matrix = ConfusionMatrix(LABEL_COUNT)
    for sample, mask in zip(split.samples, split.predict_masks(model, crf, detector), strict=True):
        matrix.update(sample.mask, mask)
    return matrix


def search_parameters(candidate: Candidate, split: Split, model: Path) -> CRF:
    @cache
    def score(crf: CRF) -> float:
        return compute_confusion(split, model, crf, candidate.detector).mean_iou

    best = candidate.crf
    for grid in candidate.grids:
        best = max((_replace_parameter(best, grid, value) for value in grid.values), key=score)
    print(f"{100 * score(best):.2f} {best.terms}", flush=True)
    return best


def _replace_parameter(crf: CRF, grid: ParameterGrid, value: float) -> CRF:
    terms = list(crf.terms)
    old = getattr(terms[grid.term], grid.name)
    new = value if grid.label is None else (*old[: grid.label], value, *old[grid.label + 1 :])
    terms[grid.term] = terms[grid.term].replace(**{grid.name: new})
    return crf.replace(terms=terms)
