"""One plane of integers: faint 8-bit maps, which must be accepted, and other scales, which must not be misread."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import expit, softmax

from benchmarks.accuracy.sets import load_examples
from benchmarks.input_checks.scenes import create_smooth_noise, resize_plane
from crispseg import InputError
from crispseg.core.interpretation import interpret_scores

_SHAPE = (96, 128)
_CORNERS = [np.s_[:32, :48], np.s_[-32:, -48:], np.s_[:32, -48:], np.s_[-32:, :48]]


def create_integer_planes(set_names: Iterable[str]) -> Iterator[tuple[str, np.ndarray, int]]:
    """Yield the name of a form, a uint8 plane, and its true scale."""
    rng = np.random.default_rng(0)
    for example in (example for set_name in set_names for example in load_examples(set_name)):
        for network in ("dinov2", "fpn"):
            background = softmax(example.read_logits(network), 0)[0].clip(1e-6, 1 - 1e-6)
            logits = resize_plane(np.log((1 - background) / background), _SHAPE)
            crops = (np.rint(255 * expit(logits[corner])).astype(np.uint8) for corner in _CORNERS)
            yield from (("Faint 8-bit crops", crop, 255) for crop in crops if 1 < crop.max() < 128)
            if logits.max() > 1:
                faint_logits = logits - logits.max() - rng.uniform(0.1, 5)
                yield "Faint 8-bit maps", np.rint(255 * expit(faint_logits)).astype(np.uint8), 255
                voter_count = int(rng.choice([3, 5, 10, 20]))
                votes = sum(logits + 2 * create_smooth_noise(rng, _SHAPE, 8) > 0 for _ in range(voter_count))
                yield "Vote counts", votes.astype(np.uint8), voter_count
                yield "Percentages", np.rint(100 * expit(logits)).astype(np.uint8), 100
                yield "Percentages, half the logits", np.rint(100 * expit(logits / 2)).astype(np.uint8), 100


def count_encoding_errors(set_names: Iterable[str]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for form, plane, scale in create_integer_planes(set_names):
        counts[form]["inputs"] += 1
        try:
            interpretation = interpret_scores(plane[..., None], plane[None], "probs", check_alignment=False)
            counts[form]["wrong"] += bool(interpretation.scale != scale and plane.max() > scale / 2)
        except InputError:
            counts[form]["refused"] += 1
    return counts
