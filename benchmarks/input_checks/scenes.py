"""Labeled photos of the accuracy benchmark, in both orientations and with small objects too."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.accuracy.sets import IGNORE_INDEX, get_data_path


class Scene(NamedTuple):
    set_name: str
    image: np.ndarray
    truth: np.ndarray


def resize_plane(plane: np.ndarray, shape: tuple[int, ...], method: int = Image.BILINEAR) -> np.ndarray:
    return np.array(Image.fromarray(plane.astype(np.float32)).resize(shape[::-1], method))


def create_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], cell_count: int) -> np.ndarray:
    """Return Gaussian noise that is interpolated from `cell_count` cells along the longer side."""
    cell_shape = [max(2, size * cell_count // max(shape)) for size in shape]
    return resize_plane(rng.normal(size=cell_shape), shape, Image.BICUBIC)


def list_image_paths(set_name: str, split: str) -> list[Path]:
    return sorted(get_data_path(f"benchmark/sets/{set_name}/{split}").glob("*.jpg"))


def read_scene(path: Path) -> Scene:
    truth = np.array(Image.open(path.with_suffix(".png")))
    return Scene(path.parts[-3], np.array(Image.open(path).convert("RGB")), truth * (truth != IGNORE_INDEX))


def iterate_binary_scenes(paths: list[Path], rng: np.random.Generator) -> Iterator[Scene]:
    """Yield the foreground of each image. Every second one is transposed, and every third one has a small object."""
    photo_paths = sorted(get_data_path("benchmark/photos").iterdir())
    for index, path in enumerate(paths):
        set_name, image, truth = read_scene(path)
        mask = truth > 0
        if index % 3 == 2 and set_name != "CrackForest":
            image, mask = _paste_small_object(image, mask, photo_paths[rng.integers(len(photo_paths))], rng)
        if index % 2:
            image, mask = np.ascontiguousarray(image.swapaxes(0, 1)), mask.T
        if mask.any():
            yield Scene(set_name, image, mask)


def _paste_small_object(
    image: np.ndarray, mask: np.ndarray, photo_path: Path, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    size = np.array(mask.shape[::-1])
    object_size = (size * rng.uniform(0.2, 0.4)).astype(int)
    corner = tuple(rng.integers(size - object_size).tolist())
    alpha = Image.fromarray(mask * np.uint8(255)).resize(tuple(object_size))
    photo, pasted_mask = Image.open(photo_path).convert("RGB").resize(tuple(size)), Image.new("L", tuple(size))
    photo.paste(Image.fromarray(image).resize(tuple(object_size)), corner, alpha)
    pasted_mask.paste(alpha, corner)
    return np.array(photo), np.array(pasted_mask) > 127
