"""Images and logits for timing the engine: real ones, and others made from them at other sizes.

Profile on CamVid's validation photos, so that these stay independent.
"""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from crispseg.refinement import upsample_scores

Sample = tuple[np.ndarray, np.ndarray]

_DIRECTORIES = {
    "CamVid": ("scores/CamVid/test", "CamVid/test"),
    "CrackForest": ("scores/CrackForest", "CrackForest/images"),
    "Clothing": ("benchmark/scores/Clothing/dinov2", "benchmark/sets/Clothing/test"),
    "ECSSD": ("benchmark/scores/ECSSD/dinov2", "benchmark/sets/ECSSD/test"),
    "VOC": ("scores/VOC2012", "VOC2012/JPEGImages"),
}


def load_coarse_samples(name: str, sample_count: int) -> list[Sample]:
    """Load evenly spaced photos of a data set, with their logits at a stride of 14."""
    scores, photos = (Path(os.environ["CRISPSEG_DATA"], directory) for directory in _DIRECTORIES[name])
    files = sorted(scores.glob("*.npy"))
    selected_files = [files[(5 * n + 1) * len(files) // (5 * sample_count)] for n in range(sample_count)]
    # A JPEG photo sorts before the PNG mask of the same name.
    images = [np.array(Image.open(min(photos.glob(f"{file.stem}.*"))).convert("RGB")) for file in selected_files]
    return [(image, np.load(file).astype(np.float32)) for image, file in zip(images, selected_files, strict=True)]


def load_samples(name: str, sample_count: int = 6) -> list[Sample]:
    return [
        (image, upsample_scores(logits, image.shape[:2])) for image, logits in load_coarse_samples(name, sample_count)
    ]


def create_label_subsets(label_count: int) -> list[Sample]:
    """Keep the most frequent labels of each street scene, so that all of them are present."""
    return [
        (image, logits[np.argsort(-np.bincount(logits.argmax(axis=0).ravel(), minlength=len(logits)))[:label_count]])
        for image, logits in load_samples("CamVid", 4)
    ]


def create_150_label_samples() -> list[Sample]:
    rng, samples = np.random.default_rng(0), []
    for image, logits in load_coarse_samples("CamVid", 2):
        extra_logits = logits.min(axis=0) + rng.standard_normal((139, *logits.shape[1:]), np.float32)
        samples.append((image, np.concatenate([logits, extra_logits])[rng.permutation(150)]))
    return samples


def create_crops() -> list[Sample]:
    """Crop street scenes to 32x128, with two labels: the crop's most frequent class, and the rest."""
    samples = []
    for image, logits in load_samples("CamVid", 20):
        crop = logits[:, 160:192, 176:304]
        majority_label = np.bincount(crop.argmax(axis=0).ravel()).argmax()
        binary_logits = np.stack([np.delete(crop, majority_label, axis=0).max(axis=0), crop[majority_label]])
        samples.append((image[160:192, 176:304].copy(), binary_logits))
    return samples


def create_enlarged_sample(name: str, height: int, width: int) -> list[Sample]:
    """Upsample one photo. Added noise replaces the sensor noise that upsampling removes."""
    [(image, logits)] = load_coarse_samples(name, 1)
    large, rng = np.array(Image.fromarray(image).resize((width, height), Image.BICUBIC)), np.random.default_rng(0)
    for row in large:
        row[:] = (row + rng.normal(0.5, 2, row.shape)).clip(0, 255)
    return [(large, upsample_scores(logits, (height, width)))]


def create_mosaic(row_count: int, column_count: int) -> list[Sample]:
    images, logits = zip(*load_samples("CamVid", row_count * column_count), strict=True)
    image = np.vstack([np.hstack(images[row::row_count]) for row in range(row_count)])
    return [(image, np.block([list(logits[row::row_count]) for row in range(row_count)]))]


def create_volume() -> list[Sample]:
    """Create bright blobs in a noisy grayscale volume, and logits that locate them approximately."""
    rng, shape = np.random.default_rng(0), (120, 150, 100)
    truth, error = upsample_scores(rng.standard_normal((2, 6, 8, 5)), shape)
    gray = 70 + 70 * (truth > 0.4) + rng.normal(0, 8, shape)
    score = 8 * (truth - 0.4) + 2 * error
    return [(gray.clip(0, 255).astype(np.uint8), np.stack([-score, score]) / 2)]


def create_eight_channel_samples() -> list[Sample]:
    """Add five channels, each a linear combination of the colors plus noise."""
    rng, samples = np.random.default_rng(0), []
    for image, logits in load_samples("CamVid", 1):
        extra_channels = image @ rng.dirichlet(np.ones(3), 5).T + rng.normal(0, 2, (*image.shape[:2], 5))
        samples.append((np.dstack([image, extra_channels.clip(0, 255).astype(np.uint8)]), logits))
    return samples


def create_uncertain_samples(name: str, factor: float, noise: float) -> list[Sample]:
    rng = np.random.default_rng(0)
    return [
        (image, factor * logits + noise * rng.standard_normal(logits.shape, np.float32))
        for image, logits in load_samples(name, 2)
    ]
