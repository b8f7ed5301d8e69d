"""How often correct scores are refused as flipped, and how often flipped ones are accepted."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from benchmarks.accuracy.sets import load_examples
from crispseg import InputError
from crispseg.core.interpretation import interpret_scores

_CROP_SHAPE = (64, 128)
_HARMLESS_DISAGREEMENT = 0.15


def count_orientation_errors(set_names: Iterable[str]) -> dict[str, Counter[str]]:
    """Test DINOv2's logits and masks, whole and in a random crop. Flips that hardly change the mask are left out."""
    rng, counts = np.random.default_rng(0), defaultdict[str, Counter[str]](Counter)
    for set_name in set_names:
        for example in load_examples(set_name):
            logits = example.upsample_logits("dinov2")
            starts = rng.integers(np.subtract(example.truth.shape, _CROP_SHAPE))
            crop = tuple(slice(start, start + size) for start, size in zip(starts, _CROP_SHAPE, strict=True))
            _count_decisions(example.image, logits, counts[set_name])
            _count_decisions(example.image[crop], logits[:, *crop], counts["64x128 crops of these"])
    return dict(sorted(counts.items(), key=lambda item: item[0][0].isdigit()))


def _count_decisions(image: np.ndarray, logits: np.ndarray, counts: Counter[str]) -> None:
    labels = logits.argmax(axis=0)[None]
    object_area = labels.size - np.bincount(labels.ravel()).max()
    for kind, planes in (("logits", logits), ("labels", labels)):
        counts["correct"] += 1
        counts["correct, refused"] += _is_refused(image, planes, kind)
        for axis in (1, 2):
            if np.count_nonzero(labels != np.flip(labels, axis)) > _HARMLESS_DISAGREEMENT * object_area:
                counts["flipped"] += 1
                counts["flipped, accepted"] += not _is_refused(image, np.flip(planes, axis), kind)


def _is_refused(image: np.ndarray, planes: np.ndarray, kind: str) -> bool:
    try:
        interpret_scores(image, planes, kind)
    except InputError:
        return True
    return False
