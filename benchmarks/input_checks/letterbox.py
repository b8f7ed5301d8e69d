"""The fit of the letterbox test on the design sets, and its error rates on the other sets."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from benchmarks.input_checks.placements import PlacedImage, resize_benchmark_scores, run_linear_probe, simulate_models
from crispseg import InputError
from crispseg.core.alignment import AlignmentScorer, ScoreSampler
from crispseg.core.letterbox import detect_letterbox, list_candidate_boxes
from crispseg.core.padding_evidence import PaddingFeatures, iterate_padding_features

_COMPARISON_GRID = (128, 128)
_WEIGHT_DECAY = 3e-5


def create_placed_images(set_names: Iterable[str]) -> Iterator[PlacedImage]:
    for set_name in set_names:
        yield from simulate_models(set_name, "train", 48)
        yield from resize_benchmark_scores(set_name)
        yield from run_linear_probe(set_name, "test", 24)


def convert_logits(logits: np.ndarray) -> dict[str, np.ndarray]:
    """Return the planes of each kind of scores."""
    logits = logits.astype(np.float32)
    if len(logits) == 1:
        return {"logits": logits, "probs": expit(logits), "labels": (logits > 0).astype(np.uint8)}
    return {"logits": logits, "probs": softmax(logits, 0), "labels": logits.argmax(0)[None].astype(np.uint8)}


def fit_weights(images: list[PlacedImage], kind: str) -> PaddingFeatures:
    """Fit a softmax over each input's placements."""
    examples = []
    for image, cases in images:
        scorer = AlignmentScorer(image)
        for _, true_box, logits in cases:
            if boxes := list_candidate_boxes(scorer.shape, logits.shape[1:]):
                *_, rows = iterate_padding_features(scorer, ScoreSampler(convert_logits(logits)[kind], kind), boxes)
                box_errors = np.abs(np.subtract(boxes, true_box or 0)).max(axis=(1, 2))
                if true_box is None or box_errors.min() < 1:
                    examples.append((rows, 0 if true_box is None else 1 + box_errors.argmin()))
    features = np.zeros((len(examples), 1 + max(len(rows) for rows, _ in examples), len(PaddingFeatures._fields)))
    offsets, targets = np.full(features.shape[:2], -np.inf), (np.arange(len(examples)), [x for _, x in examples])
    for index, (rows, _) in enumerate(examples):
        features[index, 1 : 1 + len(rows)], offsets[index, : 1 + len(rows)] = rows, 0

    def compute_loss(weights: np.ndarray) -> float:
        return -log_softmax(features @ weights + offsets, 1)[targets].mean() + _WEIGHT_DECAY * weights @ weights

    return PaddingFeatures(*minimize(compute_loss, np.zeros(features.shape[2])).x.round(2).tolist())


def count_letterbox_errors(images: Iterable[PlacedImage]) -> dict[str, Counter[str]]:
    """Count the refusals, and the masks in which a wrong placement changes over 5% and 15% of the objects' area."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for image, cases in images:
        scorer = AlignmentScorer(image)
        for source, true_box, logits in cases:
            for kind, planes in convert_logits(logits).items():
                row, sampler = counts[f"{source}, {'padded' if true_box else 'resized'}"], ScoreSampler(planes, kind)
                row["inputs"] += 1
                try:
                    box = detect_letterbox(scorer, sampler)
                except InputError:
                    row[f"refused {kind}"] += 1
                    continue
                is_correct = box is true_box or (box and true_box and np.abs(np.subtract(box, true_box)).max() < 1)
                labels, expected = (sampler.sample_labels(_COMPARISON_GRID, each) for each in (box, true_box))
                object_area = max(1, expected.size - np.unique_counts(expected).counts.max())
                error = 0 if is_correct else np.count_nonzero(labels != expected) / object_area
                row.update(f"over {percent}%" for percent in (5, 15) if error > percent / 100)
    return dict(sorted(counts.items()))
