"""Scores of padded and of plainly resized images: simulated ones, and those of real networks."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.accuracy.sets import load_examples
from benchmarks.input_checks.scenes import (
    create_smooth_noise,
    iterate_binary_scenes,
    list_image_paths,
    read_scene,
    resize_plane,
)
from crispseg.core.alignment import ContentBox
from crispseg.core.letterbox import parse_letterbox

_MIN_ELONGATION = 1.15
_SIMULATED_MODELS = {
    "YOLO, square": (160, 160, ["center"]),
    "SAM": (256, 256, ["top-left"]),
    "YOLO, stride 32": (160, 8, ["center"]),
    "U-Net, stride 32": (None, 8, ["center", "top-left"]),
}
"""The longer side of the content (None for a quarter of the image's), the multiple to which it is padded, and how."""
_NETWORK_SIZE, _NETWORK_STRIDE, _PROBE_IMAGE_COUNT = 256, 4, 10


class PlacedScores(NamedTuple):
    source: str
    box: ContentBox | None
    """The true placement, or None for a plain resize."""
    logits: np.ndarray


type PlacedImage = tuple[np.ndarray, list[PlacedScores]]


def simulate_models(set_name: str, split: str, image_count: int) -> Iterator[PlacedImage]:
    """Distort true masks, and pad or resize them as each of `_SIMULATED_MODELS` would."""
    rng = np.random.default_rng(0)
    for _, image, mask in iterate_binary_scenes(list_image_paths(set_name, split)[:image_count], rng):
        if max(mask.shape) < _MIN_ELONGATION * min(mask.shape):
            continue
        # Otherwise most sides would be multiples of 32 already.
        window = tuple(slice(size // 4 * 4 - 4 * rng.integers(8)) for size in mask.shape)
        image, mask, cases = image[window].copy(), mask[window], []
        for source, (side, multiple, letterboxes) in _SIMULATED_MODELS.items():
            shape = tuple(round(size * side / max(mask.shape)) if side else size // 4 for size in mask.shape)
            cell_shape, letterbox = tuple(ceil(size / multiple) * multiple for size in shape), rng.choice(letterboxes)
            if sum(cell_shape) - sum(shape) < 2:
                continue
            logits, amplitude = _distort_mask(mask, shape, rng), rng.choice([0, 0.5, 1, 1.5])
            noise = amplitude * (
                create_smooth_noise(rng, cell_shape, 12) + 0.3 * create_smooth_noise(rng, cell_shape, 60)
            )
            style = rng.choice(["noise", "noise", "offset", "flat", "leak", *["reflect"] * 3 * (side is None)])
            padded, box = _pad_logits(logits, noise, letterbox, style)
            for true_box, plane in ((None, resize_plane(logits, cell_shape) + noise), (box, padded)):
                cases.append(PlacedScores(f"Simulated {source}", true_box, plane[None].astype(np.float16)))
        yield image, cases


def resize_benchmark_scores(set_name: str) -> Iterator[PlacedImage]:
    """Resize the logits of the benchmark's networks to a square."""
    for example in load_examples(set_name):
        if max(example.truth.shape) >= _MIN_ELONGATION * min(example.truth.shape):
            cases = []
            for network in ("dinov2", "fpn"):
                logits = example.read_logits(network)
                square = np.stack([resize_plane(plane, (max(plane.shape),) * 2) for plane in logits])
                cases.append(PlacedScores("DINOv2 and FPN, square", None, square.astype(np.float16)))
            yield example.image, cases


def run_linear_probe(set_name: str, split: str, image_count: int) -> Iterator[PlacedImage]:
    """Fit a linear head on ResNet-18's features, and run it on padded and on resized images."""
    import timm
    import torch

    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
    backbone = backbone.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def compute_features(image: np.ndarray) -> list[torch.Tensor]:
        return backbone((torch.tensor(image[None]).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225)

    def resize_tensor(planes: torch.Tensor, side: int) -> torch.Tensor:
        return torch.nn.functional.interpolate(planes, (side, side), mode="bilinear")[0]

    rows, targets = [], []
    for index, path in enumerate(list_image_paths(set_name, "train")[-_PROBE_IMAGE_COUNT:]):
        (_, image, truth), letterbox = read_scene(path), ("stretch", "center")[index % 2]
        levels = compute_features(_place_image(image, letterbox, 114))
        rows.append(torch.cat([resize_tensor(level, 32) for level in levels]).flatten(1).T)
        targets.append(resize_plane(_place_image((truth > 0) * np.uint8(255), letterbox, 0) / 255, (32, 32)).ravel())
    features, target = torch.cat(rows), torch.tensor(np.concatenate(targets))
    sample_weights = torch.where(target > 0.5, (0.2 / target.mean()).clamp(1, 6), 1)
    features = torch.cat([features, torch.full((len(features), 1), 10)], 1)
    weighted = features.T * sample_weights
    gram = weighted @ features
    weights = torch.linalg.solve(gram + 0.1 * gram.diag().median() * torch.eye(len(gram)), weighted @ target)
    heads = weights[:-1].split([level.shape[1] for level in levels])

    for index, path in enumerate(list_image_paths(set_name, split)[:image_count]):
        image, cases = read_scene(path).image, []
        if max(image.shape[:2]) < _MIN_ELONGATION * min(image.shape[:2]):
            continue
        for letterbox, fill in (("stretch", 0), (("center", 114), ("top-left", 0), ("top-left", 115))[index % 3]):
            levels = compute_features(_place_image(image, letterbox, fill))
            scores = 10 * weights[-1] + sum(
                resize_tensor(torch.einsum("c,bchw->bhw", head, level)[None], _NETWORK_SIZE // _NETWORK_STRIDE)
                for head, level in zip(heads, levels, strict=True)
            )
            box = parse_letterbox(letterbox, image.shape[:2], tuple(scores.shape[1:]))
            cases.append(PlacedScores("ResNet-18, square", box, (12 * scores - 6).numpy().astype(np.float16)))
        yield image, cases


def _place_image(image: np.ndarray, letterbox: str, fill: int) -> np.ndarray:
    source, side = Image.fromarray(image), _NETWORK_SIZE
    size = [side if letterbox == "stretch" else round(length * side / max(source.size)) for length in source.size]
    canvas = Image.fromarray(np.full((side, side, *image.shape[2:]), fill, np.uint8))
    canvas.paste(source.resize(size, Image.BILINEAR), [(side - n) // 2 * (letterbox == "center") for n in size])
    return np.array(canvas)


def _distort_mask(mask: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return logits in -8..8 whose boundaries are displaced by up to a few cells."""
    error = rng.uniform(0.3, 2) * max(shape) / 160 * (0.5 if mask.mean() < 0.05 else 1)
    indices = [
        np.rint(grid + error * create_smooth_noise(rng, shape, 10)).astype(int).clip(0, size - 1)
        for grid, size in zip(np.indices(shape), shape, strict=True)
    ]
    plane = gaussian_filter(resize_plane(mask, shape)[*indices], rng.uniform(0.5, 1.5))
    gain = 1 if plane.max() > 0.9 else 2 / max(plane.max(), 1e-3)  # Thin structures would fade otherwise.
    return 16 * (gain * plane).clip(0, 1) - 8


def _pad_logits(logits: np.ndarray, noise: np.ndarray, letterbox: str, style: str) -> tuple[np.ndarray, ContentBox]:
    """Pad to the shape of `noise`. The padding has the same noise, a lower level, less noise, or objects."""
    excesses = np.subtract(noise.shape, logits.shape)
    widths = [(excess // 2, excess - excess // 2) if letterbox == "center" else (0, excess) for excess in excesses]
    is_content, padded = np.pad(np.ones(logits.shape, bool), widths), np.pad(logits, widths, constant_values=-8)
    if style == "leak":
        decay = np.minimum(1, 2 * gaussian_filter(is_content.astype(np.float32), max(noise.shape) / 30))
        padded = np.where(is_content, padded, (np.pad(logits, widths, "edge") + 8) * decay - 8)
    elif style == "reflect":
        padded = np.pad(logits, widths, "symmetric")
    box = tuple((float(start), float(start + size)) for (start, _), size in zip(widths, logits.shape, strict=True))
    return padded + np.where(is_content, noise, {"flat": 0.1 * noise, "offset": noise - 3}.get(style, noise)), box
