"""Data loading, a training step and prediction, beside the loops that a user would write for the same network."""

import copy
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from segmentation_models_pytorch.losses import DiceLoss
from skimage import data as pictures
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.suite.case import Case
from crispseg.core.labels import LabelSet
from crispseg.data import open_dataset
from crispseg.nn import Network, create_network
from crispseg.segmenter import Preprocessing, Segmenter
from crispseg.training import TrainConfig
from crispseg.training.crops import CropBatch, CropLoader
from crispseg.training.objectives import CropObjective
from crispseg.training.optimizers import create_optimizer

CLASS_COUNT = 21
LOOPS = {False: "PyTorch loop, float32", True: "PyTorch loop, bfloat16 and channels-last"}
SCRIPT = """
import sys, torch, segmentation_models_pytorch as smp
from PIL import Image
from torchvision.io import decode_image
model = smp.from_pretrained(sys.argv[1]).eval()
with torch.inference_mode():
    labels = model(decode_image(sys.argv[2])[None] / 255)[0].argmax(0)
Image.fromarray(labels.byte().numpy()).save(sys.argv[3])
"""


def _create_photo(height: int, width: int) -> np.ndarray:
    return np.array(Image.fromarray(pictures.astronaut()).resize((width, height), Image.Resampling.BILINEAR))


def _write_data(directory: Path, shape: tuple[int, int], suffix: str) -> Path:
    photo = _create_photo(*shape)
    for kind, pixels, extension in (("images", photo, suffix), ("masks", photo[..., 0] // 13, ".png")):
        (directory / kind).mkdir(parents=True)
        Image.fromarray(pixels).save(directory / kind / f"0{extension}", compress_level=1)
    return directory


def _generate_loading_cases(directory: Path, shape: tuple[int, int], suffix: str) -> Iterator[Case]:
    dataset = open_dataset(_write_data(directory, shape, suffix), mask_values="ids")
    batches, steps = CropLoader(dataset, TrainConfig(), Preprocessing(), 3), itertools.count()
    side = 256**2 / (shape[0] * shape[1])
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(256, scale=(side / 1.5**2, side / 0.75**2), ratio=(1, 1)),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.3, 0.3, 0.3),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
        ]
    )

    def read_sample() -> tuple[Any, Any]:
        image, mask = decode_image(directory / f"images/0{suffix}"), decode_image(directory / "masks/0.png")
        return tv_tensors.Image(image), tv_tensors.Mask(mask)

    def run_baseline(sample: Callable[[], Any]) -> Any:
        return torch.utils.data.default_collate([augment(*sample()) for _ in range(8)])

    feature, size, cached_sample = (
        "Data loading, after the first epoch",
        f"8 crops of {shape[0]}x{shape[1]} images",
        read_sample(),
    )
    for name, sample in (("from files", read_sample), ("from memory", lambda: cached_sample)):
        baseline = f"torchvision transforms, {name}"
        yield Case(feature, size, lambda: batches.load_batch(next(steps)), baseline, partial(run_baseline, sample))


def _copy_for_baseline(network: Network, tuned: bool) -> tuple[Network, Any]:
    layout = torch.channels_last if tuned else torch.contiguous_format
    return copy.deepcopy(network).to(memory_format=layout), layout


def _generate_step_cases(segmenter: Segmenter, batch_size: int, side: int) -> Iterator[Case]:
    images, labels = torch.rand(batch_size, 3, side, side), torch.randint(CLASS_COUNT, (batch_size, side, side))
    crops = CropBatch(
        images.contiguous(memory_format=torch.channels_last), labels, torch.ones(batch_size), torch.empty(0)
    )
    objective = CropObjective(segmenter.replace(network=copy.deepcopy(segmenter.network)), TrainConfig()).train()
    optimizer, dice = create_optimizer(objective, [], TrainConfig()), DiceLoss("multiclass")

    def run() -> None:
        objective(crops).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run_baseline(network: Network, layout: Any, adam: torch.optim.Optimizer, tuned: bool) -> None:
        with torch.autocast("cpu", enabled=tuned):
            logits = network.train()(images.contiguous(memory_format=layout))
        (F.cross_entropy(logits, labels) + dice(logits, labels)).backward()
        adam.step()
        adam.zero_grad()

    for tuned, name in LOOPS.items():
        network, layout = _copy_for_baseline(segmenter.network, tuned)
        step = partial(run_baseline, network, layout, torch.optim.AdamW(network.parameters()), tuned)
        size = f"{batch_size} crops of {side}x{side}, FCN-8s"
        yield Case("Training step", size, run, f"{name}, Dice of smp", step)


