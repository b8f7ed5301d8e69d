import numpy as np
import pytest
from PIL import Image
from skimage import data

from crispseg.compat import pydensecrf as dropin
from crispseg.refinement import upsample_scores
from tests.compat.workflows import WORKFLOWS, run_deeplab, run_readme


def run_both(workflow, original, *inputs):
    return [workflow(package.densecrf, package.utils, *inputs) for package in (dropin, original)]


@pytest.fixture(scope="module")
def coffee_inputs():
    image = np.ascontiguousarray(data.coffee()[::4, ::4][:96, :128])
    centers = np.array([[20, 10, 5], [190, 90, 40], [240, 230, 220], [130, 40, 20], [210, 150, 100]])
    logits = -np.abs(image[4::8, 4::8] - centers[:, None, None]).sum(axis=-1) / 50
    return image, upsample_scores(logits, image.shape[:2])


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_workflow_matches_original(original, coffee_inputs, workflow):
    actual, expected = run_both(workflow, original, *coffee_inputs)
    assert len(np.unique(expected)) > 1
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual == expected).mean() >= 0.9999


@pytest.mark.parametrize("workflow", [run_readme, run_deeplab])
@pytest.mark.parametrize(
    ("scores", "images"),
    [("CamVid/val", "CamVid/val"), ("CrackForest", "CrackForest/images"), ("VOC2012", "VOC2012/JPEGImages")],
)
def test_workflow_matches_original_on_real_images(original, real_data, workflow, scores, images):
    path = sorted((real_data / "scores" / scores).glob("*.npy"))[0]
    image = np.array(Image.open(next((real_data / images).glob(f"{path.stem}.*"))))
    actual, expected = run_both(workflow, original, image, upsample_scores(np.load(path), image.shape[:2]))
    assert (actual == expected).mean() >= 0.9999
