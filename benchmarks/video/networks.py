"""Two small networks that score each frame by itself: a linear head on DINOv2, and an FPN decoder on ResNet-18."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel

type Sample = tuple[np.ndarray, np.ndarray]
"""An RGB image and its binary mask."""
type Predictor = Callable[[np.ndarray], np.ndarray]

STEP_COUNT, WIDTH, CROP_CELLS = 200, 48, 7


def normalize_image(image: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return F.interpolate(torch.tensor(pixels).float().permute(2, 0, 1)[None], list(shape), mode="bilinear")


def fit_dinov2(samples: Sequence[Sample]) -> Predictor:
    """Fit a linear head on the frozen features of every second sample. Its logits have a stride of 14."""
    backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval().requires_grad_(False)

    def extract_features(image: np.ndarray) -> torch.Tensor:
        cells = [round(side / 14) for side in image.shape[:2]]
        tokens = backbone(normalize_image(image, [14 * count for count in cells])).last_hidden_state
        return tokens[0, 1:].reshape(*cells, -1)

    features, fractions = [], []
    for image, mask in samples[::2]:
        features.append((cells := extract_features(image)).flatten(0, 1))
        fractions.append(F.adaptive_avg_pool2d(torch.tensor(mask)[None].float(), cells.shape[:2]).flatten())
    inputs, targets, head = torch.cat(features), torch.cat(fractions), nn.Linear(384, 2)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=80, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(inputs), torch.stack([1 - targets, targets], 1)) + 1e-4 * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return lambda image: head(extract_features(image)).permute(2, 0, 1).detach().numpy()


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(channel_count, WIDTH, 1) for channel_count in (512, 256, 128, 64))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU()) for _ in range(4)
        )
        self.head = nn.Conv2d(WIDTH, 2, 1)

    def forward(self, levels: Sequence[torch.Tensor]) -> torch.Tensor:
        hidden = None
        for level, lateral, block in zip(levels[::-1], self.laterals, self.blocks, strict=True):
            upsampled = 0 if hidden is None else F.interpolate(hidden, level.shape[2:], mode="bilinear")
            hidden = block(lateral(level) + upsampled)
        return self.head(hidden)


def fit_fpn(samples: Sequence[Sample]) -> Predictor:
    """Train a decoder on random crops of frozen features. Its logits have a stride of 4."""
    encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
    encoder.eval().requires_grad_(False)

    def encode_image(image: np.ndarray) -> list[torch.Tensor]:
        return encoder(normalize_image(image, [32 * max(CROP_CELLS, round(side / 32)) for side in image.shape[:2]]))

    def crop_sample(arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        top, left = (random.randint(0, side - CROP_CELLS) for side in arrays[3].shape[2:])
        return [
            array[..., top * scale : (top + CROP_CELLS) * scale, left * scale : (left + CROP_CELLS) * scale]
            for array, scale in zip(arrays, (8, 4, 2, 1, 8), strict=True)
        ]

    encoded = []
    for image, mask in samples:
        levels = encode_image(image)
        target = F.interpolate(torch.tensor(mask)[None, None].float(), levels[0].shape[2:], mode="nearest-exact")
        encoded.append([*levels, target[0].long()])
    decoder = Decoder()
    optimizer = torch.optim.AdamW(decoder.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEP_COUNT, pct_start=0.1)
    for _ in range(STEP_COUNT):
        *levels, targets = map(torch.cat, zip(*map(crop_sample, random.choices(encoded, k=6)), strict=True))
        logits = decoder(levels)
        probs, one_hot = logits.softmax(1), torch.stack([1 - targets, targets], 1)
        dice = ((2 * (probs * one_hot).sum((0, 2, 3)) + 1) / ((probs + one_hot).sum((0, 2, 3)) + 1)).mean()
        optimizer.zero_grad()
        (F.cross_entropy(logits, targets) + 1 - dice).backward()
        optimizer.step()
        schedule.step()
    decoder.eval().requires_grad_(False)
    return lambda image: decoder(encode_image(image))[0].numpy()


def fit_network(name: str, samples: Sequence[Sample]) -> Predictor:
    random.seed(0)
    torch.manual_seed(0)
    return {"dinov2": fit_dinov2, "fpn": fit_fpn}[name](samples)
