"""What the CRF-FCN results page trains and compares. Budgets are in steps, and every run reports its last model."""

from pathlib import Path
from typing import Any, NamedTuple

from crispseg import CRF, Affinity, Appearance, Balance, Contrast, LookAlikes, ObjectCues, Smoothness, Superpixels
from crispseg.training import TrainConfig
from crispseg.training.layer_settings import create_paper_crf

DETECTED = {"Car": 8, "Pedestrian": 9, "Bicyclist": 10}
LABEL_COUNT = 11
DETR = "facebook/detr-resnet-50"
DETR_ALIASES = {"bus": "Car", "truck": "Car", "bicycle": "Bicyclist"}
DETECTOR_STEPS, FINE_TUNING_STEPS = 6400, 3000
FINE_TUNING_RUNS = ("longer", "decoder", "paper-joint", "mix")
VALIDATION_STRIDE = 3
"""Settings are chosen on every third frame of the validation video."""

PAPER = create_paper_crf()


def create_detector_config(data: Path, out: Path, steps: int) -> TrainConfig:
    settings = {"recipe": "fpn", "detect": tuple(DETECTED), "crop": 224, "validate_every": steps}
    return TrainConfig(data=data / "CamVid", out=out / "fpn", steps=steps, **settings)


def create_fine_tuning_config(data: Path, out: Path, start: Path, name: str, steps: int) -> TrainConfig:
    """The runs from the trained FCN-8s see the same crops. "longer" and "decoder" have no CRF."""
    detector = str(out / "fpn" / "last")
    layers: dict[str, dict[str, Any]] = {
        "longer": {"joint": False, "loss_stride": 1},
        "decoder": {"joint": False, "loss_stride": 1, "network_options": {"decoder": True}},
        "mix": {"detector": detector},
        "paper-joint": {"recipe": "crf-fcn-paper", "detector": detector},
    }
    common = {"recipe": "crf-fcn", "init": start, "steps": steps, "crop": 224, "seed": 3, "validate_every": steps}
    return TrainConfig(data=data / "CamVid", out=out / name, **common | layers[name])


class ParameterGrid(NamedTuple):
    term: int
    name: str
    values: tuple[float, ...]
    label: int | None = None


class Candidate(NamedTuple):
    """A CRF for the scores of the run "longer", and what to choose for it."""

    crf: CRF
    grids: tuple[ParameterGrid, ...]
    detector: str | None = None


def _create_weight_grid(term: int, min_weight: float) -> ParameterGrid:
    return ParameterGrid(term, "weight", tuple(min_weight * 2**power for power in range(5)))


def _create_object_cue_grids(term: int) -> tuple[ParameterGrid, ...]:
    per_class = (ParameterGrid(term, "weight", (0, 0.5, 1, 2, 4), label) for label in DETECTED.values())
    return (
        *per_class,
        ParameterGrid(term, "min_score", (0.3, 0.5, 0.8)),
        ParameterGrid(term, "validity_weight", (0, 1, 4)),
    )


_CUES = CRF([ObjectCues(tuple(float(label in DETECTED.values()) for label in range(LABEL_COUNT)))])
SINGLE_TERM_CANDIDATES = {
    "dense": Candidate(
        CRF([Smoothness(1, 1), Appearance(7, 10, 3)]),
        (
            _create_weight_grid(1, 0.75),
            ParameterGrid(1, "sigma", (4, 7, 14, 60)),
            ParameterGrid(1, "color_sigma", (3, 6, 10)),
            _create_weight_grid(0, 0.25),
        ),
    ),
    "contrast": Candidate(CRF([Contrast()]), (_create_weight_grid(0, 0.15), ParameterGrid(0, "floor", (0, 1 / 6)))),
    "eq8": Candidate(
        CRF([Superpixels(50, 0.7, "potts", floor=1)]),
        (ParameterGrid(0, "size", (20, 50, 200)), _create_weight_grid(0, 0.1)),
    ),
    "eq9": Candidate(
        CRF([Superpixels(50, 0.7, "potts")]), (ParameterGrid(0, "size", (20, 50, 200)), _create_weight_grid(0, 0.1))
    ),
    "robust": Candidate(
        CRF([Superpixels(50, 1)]), (ParameterGrid(0, "size", (20, 50, 200)), _create_weight_grid(0, 0.25))
    ),
    "look-alikes": Candidate(
        CRF([LookAlikes(10, 8, 1), Balance(15, 1)], 2), (ParameterGrid(1, "weight", (0.6, 0.8, 1, 1.2)),)
    ),
    "affinity": Candidate(
        CRF([Affinity(), Balance(12, 1)], 2),
        (ParameterGrid(0, "color_sigma", (6, 12, 24)), ParameterGrid(1, "weight", (0.6, 0.8, 1))),
    ),
    "fpn": Candidate(_CUES, _create_object_cue_grids(0), "fpn"),
    "detr": Candidate(_CUES, _create_object_cue_grids(0), "detr"),
}
COMBINATIONS = {"paper": ("contrast", "eq9", "fpn"), "paper-detr": ("contrast", "eq9", "detr")}
"""Each term keeps the settings that were best for it alone."""
ROWS = (
    *("start", "longer", "auto", *SINGLE_TERM_CANDIDATES, *COMBINATIONS, "decoder", "paper-joint", "mix"),
    *("mix-detr", "mix-no-contrast", "mix-no-objects", "mix-fallback", "mix-no-crf"),
)


def create_detr_candidate(crf: CRF) -> Candidate:
    return Candidate(crf.replace(terms=(*crf.terms, *_CUES.terms)), _create_object_cue_grids(len(crf.terms)), "detr")
