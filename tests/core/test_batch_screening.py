import numpy as np
import pytest

from crispseg import InputError, refine_batch
from crispseg.core.batch_screening import find_aligned_images
from crispseg.core.interpretation import ScoreInterpretation, interpret_scores, screen_batch
from tests.core.helpers import create_disc_scene, create_logits, create_probabilities

IMAGE, TRUTH = create_disc_scene()
LOGITS, PROBS = create_logits(TRUTH), create_probabilities(TRUTH)


@pytest.mark.parametrize(
    ("kind", "ordinary", "others"),
    [
        ("logits", [LOGITS], [[LOGITS[::-1]], [PROBS], [np.log(PROBS)]]),
        ("logits", [-LOGITS, LOGITS], [[LOGITS, LOGITS - 1], [1 - PROBS, PROBS], -np.log([1 - PROBS, PROBS])]),
        ("probs", [PROBS], [[PROBS[:, ::-1]], [255 * PROBS], [0.5 + 0.23 * PROBS]]),
        ("probs", [1 - PROBS, PROBS], [[PROBS, PROBS], [~TRUTH, TRUTH]]),
        ("labels", [TRUTH], [[TRUTH[::-1]]]),
    ],
)
def test_screening_clears_only_ordinary_entries(kind, ordinary, others):
    planes = np.array([ordinary, *others], np.float32)
    assert screen_batch(np.stack([IMAGE] * len(planes)), planes, kind).tolist() == [True] + [False] * len(others)
    assert interpret_scores(IMAGE, planes[0], kind) == ScoreInterpretation(kind)


def test_flipped_entry_of_a_batch_is_refused():
    images, logits = [IMAGE] * 3, [LOGITS, LOGITS[::-1], LOGITS]
    assert find_aligned_images(images, logits, "logits", {}) == {0, 2}
    with pytest.raises(InputError, match=r"Image 1 of the batch.*flipped vertically"):
        refine_batch(images, logits=logits, crf="none")
    assert len(refine_batch(images, logits=logits, crf="none", check_alignment=False)) == 3
