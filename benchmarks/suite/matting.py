"""Matting and cutouts against pymatting, on composites with a known alpha. Needs CRISPSEG_DATA.

`python -m benchmarks.suite.matting` prints the accuracy table of docs/cutouts.md.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.composites import create_composite, create_rough_mask
from benchmarks.suite.case import Case
from crispseg import create_cutout, estimate_alpha

SEED_COUNT = 6


def load_photos() -> list[Image.Image]:
    """Load every second photo. The constants of `estimate_alpha` were chosen on the others."""
    return list(map(Image.open, sorted(Path(os.environ["CRISPSEG_DATA"], "benchmark/photos").iterdir())[1::2]))


def create_trimap(mask: np.ndarray) -> np.ndarray:
    """Mark a band as wide as crispseg's default as unknown."""
    distances = ndimage.distance_transform_edt(mask) + ndimage.distance_transform_edt(~mask) - 0.5
    return np.where(distances <= mask.sum() ** 0.5 / 22, 0.5, mask)


def estimate_with_pymatting(image: np.ndarray, trimap: np.ndarray) -> np.ndarray:
    import pymatting

    return pymatting.estimate_alpha_cf(image / 255, trimap)


def cut_out_with_pymatting(image: np.ndarray, trimap: np.ndarray) -> np.ndarray:
    import pymatting

    alpha = estimate_with_pymatting(image, trimap)
    return np.dstack([pymatting.estimate_foreground_ml(image / 255, alpha), alpha])


def create_job(method: Callable[..., np.ndarray], shape: tuple[int, int]) -> Callable[[], None]:
    def create_arguments(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        image, alpha, _ = create_composite(load_photos(), shape, "hair", seed=100)
        mask = create_rough_mask(alpha, 4)
        return image, mask if method in (estimate_alpha, create_cutout) else create_trimap(mask)

    method(*create_arguments((120, 160)))  # Loads the kernels.
    arguments = create_arguments(shape)

    def run() -> None:
        method(*arguments)

    return run


def generate_cases() -> Iterator[Case]:
    for method, baseline, shape in (
        (estimate_alpha, estimate_with_pymatting, (360, 480)),
        (estimate_alpha, estimate_with_pymatting, (1080, 1440)),
        (create_cutout, cut_out_with_pymatting, (360, 480)),
        (create_cutout, cut_out_with_pymatting, (3000, 4000)),
    ):
        run, run_baseline = (partial(create_job, function, shape) for function in (method, baseline))
        size = f"{shape[0]}x{shape[1]}"
        yield Case(method.__name__, size, run, "pymatting", run_baseline, warm_up=shape[0] < 1000, isolated=True)


def print_accuracy() -> None:
    photos = load_photos()
    print("| Edge | Mask stride | Hard mask | pymatting | `estimate_alpha` |\n|---|--:|--:|--:|--:|")
    for edge, stride in product(("sharp", "blurred", "hair"), (1, 6)):
        errors = []
        for seed in range(100, 100 + SEED_COUNT):
            image, alpha, _ = create_composite(photos, (360, 480), edge, seed)
            mask = create_rough_mask(alpha, stride)
            estimates = mask, estimate_with_pymatting(image, create_trimap(mask)), estimate_alpha(image, mask)
            errors.append([np.abs(estimate - alpha).sum() for estimate in estimates])
        print(f"| {edge} | {stride} |", " | ".join(f"{error:,.0f}" for error in np.mean(errors, axis=0)), "|")


if __name__ == "__main__":
    print_accuracy()
