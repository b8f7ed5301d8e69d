"""For any shapes and dtypes, `refine` returns a valid result or raises `InputError`."""

import numpy as np
import pytest

from crispseg import InputError, refine

DTYPES = ["?", "u1", "i1", "u2", ">i2", "i8", "u8", "f2", "f4", "f8"]


def create_random_arguments(rng):
    shape = list(rng.choice([1, 2, 3, 5, 12, 18], rng.choice([1, 2, 2, 2, 3])))

    def create_array(sizes, channel_count, maximum):
        sizes = [[*sizes, channel_count], [channel_count, *sizes], sizes][rng.integers(3)]
        values = rng.random([1] * (rng.random() < 0.15) + sizes) * maximum
        values = values.astype(rng.choice(DTYPES)) if maximum > 1 else values
        return np.ma.array(values, mask=rng.random(values.shape) < 0.1) if rng.random() < 0.15 else values

    kind, stride = rng.choice(["probs", "logits", "labels"]), rng.choice([1, 1, 2])
    planes, maximum = (1, 4) if kind == "labels" else (rng.integers(1, 5), rng.choice([1, 100]))
    scores = create_array([-(-size // stride) for size in shape], planes, maximum)
    optional = {"nodata": 0, "spacing": rng.uniform(0.1, 9, len(shape)), "crf": "deeplab", "exact": True}
    optional |= {"unknown": 1, "num_labels": 4} if kind == "labels" else {}
    return {
        "image": create_array(shape, rng.integers(1, 7), rng.choice([1, 2, 120])),
        kind: scores // 1 if kind == "labels" else scores,
        **{name: value for name, value in optional.items() if rng.random() < 0.25},
    }


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4))
def test_refine_returns_valid_result_or_raises_input_error(seed):
    rng, success_count = np.random.default_rng(seed), 0
    for _ in range(100):
        try:
            result = refine(**create_random_arguments(rng))
        except InputError:
            continue
        assert result.probs.shape == (len(result.label_ids), *result.labels.shape)
        np.testing.assert_allclose(result.probs.sum(axis=0), 1, atol=1e-4)
        assert np.isin(result.labels, [*result.label_ids, 1]).all()
        assert type(result.labels) is type(result.before) is np.ndarray
        success_count += 1
    assert success_count > 50
