import pytest

from crispseg.training import TrainConfig, train
from crispseg.training.optimizers import compute_lr_factor
from crispseg.training.recipes import RECIPES
from tests.training.helpers import (
    create_dataset,
    create_tiny_segmenter,
)


def test_voc_recipe_trains_with_bokeh(real_data, tmp_path):
    small_settings = {
        "backbone": "test_resnet",
        "pretrained": False,
        "steps": 2,
        "batch_size": 2,
        "crop": 128,
        "max_side": 160,
    }
    config = TrainConfig(
        data=real_data / "VOC2012", out=tmp_path, recipe="bokeh-voc", bokeh="true-masks", **small_settings
    )
    segmenter = train(config)
    assert (len(segmenter.labels), segmenter.bokeh.background_ids) == (21, (0, 255))
    assert 0.6 < segmenter.bokeh.background_rate < 0.9
    assert "13 of 1,449" in segmenter.info["validation"]


def test_paper_recipe_trains_paper_terms(tmp_path):
    create_tiny_segmenter(crf="psa").save(tmp_path / "fcn")
    settings = {"init": tmp_path / "fcn", "detector": "none", "steps": 1, "batch_size": 2, "val_share": 0}
    model = train(TrainConfig(out=tmp_path / "run", recipe="crf-fcn-paper", **settings), dataset=create_dataset(2))
    assert [type(term).__name__ for term in model.crf.terms] == ["Contrast", "Superpixels"]
    assert not model.network.has_guide


def test_lr_factor_follows_published_schedules():
    assert compute_lr_factor(TrainConfig(recipe="bokeh-camvid"), 50, 100, 367) == pytest.approx(0.5**0.9)
    voc = TrainConfig(recipe="bokeh-voc")
    assert [compute_lr_factor(voc, step, 24400, 1464) for step in (0, 6099, 6100, 12200)] == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"dinov2-linear", "fpn", "crf-fcn", "crf-fcn-paper"}))
def test_recipe_runs_one_step(recipe, tmp_path):
    backbone = "test_efficientnet" if recipe.startswith("hyperseg") else "test_resnet"
    small_settings = {
        "backbone": backbone,
        "pretrained": False,
        "steps": 1,
        "batch_size": 2,
        "crop": 64,
        "val_share": 0,
    }
    assert (
        train(TrainConfig(out=tmp_path, recipe=recipe, **small_settings), dataset=create_dataset(2)).info["step"] == 1
    )
