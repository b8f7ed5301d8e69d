"""The automatic settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg import Appearance, Balance, LookAlikes, Refiner, Smoothness, choose_crf, refine
from crispseg.core.inputs import prepare_inputs
from crispseg.crf.auto import ArraySampler, select_crf
from crispseg.crf.auto.statistics import HardBoundaryStatistics, SoftBoundaryStatistics, compute_input_statistics
from crispseg.metrics import ConfusionMatrix
from crispseg.refinement import upsample_scores
from tests.refiner.helpers import create_coarse_logits, create_regions


def create_sampler(image, **scores):
    inputs = prepare_inputs(image, **scores)
    return ArraySampler(inputs.guide_image, inputs.scores)


def select_rule_based_crf(image, **scores):
    inputs = prepare_inputs(image, **scores)
    return select_crf(inputs.guide_image, inputs.scores)


def compute_statistics(image, **scores):
    return compute_input_statistics(create_sampler(image, **scores))


def compute_mean_iou(truth, labels):
    return ConfusionMatrix(truth.max() + 1).update(truth, labels).mean_iou


def test_default_corrects_shifted_scores_and_keeps_exact_labels(scene):
    assert (refine(scene.image, probs=scene.probs).labels == scene.truth).mean() >= 0.99
    assert refine(scene.image, labels=scene.truth).changed == 0


def test_default_keeps_faint_thin_line():
    image = np.full((24, 32), 120, np.uint8)
    image[12] = 135
    assert np.array_equal(refine(image, probs=np.where(image > 120, 0.9, 0.1)).labels, image > 120)


def test_default_finds_thin_class_that_is_never_the_argmax():
    random, (y, x) = np.random.default_rng(0), np.mgrid[:128, :160]
    truth = (np.abs(y - 60 - 25 * np.sin(x / 30)) < 1).astype(np.uint8)
    image = (140 - 50 * truth + random.normal(0, 6, truth.shape)).astype(np.uint8)
    result = refine(image, logits=create_coarse_logits(truth, 8, 2) * 1.3)
    assert not result.before.any()
    assert compute_mean_iou(truth, result.labels) > 0.8


@pytest.mark.parametrize("stride", [4, 8, 16])
@pytest.mark.parametrize("form", ["logits", "probs", "labels", "blocks", "noisy"])
def test_default_improves_every_score_format(stride, form):
    image, truth = create_regions()
    logits = create_coarse_logits(truth, stride)
    full = upsample_scores(logits, truth.shape)
    scores = {
        "logits": {"logits": logits},
        "probs": {"probs": np.exp(full)},
        "labels": {"labels": full.argmax(0)},
        "blocks": {"labels": logits.argmax(0).repeat(stride, 0).repeat(stride, 1)},
        "noisy": {"logits": full + np.random.default_rng(0).normal(0, 3, full.shape)},
    }[form]
    result = refine(image, **scores)
    assert 1 - compute_mean_iou(truth, result.labels) < 0.75 * (1 - compute_mean_iou(truth, result.before))


@pytest.mark.parametrize("factor", [1e-3, 0.4, 4, 50])
def test_default_is_invariant_to_logit_scale(factor):
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    plain, scaled = refine(image, logits=logits), refine(image, logits=logits * factor)
    assert scaled.crf.terms[0].boundary_error == pytest.approx(plain.crf.terms[0].boundary_error, rel=0.02)
    assert scaled.crf.temperature == pytest.approx(plain.crf.temperature * factor, rel=0.01)
    assert (scaled.labels == plain.labels).mean() > 0.999


def test_default_is_the_same_for_coarse_and_upsampled_scores():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    result = refine(image, logits=logits)
    assert result.crf == choose_crf(image, logits=upsample_scores(logits, truth.shape))
    assert np.array_equal(refine(image, logits=logits, crf=result.crf).labels, result.labels)


def test_rule_based_sigmas_follow_stride_spacing_and_contrast():
    image, truth = create_regions()

    def select_look_alikes(image, stride=8, **options):
        return select_rule_based_crf(image, logits=create_coarse_logits(truth, stride), **options).terms[1]

    usual = select_look_alikes(image)
    assert select_look_alikes(image, 2).sigma < select_look_alikes(image, 4).sigma < usual.sigma
    assert select_look_alikes(image, spacing=(30, 30)).sigma == pytest.approx(30 * usual.sigma, rel=0.01)
    assert select_look_alikes(image / 255 / 20).color_sigma == pytest.approx(usual.color_sigma / 20, rel=0.01)
    assert select_look_alikes(np.tile(image, 4)).color_sigma == pytest.approx(2 * usual.color_sigma, rel=0.01)


def test_statistics_distinguish_boundary_types():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    assert isinstance(compute_statistics(image, logits=logits).boundaries, SoftBoundaryStatistics)
    assert compute_statistics(image, labels=logits.argmax(0).repeat(8, 0).repeat(8, 1)).boundaries.block_size == 8
    fitting, shifted = (compute_statistics(image, labels=np.roll(truth, shift, (0, 1))).boundaries for shift in (0, 3))
    assert fitting.block_size == shifted.block_size == 1
    assert fitting.alignment > 0.9
    assert shifted.alignment < 0.3
    flipped = np.random.default_rng(0).random(truth.shape) < 0.05
    speckled = compute_statistics(image, labels=np.where(flipped, (truth + 1) % 4, truth))
    assert speckled.boundaries == HardBoundaryStatistics()
    assert speckled.isolated_pixel_fraction == pytest.approx(0.04, abs=0.015)
    one_slice = compute_statistics(
        image[None], labels=np.where(flipped, (truth + 1) % 4, truth)[None], spacing=(1, 1, 1)
    )
    assert one_slice.isolated_pixel_fraction == pytest.approx(0.04, abs=0.015)


def test_statistics_find_soft_boundaries_in_saturated_scores():
    truth = np.abs(np.indices((256, 256)).sum(0) - 256) < 3
    image = np.random.default_rng(0).integers(256, size=truth.shape).astype(np.uint8)
    form = compute_statistics(image, logits=create_coarse_logits(truth, 2, 2, noise=0)).boundaries
    assert isinstance(form, SoftBoundaryStatistics)
    assert form.blur < 3


def test_default_propagates_scribbles():
    image, scribbles = np.zeros((300, 300), np.uint8), np.full((300, 300), 255)
    image[:, 150:] = 200
    scribbles[145:155, 60], scribbles[145:155, 240] = 0, 1
    result = refine(image, labels=scribbles, unknown=255)
    assert [type(term) for term in result.crf.terms] == [Smoothness, Appearance, Appearance]
    assert np.array_equal(result.labels, image > 0)


def test_default_ignores_nodata_values():
    image, truth = create_regions()
    logits, nodata_mask = upsample_scores(create_coarse_logits(truth, 8), truth.shape), np.indices(truth.shape)[1] > 40
    noise = np.random.default_rng(0).normal(0, 50, logits.shape)
    chosen = choose_crf(image, logits=logits, nodata=nodata_mask)
    assert chosen == choose_crf(
        image * ~nodata_mask[..., None], logits=np.where(nodata_mask, noise, logits), nodata=nodata_mask
    )
    assert [type(term) for term in chosen.terms] == [Refiner]


def test_default_is_rule_based_where_the_refiner_does_not_apply():
    image, truth = create_regions()
    logits = upsample_scores(create_coarse_logits(truth, 8), truth.shape)
    for pixels, scores in [
        (image[:40], {"logits": logits[:, :40]}),
        (np.stack([image] * 2), {"labels": np.stack([truth] * 2), "channel_axis": -1}),
        (image, {"logits": logits + np.random.default_rng(0).normal(0, 3, logits.shape)}),
        (image, {"labels": np.where(np.indices(truth.shape)[0] < 6, 255, truth)}),
    ]:
        assert [type(term) for term in choose_crf(pixels, **scores).terms] == [Smoothness, LookAlikes, Balance]


def test_default_prunes_unlikely_labels():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    unlikely = logits.min(0) - 2 + np.random.default_rng(0).normal(0, 0.5, (178, *logits.shape[1:]))
    result = refine(image, logits=np.concatenate([logits, unlikely]))
    assert result.labels.max() == 3
    assert np.array_equal(result.probs[4], result.probs[100])  # Both are pruned.


@pytest.mark.parametrize("seed", range(3))
def test_default_does_not_grow_absent_labels(seed):
    image, truth = create_regions(seed=seed)
    fractions = (np.arange(21)[:, None, None] == truth).reshape(21, 16, 8, 20, 8).mean(axis=(2, 4))
    result = refine(image, logits=6 * fractions + np.random.default_rng(seed).normal(0, 1, fractions.shape))
    assert (result.labels > truth.max()).sum() <= (result.before > truth.max()).sum()


def test_default_raises_floor_for_many_runner_up_labels():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    faint = logits.max(0) - 2.5 + np.random.default_rng(0).normal(0, 0.2, (60, *logits.shape[1:]))
    result = refine(image, logits=np.concatenate([logits, faint]))
    assert result.crf.terms[1].floor > 2 * select_rule_based_crf(image, logits=logits).terms[1].floor
    assert (result.labels > 3).sum() <= (result.before > 3).sum()


@given(
    shape=st.lists(st.integers(1, 12), min_size=2, max_size=3).map(tuple),
    labels=st.integers(2, 4),
    extreme_value=st.sampled_from([0, -np.inf, 1e30, -1e30, 1e-30]),
    fraction=st.sampled_from([0, 0.3, 1]),
    flat=st.booleans(),
)
def test_default_runs_on_any_input(shape, labels, extreme_value, fraction, flat):
    random = np.random.default_rng(0)
    image = random.integers(1 if flat else 256, size=shape).astype(np.uint8)
    logits = np.where(random.random((labels, *shape)) < fraction, extreme_value, random.normal(size=(labels, *shape)))
    with np.errstate(all="raise", under="ignore"):
        crf = choose_crf(image, logits=logits, channel_axis=None, label_axis=0)
    assert np.isfinite(refine(image, logits=logits, channel_axis=None, label_axis=0, crf=crf).probs).all()


@pytest.mark.parametrize("coarse", [(16, 20), (128, 160), (64, 80)])
@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_sampler_matches_upsampling(coarse, kind):
    image, random = create_regions()[0], np.random.default_rng(0)
    planes, coordinates = (
        random.random((5, *coarse)),
        np.stack([random.integers(side, size=300) for side in (128, 160)]),
    )
    full = upsample_scores(planes, (128, 160))[:, coordinates[0], coordinates[1]]
    sample = create_sampler(image, **{kind: planes}).sample(coordinates)
    np.testing.assert_allclose(sample.logits, np.log(full) if kind == "probs" else full, atol=1e-5)
    assert np.array_equal(sample.colors, image[tuple(coordinates)])
