import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import Detections, Detector, InputError, ObjectCues, Segmenter, refine, train, train_detector
from crispseg.cli.app import main
from crispseg.data import open_dataset
from crispseg.data.boxes import compute_mask_boxes
from crispseg.io import read_mask
from crispseg.nn import create_network
from crispseg.segmenter import Preprocessing
from crispseg.training import TrainConfig
from crispseg.training.crops import CropLoader
from crispseg.training.detection_crops import DetectionLoader
from crispseg.training.layer_settings import create_recipe_crf
from tests.training.helpers import (
    LABELS,
    RecordingListener,
    create_dataset,
    create_sample,
    create_tiny_segmenter,
    write_dataset,
)

TINY_SETTINGS = {"backbone": "test_resnet", "pretrained": False, "batch_size": 2, "crop": 64}

FPN_SETTINGS = TINY_SETTINGS | {"recipe": "fpn", "network_options": {"width": 16, "proposals": 32}}


@pytest.fixture(scope="module")
def detector_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("fpn")
    config = TrainConfig(
        **FPN_SETTINGS, out=out, steps=150, lr=5e-3, detect=["disc"], scale=(0.9, 1.1), precision="fp32"
    )
    train_detector(config, dataset=create_dataset(12), validation=create_dataset(4, 50))
    return out


def test_detection_loader_transforms_detections_with_crops():
    data = create_dataset()

    def load_detections(index):
        return Detections(None, [1], None, [data.read_mask(index) == 1])

    config = TrainConfig(crop=(48, 80), scale=(0.6, 2), batch_size=12)
    crops, detections_per_crop = DetectionLoader(
        CropLoader(data, config, Preprocessing(), 3), load_detections
    ).load_batch(0)
    assert 0 < crops.transforms[:, -1].sum() < 12
    for labels, detections in zip(crops.labels.numpy(), detections_per_crop, strict=True):
        assert (detections.masks.any(0) != (labels == 1)).mean() < 0.01
        for box, region in zip(detections.boxes, detections.regions, strict=True):
            if region.mask.any():
                assert (np.subtract(region.box, box) * [1, 1, -1, -1] > -1.01).all()


def test_detector_learns_to_find_discs(detector_run):
    detector = Detector.load(detector_run)
    assert detector.classes == ("disc",)
    assert detector.info["average_precision"] > 0.7
    image, mask = create_sample(99)
    truth = compute_mask_boxes(mask, 3)
    best = detector.detect(image, LABELS)[0]
    assert best.class_ids.tolist() == [1]
    assert_allclose(best.boxes, truth[truth.class_ids == 1].boxes, atol=8)


def test_detect_rescales_boxes_after_max_side(detector_run):
    """The reference sees the same antialiased pixels: on others, NMS can keep a different proposal."""
    detector, preprocessing = Detector.load(detector_run), Preprocessing(max_side=64)
    image = create_sample(99, (192, 192))[0]
    downscaled = preprocessing.to_tensor(image, 3).permute(1, 2, 0)
    expected = 3 * detector.detect(downscaled, LABELS).boxes
    assert len(expected)
    assert_allclose(detector.replace(preprocessing=preprocessing).detect(image, LABELS).boxes, expected, atol=1e-3)


def test_detect_is_independent_of_previous_image(detector_run):
    used, fresh, image = Detector.load(detector_run), Detector.load(detector_run), create_sample(99)[0]
    used.detect(image[:5, :9], LABELS)
    assert_array_equal(used.detect(image, LABELS).boxes, fresh.detect(image, LABELS).boxes)


def test_detector_resumes_to_identical_weights(tmp_path):
    def run_training(name, listener=None):
        config = TrainConfig(**FPN_SETTINGS, out=tmp_path / name, steps=3, save_every=0, val_share=0)
        return train_detector(config, dataset=create_dataset(3), listener=listener)

    with pytest.raises(KeyboardInterrupt):
        run_training("stopped", RecordingListener(interrupt_step=2))
    assert run_training("stopped").digest == run_training("uninterrupted").digest


def test_detector_trains_on_voc_boxes_without_masks(tmp_path, capsys):
    for directory in ("JPEGImages", "Annotations"):
        (tmp_path / "voc" / directory).mkdir(parents=True)
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    for seed in range(3):
        Image.fromarray(create_sample(seed)[0]).save(tmp_path / "voc" / "JPEGImages" / f"{seed}.jpg")
        detections_per_crop = f"<object><name>ball</name>{box}</object>" * seed
        (tmp_path / "voc" / "Annotations" / f"{seed}.xml").write_text(f"<annotation>{detections_per_crop}</annotation>")
    command_line = "--recipe fpn --backbone test_resnet --no-pretrained --steps 1 --batch-size 2 --detect ball"
    assert main(["train", str(tmp_path / "voc"), "-o", str(tmp_path / "run"), *command_line.split()]) == 0
    assert "contain 3 boxes" in capsys.readouterr().err
    assert Detector.load(tmp_path / "run").classes == ("ball",)
    annotation = tmp_path / "voc/Annotations/2.xml"
    annotation.write_text(annotation.read_text().replace("<xmin>5<", "<xmin>9<", 1))
    assert main(["train", str(tmp_path / "voc"), "-o", str(tmp_path / "run"), *command_line.split()]) == 1
    assert "boxes: different contents" in capsys.readouterr().err


