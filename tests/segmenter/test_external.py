"""Loading of small models that torchvision and transformers save."""

from pathlib import PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
import transformers
from PIL import Image

from crispseg.nn.networks.base import resize_bilinear
from crispseg.segmenter import Segmenter
from crispseg.segmenter.external import DEFAULT_MODEL
from crispseg.training import TrainConfig, train
from crispseg.utils.errors import InputError
from tests.training.helpers import create_dataset, create_sample

IMAGE, _ = create_sample(0, (60, 90))

LRASPP = "lraspp_mobilenet_v3_large"

NAMES = dict(enumerate(["wall", "door ", "door"]))


def calibrate_batch_norm(model, **inputs):
    """Estimate batch normalization statistics. With the initial ones, a random model ignores its input."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(**inputs)
    return model.eval()


def assert_logits_close(actual, expected):
    """The libraries resize uint8 and crispseg resizes floats, so the inputs differ by up to half a gray level."""
    expected = resize_bilinear(expected, actual.shape[1:])[0].detach().numpy()
    assert np.abs(actual - expected).mean() < 0.05 * expected.std((1, 2)).mean()


def create_segformer(names=NAMES):
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(id2label=names, **sizes)
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 96}, image_mean=0.3, image_std=0.6)
    return transformers.SegformerForSemanticSegmentation(config), processor


def create_mobilevit():
    config = transformers.MobileViTConfig(
        id2label=NAMES, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, aspp_out_channels=8, output_stride=16
    )
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 64}, do_center_crop=False)
    return transformers.MobileViTForSemanticSegmentation(config), processor


def save_model(directory, model, processor):
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("create_model", [create_segformer, create_mobilevit])
def test_transformers_model_keeps_preprocessing_and_names(create_model, tmp_path):
    torch.manual_seed(0)
    model, processor = create_model()
    images = [Image.fromarray(create_sample(seed, (60, 90))[0]) for seed in range(8)]
    inputs = processor(images, return_tensors="pt")["pixel_values"]
    calibrate_batch_norm(model, pixel_values=inputs)
    segmenter = Segmenter.load(save_model(tmp_path / "source", model, processor), precision="fp32")
    assert segmenter.labels.names == ("wall", "door", "door (2)")
    assert_logits_close(segmenter.logits(IMAGE, coarse=True), model(inputs[:1]).logits)
    assert segmenter.predict(create_sample(0, (275, 800))[0]).shape == (275, 800)

    segmenter.save(tmp_path / "saved")
    (tmp_path / "source").rename(tmp_path / "moved")
    reloaded = Segmenter.load(tmp_path / "saved", precision="fp32")
    np.testing.assert_array_equal(reloaded.logits(IMAGE), segmenter.logits(IMAGE))


def test_fine_tuning_keeps_input_size(tmp_path):
    config = TrainConfig(
        init=save_model(tmp_path / "source", *create_segformer()), out=tmp_path / "run", steps=1, batch_size=2
    )
    tuned = train(config, dataset=create_dataset())
    assert (tuned.preprocessing.size, tuned.info["training"]["crop"]) == ((64, 96), [64, 96])
    assert tuned.logits(IMAGE).shape == (3, 60, 90)


def test_single_output_becomes_two_labels(tmp_path):
    segmenter = Segmenter.load(save_model(tmp_path, *create_segformer({0: "crack"})))
    logits = segmenter.logits(IMAGE)
    assert segmenter.labels.names == ("background", "crack")
    assert not logits[0].any()
    assert logits[1].any()


def test_load_rejects_checkpoint_without_segmentation_head(tmp_path):
    model, processor = create_segformer()
    with pytest.raises(InputError, match=r"lacks .* weights"):
        Segmenter.load(save_model(tmp_path, transformers.SegformerForImageClassification(model.config), processor))


def test_load_rejects_pickled_weights(tmp_path):
    save_model(tmp_path, *create_segformer())
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="no pickled weights"):
        Segmenter.load(tmp_path)


def test_torchvision_model_loads_from_download_cache(tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = torchvision.models.get_model_weights(LRASPP).DEFAULT
    image, _ = create_sample(0, (520, 560))
    inputs = weights.transforms()(Image.fromarray(image))[None]
    model = calibrate_batch_norm(torchvision.models.get_model(LRASPP, weights_backbone=None), input=inputs)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / PurePosixPath(weights.url).name)

    segmenter = Segmenter.load(f"torchvision/{LRASPP}", precision="fp32")
    assert segmenter.labels.names[:2] == ("background", "aeroplane")
    assert_logits_close(segmenter.logits(image), model(inputs)["out"])
    assert segmenter.logits(IMAGE, coarse=True).shape == (21, 520, 780)


def test_torchvision_directory_ignores_auxiliary_head(tmp_path):
    name = "deeplabv3_mobilenet_v3_large"
    model = torchvision.models.get_model(name, num_classes=2, aux_loss=True, weights_backbone=None)
    safetensors.torch.save_file(model.state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(InputError, match=r"classes\.txt"):
        Segmenter.load(tmp_path)
    (tmp_path / "classes.txt").write_text("road\r\ncrack\r\n", encoding="utf-8-sig")
    segmenter = Segmenter.load(tmp_path)
    assert segmenter.labels.names == ("road", "crack")
    assert torch.equal(segmenter.network.backbone.classifier[4].bias, model.classifier[4].bias)


def test_default_model_has_torchvision_weights():
    weights = torchvision.models.get_model_weights(DEFAULT_MODEL.removeprefix("torchvision/"))
    assert "person" in weights["COCO_WITH_VOC_LABELS_V1"].meta["categories"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("runs/typo", "does not exist"), ("typo", "does not exist"), ("runs", "no model"), ("torchvision/unet", LRASPP)],
)
def test_load_rejects_invalid_source_without_hub_request(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match=message):
        Segmenter.load(source)
