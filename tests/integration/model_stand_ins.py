"""Stand-ins for the models in docs/recipes.md that CI cannot install or download, with the same output formats."""

import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import masks_to_boxes


def install_stand_ins(monkeypatch):
    """Patch the libraries, and write nnU-Net's files. Every output is derived from the sample's rough.png."""
    masks = torch.tensor(np.array(Image.open("rough.png")) == np.array([1, 2])[:, None, None])
    class_ids, scores, boxes = torch.tensor([1, 2]), torch.tensor([0.9, 0.8]), masks_to_boxes(masks)

    def predict_yolo(path):
        return [
            SimpleNamespace(
                orig_img=np.array(Image.open(path))[..., ::-1],
                orig_shape=masks.shape[1:],
                names={1: "lawn", 2: "ball"},
                boxes=SimpleNamespace(cls=class_ids.float(), conf=scores),
                masks=SimpleNamespace(data=functional.interpolate(masks[None].byte(), (480, 640))[0]),
            )
        ]

    def predict_mask_rcnn(images):
        crops = [mask[None, None, y0:y1, x0:x1] for mask, (x0, y0, x1, y1) in zip(masks, boxes.long(), strict=True)]
        probs = torch.cat([functional.adaptive_avg_pool2d(crop.float(), 28) for crop in crops])
        pasted = paste_masks_in_image(probs, boxes, images[0].shape[1:])
        return [{"boxes": boxes, "labels": class_ids, "scores": scores, "masks": pasted}]

    def remove_background(image, only_mask):
        return Image.fromarray(masks[1].numpy()).convert("L")

    monkeypatch.setitem(sys.modules, "ultralytics", SimpleNamespace(YOLO=lambda weights: predict_yolo))
    monkeypatch.setitem(sys.modules, "rembg", SimpleNamespace(remove=remove_background))
    mask_rcnn = SimpleNamespace(eval=lambda: predict_mask_rcnn)
    monkeypatch.setattr(detection, "maskrcnn_resnet50_fpn", lambda **options: mask_rcnn)

    distances = np.linalg.norm(np.indices((16, 20, 24)) - np.array([7, 9, 13])[:, None, None, None], axis=0)
    regions = 0.1 + 0.8 * (distances < np.array([7, 4])[:, None, None, None])
    scan = nibabel.Nifti1Image((300 * regions.sum(axis=0).T).astype(np.int16), np.eye(4))
    for image_directory, scores_directory, probs in (
        ("imagesTs", "predictions", np.array([1 - regions[0], regions[0]])),
        ("brats", "brats", regions),
    ):
        for directory in (image_directory, scores_directory):
            Path(directory).mkdir(exist_ok=True)
        nibabel.save(scan, f"{image_directory}/case_0000.nii.gz")
        np.savez(f"{scores_directory}/case.npz", probabilities=probs.astype(np.float32))
        Path(scores_directory, "case.pkl").touch()
