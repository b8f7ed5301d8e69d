"""Checks of the HyperSeg implementation: its capacity, its signal layout, and inference on whole images."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.experiments import scale_steps
from benchmarks.networks.plan import HYPERSEG, PAPER_TASK
from benchmarks.networks.training import LogListener
from benchmarks.scoring import score_rows
from crispseg.data import Dataset, Sample, open_dataset
from crispseg.nn.networks import hyperseg
from crispseg.segmenter import Segmenter
from crispseg.training import TrainConfig, train

OVERFIT_IMAGE_COUNT, OVERFIT_SHAPE, OVERFIT_STEPS = 8, (128, 192), 300
_NO_REGULARIZATION = {"scale": (1, 1), "flip": False, "jitter": 0, "weight_decay": 0, "loss_stride": 1}


def select_signal_layout(*, is_shared: bool) -> AbstractContextManager[object]:
    """With `is_shared`, every level of HyperSeg-S reads the signal from channel 0, as in the authors' released code."""

    def compute_shared_signal(head: hyperseg.ContextHead, features: torch.Tensor) -> torch.Tensor:
        local = head.reduce(features)
        return torch.cat([local[:, : level.signal_channels] for level in hyperseg.LAYOUTS["small"]], 1)

    return patch.object(hyperseg.ContextHead, "forward", compute_shared_signal) if is_shared else nullcontext()


def overfit_images(data: Path, out: Path, factor: float) -> dict[str, Any]:
    """Train on evenly spaced, downscaled training images without augmentation, and score those same images."""
    camvid = open_dataset(data / "CamVid", "train", **PAPER_TASK)
    indices = np.linspace(0, len(camvid) - 1, OVERFIT_IMAGE_COUNT).astype(int).tolist()
    samples = [
        (name, _resize_array(image, Image.Resampling.BILINEAR), _resize_array(mask, Image.Resampling.NEAREST))
        for name, image, mask in camvid.subset(indices)
    ]
    dataset, steps = Dataset.from_samples(samples, camvid.labels), scale_steps(OVERFIT_STEPS, factor)
    settings = HYPERSEG | _NO_REGULARIZATION | {"lr": 1e-2, "batch_size": len(dataset), "crop": OVERFIT_SHAPE}
    config = TrainConfig(out=out / "overfit", steps=steps, val_share=0, **settings)
    segmenter = train(config, dataset=dataset, listener=LogListener())
    row = score_rows(dataset, {"training": lambda sample: segmenter.predict(sample.image)})["training"]
    return row | {"images": len(dataset), "shape": OVERFIT_SHAPE, "steps": steps}


def _resize_array(array: np.ndarray, resample: Image.Resampling) -> np.ndarray:
    return np.array(Image.fromarray(array).resize(OVERFIT_SHAPE[::-1], resample))


def compare_inference_modes(config: TrainConfig) -> dict[str, Any]:
    """Score one model on the validation images: whole, with other positional encodings, and in windows."""
    segmenter, val = Segmenter.load(config.out / "last"), open_dataset(config.data, "val", **PAPER_TASK)
    windowed = segmenter.replace(preprocessing=segmenter.preprocessing.model_copy(update={"window": config.crop[0]}))
    create_encoding = hyperseg._create_position_encoding

    def predict_without_encoding(sample: Sample) -> np.ndarray:
        with patch.object(hyperseg, "_create_position_encoding", lambda maps: torch.zeros_like(create_encoding(maps))):
            return segmenter.predict(sample.image)

    methods = {
        "whole": lambda sample: segmenter.predict(sample.image),
        "no-position": predict_without_encoding,
        "windows": lambda sample: windowed.predict(sample.image),
    }
    return {"images": len(val), "rows": score_rows(val, methods)}