def _generate_prediction_cases(segmenter: Segmenter, shape: tuple[int, int]) -> Iterator[Case]:
    photo, working_shape = _create_photo(*shape), segmenter.preprocessing.compute_input_shape(shape)

    @torch.inference_mode()
    def run_baseline(network: Network, layout: Any, tuned: bool) -> np.ndarray:
        pixels = v2.functional.resize(torch.from_numpy(photo).permute(2, 0, 1), list(working_shape))[None] / 255
        with torch.autocast("cpu", enabled=tuned):
            logits = network(pixels.contiguous(memory_format=layout))
        return (
            (logits if working_shape == shape else F.interpolate(logits, shape, mode="bilinear"))[0].argmax(0).numpy()
        )

    for tuned, name in LOOPS.items():
        if working_shape == shape or tuned:
            yield Case(
                "Segmenter.predict",
                f"{shape[0]}x{shape[1]}, {CLASS_COUNT} labels, FCN-8s",
                partial(segmenter.predict, photo),
                name,
                partial(run_baseline, *_copy_for_baseline(segmenter.network, tuned), tuned),
                agreement=lambda actual, run_baseline: (actual == run_baseline).mean(),
            )


def _create_process_case(segmenter: Segmenter, directory: Path) -> Case:
    import segmentation_models_pytorch as smp

    segmenter.save(directory / "model")
    smp.FPN("resnet18", encoder_weights=None, classes=CLASS_COUNT).save_pretrained(directory / "baseline")
    Image.fromarray(_create_photo(384, 512)).save(directory / "photo.jpg")
    commands = "-m crispseg predict photo.jpg -m model", "script.py baseline photo.jpg mask.png"
    (directory / "script.py").write_text(SCRIPT, encoding="utf-8")
    run, run_baseline = (
        partial(subprocess.run, [sys.executable, *command.split()], cwd=directory, check=True, capture_output=True)
        for command in commands
    )
    baseline = "a script with smp's FPN on the same backbone"
    return Case("crispseg predict, whole process", "384x512", run, baseline, run_baseline, warm_up=False)


def _create_untrained_segmenter() -> Segmenter:
    """With batch-norm statistics from a photo, its masks have at least as many boundaries as a trained one's."""
    torch.manual_seed(0)
    network = create_network("fcn8s", CLASS_COUNT, backbone="resnet18")
    photo = Preprocessing().to_tensor(_create_photo(256, 256), 3)[None]
    torch.optim.swa_utils.update_bn([photo], network)
    return Segmenter(
        network.eval(), LabelSet.numbered(CLASS_COUNT), preprocessing=Preprocessing(max_side=1024), device="cpu"
    )


def generate_cases() -> Iterator[Case]:
    segmenter = _create_untrained_segmenter()
    with tempfile.TemporaryDirectory() as name:
        yield from _generate_loading_cases(Path(name, "small"), (360, 480), ".png")
        yield from _generate_loading_cases(Path(name, "large"), (1024, 2048), ".jpg")
        yield from _generate_step_cases(segmenter, 2, 96)
        yield from _generate_step_cases(segmenter, 8, 256)
        for shape in ((96, 128), (360, 480), (2000, 3000)):
            yield from _generate_prediction_cases(segmenter, shape)
        yield _create_process_case(segmenter, Path(name))