def test_crf_fcn_trains_resumes_and_predicts(detector_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data")
    start = create_tiny_segmenter()
    start.save("fcn")
    command_line = f"train data --recipe crf-fcn --init fcn --detector {detector_run} --steps 3 --batch-size 2 -o joint"
    assert main(command_line.split()) == 0
    model = Segmenter.load("joint")
    assert not torch.equal(model.network.score.weight, start.network.score.weight)
    for before, after in zip(create_recipe_crf().terms, model.crf.terms, strict=True):
        assert type(before) is type(after)
        assert before.weight != after.weight

    config = TrainConfig(data="data", recipe="crf-fcn", init="fcn", detector=str(detector_run), steps=3, batch_size=2)
    with pytest.raises(KeyboardInterrupt):
        train(config.replace(save_every=0), listener=RecordingListener(interrupt_step=2))
    assert train(config).digest == model.digest

    image = create_sample(0)[0]
    assert main(["predict", "data/images/0.png", "-m", "joint", "-o", "mask.png"]) == 0
    detections = Detector.load(detector_run).detect(image, LABELS)
    guide = model.refine_arguments(image)["guide"]
    expected = refine(image, logits=model.logits(image), detections=detections, guide=guide, crf=model.crf)
    assert_array_equal(read_mask("mask.png"), expected.labels)
    assert np.isfinite(model.refine(image).validity[0])
    assert model.predict(image[..., 0]).shape == (64, 64)
    for options in ("--crf psa", "--crf auto", "--crf none", "--detector none", "--alias disc=bar"):
        assert main(f"predict data/images/0.png -m joint -o mask.png {options}".split()) == 0
    assert main(f"predict data/images -m fcn -o masks --detector {detector_run} --crf psa".split()) == 0
    assert main(["evaluate", "data", "--model", "joint", "--crf", "psa"]) == 0


def test_crf_fcn_trains_missing_detector(tmp_path):
    create_tiny_segmenter().save(tmp_path / "fcn")
    settings = {"recipe": "crf-fcn", "init": tmp_path / "fcn", "steps": 1, "batch_size": 2, "pretrained": False}
    model = train(TrainConfig(**settings, out=tmp_path / "a", detector_steps=1), dataset=create_dataset(2))
    assert model.detector.classes == ("disc", "bar")
    assert model.detector.digest == Detector.load(tmp_path / "a" / "detector").digest
    without_detector = train(TrainConfig(**settings, out=tmp_path / "b", detector="none"), dataset=create_dataset(2))
    assert without_detector.detector is None
    assert not any(isinstance(term, ObjectCues) for term in without_detector.crf.terms)


def test_detector_rejects_invalid_arguments(detector_run, tmp_path):
    create_tiny_segmenter().save(tmp_path)
    detector = Detector.load(detector_run)
    for invalid_call, message in [
        (lambda: Segmenter.load(detector_run), "only a detector"),
        (lambda: Detector.load(tmp_path), "without a detector"),
        (lambda: Detector.load(tmp_path / "absent"), "no detector at"),
        (lambda: Detector.load("torchvision/yolo"), "fasterrcnn_resnet50_fpn"),
        (lambda: detector.save(tmp_path), "would replace"),
        (lambda: create_tiny_segmenter().save(detector_run / "best"), "would replace"),
        (lambda: create_tiny_segmenter().replace(labels=["a", "b", "c"], detector=detector), "named like a label"),
        (lambda: TrainConfig(recipe="crf-fcn"), "as init"),
        (lambda: train(TrainConfig(**FPN_SETTINGS), dataset=create_dataset(2)), "train_detector"),
        (
            lambda: train_detector(TrainConfig(**FPN_SETTINGS, detect=["dsic"]), dataset=create_dataset(2)),
            "Did you mean 'disc'",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            invalid_call()


def test_crf_fcn_trains_on_voc(real_data, tmp_path):
    from crispseg.data.formats.voc import LABELS as VOC

    Segmenter(create_network("fcn8s", 21, backbone="test_resnet"), VOC).save(tmp_path / "fcn")
    voc = open_dataset(real_data / "VOC2012")
    data = {"dataset": voc.split("train"), "validation": voc.split("val").subset([0])}
    common = {"steps": 1, "batch_size": 2, "max_side": 256, "crop": 256}
    assert train_detector(TrainConfig(**FPN_SETTINGS | common, out=tmp_path / "fpn"), **data).classes == VOC.names[1:]
    joint = {"recipe": "crf-fcn", "init": tmp_path / "fcn", "detector": str(tmp_path / "fpn")}
    assert train(TrainConfig(**common, **joint, out=tmp_path / "joint"), **data).predict(voc.read_image(0)).max() < 21
