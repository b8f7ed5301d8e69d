import json

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io.inputs import read_refine_arguments
from crispseg.utils.errors import InputError
from tests.io.helpers import create_sample, write_itk, write_nifti


def create_volume_sample(shape):
    volume, _, logits = create_sample(shape, (8, 10, shape[2] - 8), 6)
    foreground = 1 / (1 + np.exp(-logits))
    return volume, np.stack([1 - foreground, foreground])


def write_nnunet_scores(directory, probabilities, *, with_pickle=True):
    np.savez_compressed(directory / "case.npz", probabilities=probabilities)
    if with_pickle:
        (directory / "case.pkl").write_bytes(b"Unpickling this would fail.")
    return directory / "case.npz"


def read_probabilities(image_path, scores_path):
    return read_refine_arguments(image_path, "probs", scores_path)["probs"]


@pytest.mark.parametrize("with_pickle", [True, False])
@pytest.mark.parametrize("shape", [(36, 28, 20), (32, 24, 32)])
def test_nnunet_scores_are_transposed_to_nifti_order(tmp_path, shape, with_pickle):
    volume, expected = create_volume_sample(shape)
    path = write_nnunet_scores(tmp_path, expected.transpose(0, 3, 2, 1), with_pickle=with_pickle)
    assert_array_equal(read_probabilities(write_nifti(tmp_path / "image.nii", volume), path), expected)


def test_nnunet_scores_keep_simpleitk_order(tmp_path):
    volume, probabilities = create_volume_sample((32, 24, 32))
    expected = probabilities.transpose(0, 3, 2, 1)
    path = write_nnunet_scores(tmp_path, expected)
    assert_array_equal(read_probabilities(write_itk(tmp_path / "image.mha", volume), path), expected)


def test_nnunet_reorientation_is_undone(tmp_path):
    volume, expected = create_volume_sample((36, 28, 20))
    affine = np.array([[0, 0, -2, 5], [2, 0, 0, 6], [0, -2, 0, 7], [0, 0, 0, 1]])
    canonical = nibabel.as_closest_canonical(nibabel.Nifti1Image(np.moveaxis(expected, 0, -1), affine))
    (tmp_path / "plans.json").write_text(json.dumps({"image_reader_writer": "NibabelIOWithReorient"}))
    path = write_nnunet_scores(tmp_path, np.asarray(canonical.dataobj).T)
    assert_array_equal(read_probabilities(write_nifti(tmp_path / "image.nii", volume, affine), path), expected)


def test_nnunet_2d_scores_lose_their_depth_axis(tmp_path, scene):
    Image.fromarray(scene.image).save(tmp_path / "image.png")
    path = write_nnunet_scores(tmp_path, scene.probs[:, None])
    assert_array_equal(read_probabilities(tmp_path / "image.png", path), scene.probs)


def test_cropped_or_ambiguous_nnunet_scores_are_rejected(tmp_path):
    volume, probabilities = create_volume_sample((32, 24, 32))
    image_path = write_nifti(tmp_path / "image.nii", 0 * volume)
    with pytest.raises(InputError, match="both fit"):
        read_probabilities(image_path, write_nnunet_scores(tmp_path, probabilities, with_pickle=False))
    with pytest.raises(InputError, match="crops its scores"):
        read_probabilities(image_path, write_nnunet_scores(tmp_path, probabilities[:, 2:, 2:, 2:]))


@pytest.mark.parametrize("is_reversed", [True, False])
@pytest.mark.parametrize("shape", [(36, 28, 20), (32, 24, 32)])
def test_array_in_either_order_is_matched_to_volume(tmp_path, shape, is_reversed):
    volume, expected = create_volume_sample(shape)
    np.save(tmp_path / "a.npy", expected.transpose(0, 3, 2, 1) if is_reversed else expected)
    assert_array_equal(read_probabilities(write_nifti(tmp_path / "image.nii", volume), tmp_path / "a.npy"), expected)
