import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from crispseg import InputError, refine, refine_batch


@pytest.fixture
def batch(scene):
    """Three different images with their probabilities and masks."""
    return tuple(
        np.stack([array, np.flip(array, row_axis), np.flip(array, row_axis + 1)])
        .repeat(3, row_axis + 1)
        .repeat(3, row_axis + 2)
        for array, row_axis in ((scene.image, 0), (scene.probs, 1), (scene.rough, 0))
    )


@pytest.mark.parametrize("crf", [None, "irn"])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_refine_batch_equals_single_images(batch, crf, thread_count):
    images, probs, _ = batch
    result = refine_batch(images, probs=probs, crf=crf, threads=thread_count)
    expected = [refine(image, probs=planes, crf=crf) for image, planes in zip(images, probs, strict=True)]
    for name in ("labels", "before", "probs"):
        assert_array_equal(getattr(result, name), np.stack([getattr(single, name) for single in expected]))
    assert [single.crf for single in result] == [single.crf for single in expected]


def test_refine_batch_returns_tensors_for_tensors(batch):
    images, probs, _ = batch
    logits = torch.tensor(probs).log().requires_grad_()
    result = refine_batch(torch.tensor(images).permute(0, 3, 1, 2), logits=logits, crf="irn")
    assert (result.labels.dtype, result.probs.shape) == (torch.int64, logits.shape)
    assert_array_equal(result.labels, refine_batch(images, logits=np.log(probs), crf="irn").labels)


def test_refine_batch_returns_lists_for_different_sizes_and_ids(batch):
    images, _, masks = batch
    result = refine_batch([images[0], images[1, :40]], labels=[masks[0], masks[1, :40]], crf="irn")
    assert [labels.shape for labels in result.labels] == [(72, 96), (40, 96)]
    result = refine_batch(images[:2], labels=[masks[0], 5 * masks[1]], crf="irn")
    assert (result.labels.shape, type(result.probs), result[1].label_ids.tolist()) == ((2, 72, 96), list, [0, 5, 10])


def test_refine_batch_accepts_no_images():
    result = refine_batch([], logits=[])
    assert len(result) == len(result.labels) == len(result.probs) == 0


def test_refine_batch_errors_name_cause(batch):
    images, probs, masks = batch
    with pytest.raises(InputError, match="probs= has 2 entries along its first axis, but there are 3 images"):
        refine_batch(images, probs=probs[:2])
    with pytest.raises(InputError, match="Call refine for a single image"):
        refine_batch(images[0], labels=masks[0])
    with pytest.raises(InputError, match=r"Image 1 of the batch: .*NaN"):
        refine_batch(images, probs=[probs[0], np.full_like(probs[1], np.nan), probs[2]], crf="irn")
