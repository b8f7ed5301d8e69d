import numpy as np
import pytest

from crispseg import InputError, refine
from crispseg.core.inputs import prepare_inputs
from tests.core.helpers import create_disc, create_disc_scene, create_image, create_logits

TRANSFORMS = {
    "flipped horizontally": np.fliplr,
    "flipped vertically": np.flipud,
    "rotated by 180 degrees": lambda plane: np.rot90(plane, 2),
    "rotated by 90 degrees": np.rot90,
    "transposed": np.transpose,
}


@pytest.mark.parametrize("kind", ["logits", "labels"])
@pytest.mark.parametrize("description", TRANSFORMS)
def test_reoriented_scores_are_refused(description, kind):
    image, truth = create_disc_scene((96, 96))
    scores = TRANSFORMS[description](create_logits(truth)[::2, ::2] if kind == "logits" else truth)
    with pytest.raises(InputError, match=f"when {description}.*check_alignment=False"):
        refine(image, **{kind: scores})
    assert prepare_inputs(image, **{kind: scores}, check_alignment=False).scores.cell_shape == scores.shape


@pytest.mark.parametrize("flip", [np.fliplr, np.flipud])
def test_flipped_mask_of_a_thin_crack_in_texture_is_refused(flip):
    rows, columns = np.mgrid[:320, :480]
    truth = np.abs(rows - 40 - 0.4 * columns - 9 * np.sin(columns / 23)) < 1.5
    image = (np.random.default_rng(0).normal(140, 15, truth.shape) - 35 * truth).astype(np.uint8)
    prepare_inputs(image, labels=truth)
    with pytest.raises(InputError, match="does not match the image"):
        prepare_inputs(image, labels=flip(truth))


def test_reversed_axis_order_of_a_volume_is_refused():
    truth = create_disc((32, 24, 32), (8, 10, 24), 6)
    with pytest.raises(InputError, match="does not match the image"):
        refine(create_image(truth)[..., 0], logits=create_logits(truth, 0.7).T)


def test_shifted_mask_whose_flip_aligns_is_accepted():
    truth = create_disc((64, 96), (32, 45.5), 20)
    assert np.array_equal(np.fliplr(np.roll(truth, 4, axis=1)), truth)
    assert np.array_equal(refine(create_image(truth), labels=np.roll(truth, 4, axis=1), crf="psa").labels, truth)


@pytest.mark.parametrize("seed", range(5))
def test_scores_of_a_noise_image_are_accepted(seed):
    _, truth = create_disc_scene((96, 96))
    image = np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)
    assert np.array_equal(refine(image, labels=truth, crf="none").labels, truth)
