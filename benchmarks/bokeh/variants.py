"""Bokeh with held-out, soft and refined masks. Each second pass is a plain run on images that are dimmed beforehand."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from benchmarks.bokeh.plan import FOLD_COUNT
from benchmarks.networks.training import LogListener, get_budget
from benchmarks.scoring import evaluate_methods, serialize_rows
from crispseg import Segmenter, refine
from crispseg.data import Dataset, Sample, survey
from crispseg.training import TrainConfig, train

MASK_FORMS = ("hard", "soft", "refined")
ENSEMBLE_ROW = "ensemble"


def dim_image(image: np.ndarray, background: np.ndarray, rate: float) -> np.ndarray:
    """Apply the paper's formula to an 8-bit RGB `image`. `background` is a mask or a probability map."""
    return (image * (1 - rate * background.mean() * background)[..., None]).round().astype(np.uint8)


def compute_backgrounds(image: np.ndarray, logits: np.ndarray, background_id: int) -> dict[str, np.ndarray]:
    """Return the background of a first pass's `logits` in each of `MASK_FORMS`."""
    refinement = refine(image, logits=logits, label_axis=0, check_alignment=False, threads=1)
    return {
        "hard": logits.argmax(0) == background_id,
        "soft": softmax(logits, 0)[background_id],
        "refined": refinement.labels == background_id,
    }


def split_folds(sample_count: int) -> list[tuple[list[int], list[int]]]:
    """Return each fold's training and held-out indices. Folds are contiguous, since adjacent frames are similar."""
    folds = [fold.tolist() for fold in np.array_split(np.arange(sample_count), FOLD_COUNT)]
    return [([index for index in range(sample_count) if index not in fold], fold) for fold in folds]


def measure_variants(config: TrainConfig, training: Dataset, scored: Mapping[str, Dataset]) -> dict[str, Any]:
    """Train or resume every run with the budget of `config`, and score the variants on the splits in `scored`."""
    samples, labels = list(training), training.labels
    background_id, rate = labels.id_of("background"), survey(training, images=False).background_rate

    def train_model(name: str, run_samples: Iterable[tuple[str, np.ndarray, np.ndarray]], seed: int = 0) -> Segmenter:
        LogListener().note(f"== {config.out / name}")
        run_config = config.replace(out=config.out / name, seed=seed)
        return train(run_config, dataset=Dataset.from_samples(run_samples, labels), listener=LogListener())

    def train_second_pass(name: str, backgrounds: Iterable[np.ndarray]) -> Segmenter:
        pairs = zip(samples, backgrounds, strict=True)
        return train_model(name, ((s.name, dim_image(s.image, background, rate), s.mask) for s, background in pairs), 1)

    # Every model that is compared with "second-seed" has its seed, and therefore its crops and initial weights.
    models = {"plain": train_model("plain", samples), "second-seed": train_model("second-seed", samples, 1)}
    models["true"] = train_second_pass("true", (sample.mask == background_id for sample in samples))
    held_out = []
    for fold_index, (training_indices, held_out_indices) in enumerate(split_folds(len(samples))):
        model = train_model(f"fold-{fold_index}", (samples[index] for index in training_indices))
        images = (samples[index].image for index in held_out_indices)
        held_out += [compute_backgrounds(image, model.logits(image), background_id) for image in images]
    for form in MASK_FORMS:
        models[form] = train_second_pass(form, (backgrounds[form] for backgrounds in held_out))

    predict = partial(predict_variants, models, background_id, rate)
    splits = {name: _score_split(dataset, predict) for name, dataset in scored.items()}
    return {"budget": get_budget(config), "images": len(samples), "background_rate": rate, "splits": splits}


def predict_variants(
    models: Mapping[str, Segmenter], background_id: int, rate: float, sample: Sample
) -> dict[str, np.ndarray]:
    """Return each row's mask. A second pass's row is named TRAINING_MASKS/TEST_MASKS, with /fusion for Fusion."""
    logits = {name: models[name].logits(sample.image) for name in ("plain", "second-seed")}
    backgrounds = compute_backgrounds(sample.image, logits["plain"], background_id)
    backgrounds["oracle"] = sample.mask == background_id
    scores, first_probs = dict(logits), softmax(logits["plain"], 0)
    scores[ENSEMBLE_ROW] = first_probs + softmax(logits["second-seed"], 0)
    for model, form in [*(("true", form) for form in backgrounds), *((form, form) for form in MASK_FORMS)]:
        probs = softmax(models[model].logits(dim_image(sample.image, backgrounds[form], rate)), 0)
        scores |= {f"{model}/{form}": probs, f"{model}/{form}/fusion": first_probs + probs}
    refined = refine(sample.image, logits=logits["plain"], label_axis=0, check_alignment=False, threads=1).labels
    return {name: planes.argmax(0) for name, planes in scores.items()} | {"plain-refined": refined}


def _score_split(dataset: Dataset, predict: Callable[[Sample], Mapping[str, np.ndarray]]) -> dict[str, Any]:
    evaluation = evaluate_methods(dataset, predict)
    rows = {
        name: row | {"ensemble_change": asdict(evaluation.difference(name, to=ENSEMBLE_ROW))}
        for name, row in serialize_rows(evaluation).items()
    }
    return {"images": len(dataset), "rows": rows}
