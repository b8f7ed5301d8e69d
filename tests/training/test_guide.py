"""The guide features of an FCN, from the network to a saved model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, Affinity, Bokeh, Contrast, InputError, ObjectCues, Segmenter, evaluate, refine, train, tune
from crispseg.nn import create_network
from crispseg.segmenter import Preprocessing
from crispseg.training import TrainConfig
from crispseg.training.crops import CropLoader
from crispseg.training.joint import JointObjective
from crispseg.training.layer_settings import create_recipe_crf
from crispseg.training.objectives import CropObjective
from tests.training.helpers import (
    LABELS,
    create_dataset,
    create_sample,
    create_tiny_network,
    create_tiny_segmenter,
    run_training,
)

JOINT_SETTINGS = {"recipe": "crf-fcn", "detector": "none", "steps": 2, "batch_size": 2, "crop": 64, "val_share": 0}


def create_guided_segmenter(**options):
    return Segmenter(
        create_tiny_network(guide=5),
        LABELS,
        **{"crf": create_recipe_crf(with_object_cues=False), "precision": "fp32"} | options,
    )


@pytest.mark.parametrize(
    ("name", "backbone"), [("fcn8s", "test_resnet"), ("fcn32s", "test_convnext"), ("fcn16s", "vgg16_bn")]
)
def test_guide_head_does_not_change_logits(name, backbone):
    network, images = create_network(name, 3, backbone=backbone, guide=5).eval(), torch.rand(1, 3, 37, 53)
    plain = create_network(name, 3, backbone=backbone).eval()
    assert not plain.load_state_dict(network.state_dict(), strict=False).missing_keys
    logits, guide = network.guided(images)
    assert guide.shape == (1, 5, 37, 53)
    assert torch.equal(logits, plain(images))
    assert torch.equal(logits, network(images))
    with pytest.raises(InputError, match="no guide features"):
        plain.guided(images)


def test_saved_model_matches_crf_layer(tmp_path):
    create_guided_segmenter().save(tmp_path)
    model, image = Segmenter.load(tmp_path, precision="fp32"), create_sample(0)[0]
    objective, pixels = JointObjective(model, TrainConfig()).eval(), torch.tensor(image).permute(2, 0, 1)[None] / 255
    logits, guide = objective.network.guided(pixels)
    expected = objective.crf(pixels, logits, guide=guide)[0].exp().detach()
    assert_allclose(model.refine(image, exact=True).probs, expected, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"preprocessing": Preprocessing(window=64)},
        {"preprocessing": Preprocessing(max_side=64)},
        {"preprocessing": Preprocessing(zoom=1.5)},
        {"bokeh": Bokeh(0.5, background_ids=[0], fusion=True), "coarse": create_tiny_network(seed=1)},
    ],
)
def test_guide_matches_logits_after_windows_resizing_and_bokeh(options):
    model, image = create_guided_segmenter(**options), create_sample(0, (96, 128))[0]
    arguments = model.refine_arguments(image)
    assert arguments["guide"].shape == (5, 96, 128)
    assert_allclose(arguments["logits"], model.logits(image, coarse=model.preprocessing.zoom <= 1), atol=1e-5)
    assert_allclose(np.multiply(arguments["spacing"], (96, 128)), model.preprocessing.compute_input_shape((96, 128)))
    assert model.predict(image).shape == (96, 128)


@pytest.mark.parametrize("crf", [None, "psa", CRF([Contrast()])])
def test_crf_without_affinity_ignores_guide(crf):
    model, image = create_guided_segmenter(), create_sample(0)[0]
    assert_array_equal(model.refine(image, crf=crf).probs, refine(image, logits=model.logits(image), crf=crf).probs)


def test_evaluate_and_tune_accept_guided_model():
    model, data = create_guided_segmenter(), create_dataset(4)
    rows = evaluate(data, model=model, crf={"stored": model.crf, "automatic": None}).rows
    assert set(rows) == {"No CRF", "stored", "automatic"}
    assert tune(data, model=model, trials=2).trials == 2
    assert tune(data, model=model.replace(crf=None), trials=2).trials == 2


def test_guide_head_exists_only_for_crf_with_affinity(tmp_path):
    def fine_tune(name, init, **settings):
        return train(
            TrainConfig(**JOINT_SETTINGS | settings, init=tmp_path / init, out=tmp_path / name),
            dataset=create_dataset(2),
        )

    create_tiny_segmenter().save(tmp_path / "fcn")
    create_tiny_segmenter("bisenet").save(tmp_path / "bisenet")
    first, frozen = fine_tune("first", "fcn"), fine_tune("frozen", "first", crf_lr=0)
    assert torch.equal(frozen.network.guide.colors.weight, first.network.guide.colors.weight)
    assert not torch.equal(
        fine_tune("continued", "first").network.guide.colors.weight, first.network.guide.colors.weight
    )
    for model in (
        fine_tune("plain", "first", joint=False),
        fine_tune("dense", "first", crf="psa"),
        fine_tune("other", "bisenet"),
    ):
        assert not model.network.has_guide
    assert isinstance(model.crf.terms[0], Affinity)


def test_joint_objective_clamps_validity_weight():
    model = create_tiny_segmenter(crf=CRF([ObjectCues()]))
    objective = JointObjective(model, config := TrainConfig(crop=64, batch_size=2))
    objective.crf.terms[0].validity_weight.data = torch.tensor([-1.0, 0.5, -0.1])
    objective(CropLoader(create_dataset(2), config, Preprocessing(), 3).load_batch(0))
    assert objective.crf.to_crf().terms[0].validity_weight == (0, 0.5, 0)


def test_joint_objective_includes_unary_loss():
    model = create_tiny_segmenter(crf=CRF([Contrast(0)], temperature=1e6))
    objective = JointObjective(model, config := TrainConfig(crop=64, batch_size=2))
    crops = CropLoader(create_dataset(2), config, Preprocessing(), 3).load_batch(0)
    joint, unary = (
        torch.autograd.grad(loss(crops), model.network.score.weight)[0]
        for loss in (objective, CropObjective(model, config))
    )
    assert unary.abs().max() > 1e-3
    assert_allclose(joint, unary, atol=1e-5)


def test_evaluate_passes_explicit_guide_to_contrast():
    data, crf = create_dataset(1), CRF([Contrast(2, floor=0)])
    logits, guide = np.random.default_rng(0).normal(size=(3, 64, 64)), 9.0 * (np.indices((64, 64)).sum(0) % 5)
    model = create_guided_segmenter()
    model.refine_arguments = lambda image: {"image": image, "logits": logits, "guide": 0 * guide}
    for source in ({"logits": [logits]}, {"model": model}):
        plain, with_guide = (
            evaluate(data, **source, crf=crf, **options).rows["CRF"] for options in ({}, {"guide": guide})
        )
        assert not np.array_equal(plain.statistics["all"], with_guide.statistics["all"])


def test_jointly_trained_crf_without_guide_keeps_its_scale(tmp_path):
    options = {"joint": True, "crf": "short-range", "max_side": 32, "steps": 1, "val_share": 0}
    model, image = run_training(tmp_path, create_dataset(2), **options), create_sample(0)[0]
    logits = model.logits(image, coarse=True)
    expected = refine(image, logits=logits, crf=model.crf, spacing=(0.5, 0.5), exact=True, check_alignment=False)
    assert_allclose(model.refine(image, exact=True).probs, expected.probs, atol=1e-4)
    assert "spacing" not in model.replace(info={}).refine_arguments(image)
