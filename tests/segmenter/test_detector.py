import json
from pathlib import Path

import torch
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import Detections, Detector
from tests.training.helpers import (
    LABELS,
    create_sample,
)


def test_torchvision_detector_matches_torchvision(monkeypatch, tmp_path):
    import torchvision
    from torchvision.models import WeightsEnum

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.manual_seed(0)
    weights = torchvision.models.get_model(name, weights_backbone=None).state_dict()
    weights = {key: value for key, value in weights.items() if "num_batches" not in key}
    weights["roi_heads.box_predictor.cls_score.bias"][1] = 5
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    Detector.load(f"torchvision/{name}").save(tmp_path)
    image = create_sample(0)[0]
    detections = Detector.load(tmp_path).detect(image, ["road", "pedestrian"])
    with torch.no_grad():
        expected = torchvision.models.get_model(name, weights="COCO_V1").eval()(
            [torch.tensor(image).permute(2, 0, 1) / 255]
        )[0]
    assert len(detections) == len(expected["boxes"]) > 0
    assert_allclose(detections.scores, expected["scores"], atol=1e-4)


def test_transformers_detector_reloads_without_source(tmp_path):
    from transformers import YolosConfig, YolosForObjectDetection, YolosImageProcessor

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = YolosConfig(**sizes, image_size=[64, 64], num_detection_tokens=5, id2label={0: "bar", 1: "disc"})
    model, processor = YolosForObjectDetection(config).eval(), YolosImageProcessor(size={"height": 64, "width": 64})
    for component in (model, processor):
        component.save_pretrained(tmp_path / "source")
    Detector.load(tmp_path / "source").save(tmp_path / "saved")
    (tmp_path / "source").rename(tmp_path / "moved")
    image = create_sample(0, (48, 80))[0]
    output = processor.post_process_object_detection(model(**processor(image, return_tensors="pt")), 0.05, [(48, 80)])
    expected = Detections.from_transformers(output, classes=config.id2label, labels=LABELS)
    detections = Detector.load(tmp_path / "saved", precision="fp32").detect(image, LABELS)
    assert len(detections) == 5
    assert_allclose(detections.boxes, expected.boxes, atol=1e-3)
    assert_array_equal(detections.class_ids, expected.class_ids)
    assert json.loads(Path(tmp_path / "saved" / "segmenter.json").read_text())["version"] == 1


def test_detr_detects_person():
    from skimage import data

    detections = Detector.load("facebook/detr-resnet-50").detect(data.astronaut(), ["Road", "Pedestrian"])
    best = detections[detections.scores.argmax()]
    assert (best.class_ids[0], best.scores[0] > 0.9) == (1, True)
    assert_allclose(best.boxes[0], [20, 15, 365, 512], atol=25)
