"""Two-label GeoTIFFs of growing size, refined with the default settings."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window
from scipy.special import softmax

from benchmarks.files.processes import CRISPSEG, measure_command
from crispseg.io import read_image, read_mask
from crispseg.io.lazy_array import iterate_windows
from crispseg.refinement import upsample_scores
from crispseg.utils.atomic_write import write_atomically

_ROAD, _STRIDE = 3, 10
_AGREEMENT_SIDE, _AGREEMENT_TILE = 4000, 1000


def write_mosaic(root: Path, side: int) -> tuple[object, ...]:
    """Lay CamVid's photos side by side, with a network's coarse probability of the road. Returns the command."""
    data, photos, roads = Path(os.environ["CRISPSEG_DATA"]), [], []
    for path in sorted(data.glob("scores/CamVid/*/*.npy"))[::4]:
        photos.append(np.moveaxis(read_image(data / "CamVid" / path.parent.name / f"{path.stem}.png"), -1, 0))
        logits = upsample_scores(np.load(path), (360 // _STRIDE, 480 // _STRIDE))
        roads.append(softmax(logits, axis=0)[[_ROAD]])
    paths = root / f"image-{side}.tif", root / f"road-{side}.tif"
    for path, patches, stride in zip(paths, (photos, roads), (1, _STRIDE), strict=True):
        if not path.exists():
            _write_patches(path, patches, side // stride, 0.5 * stride)
    return *CRISPSEG, "refine", paths[0], "--probs", paths[1]


def _write_patches(path: Path, patches: list[np.ndarray], side: int, pixel_size: float) -> None:
    (channel_count, height, width), rng = patches[0].shape, np.random.default_rng(0)
    georeferencing = {"crs": "EPSG:32616", "transform": rasterio.Affine(pixel_size, 0, 733601, 0, -pixel_size, 3725139)}
    layout = {"dtype": patches[0].dtype, "tiled": True, "compress": "deflate", "zlevel": 1}
    with (
        write_atomically(path) as temporary_path,
        rasterio.open(temporary_path, "w", "GTiff", side, side, channel_count, **georeferencing, **layout) as file,
    ):
        for (rows,) in iterate_windows([side], [height]):
            strip = np.concatenate([patches[n] for n in rng.integers(len(patches), size=side // width + 1)], -1)
            file.write(strip[:, : rows.stop - rows.start, :side], window=Window.from_slices(rows, (0, side)))


def measure_scaling(root: Path, sides: list[int]) -> list[dict[str, Any]]:
    measure_command(*write_mosaic(root, 1000), "--tile", 500, "--out", root / "warm.tif")
    costs = {
        side: measure_command(*write_mosaic(root, side), "--threads", 1, "--out", root / "mask.tif") for side in sides
    }
    return [{"side": side, "cpu_seconds": c.cpu_seconds, "peak_bytes": c.peak_bytes} for side, c in costs.items()]


def measure_seams(root: Path) -> dict[str, Any]:
    command = write_mosaic(root, _AGREEMENT_SIDE)
    measure_command(*command, "--memory", "16GB", "--out", root / "whole.tif")
    measure_command(*command, "--tile", _AGREEMENT_TILE, "--out", root / "tiled.tif")
    measure_command(*command, "--crf", "none", "--out", root / "before.tif")
    untiled, tiled, before = (read_mask(root / f"{name}.tif") for name in ("whole", "tiled", "before"))
    is_equal = untiled == tiled
    is_near_seam = (np.arange(_AGREEMENT_SIDE) + 4) % _AGREEMENT_TILE < 8
    is_near_seam[:4] = is_near_seam[-4:] = False
    is_equal_at_seams = is_equal[is_near_seam[:, None] | is_near_seam]
    fractions = {
        "changed": np.mean(untiled != before),
        "same": is_equal.mean(),
        "same_at_seams": is_equal_at_seams.mean(),
    }
    return {"side": _AGREEMENT_SIDE, "tile": _AGREEMENT_TILE, **fractions}


def measure_memory_mapped(root: Path, side: int = 6000) -> dict[str, Any]:
    """Three labels at full size, from .npy files of more bytes than the limit."""
    y, x = np.mgrid[:24, :32]
    truth = np.where((y - 12) ** 2 + (x - 21) ** 2 < 49, 2, x >= 10)
    noise = np.random.default_rng(0).integers(-4, 5, (24, 32, 3))
    image = (np.array([[40, 60, 200], [60, 180, 70], [220, 50, 40]])[truth] + noise).astype(np.uint8)
    probs = np.where(np.arange(3)[:, None, None] == np.roll(truth, (1, 2), (0, 1)), 0.7, 0.15).astype(np.float32)
    repeats = side // 24 + 1, side // 32 + 1
    np.save(root / "image.npy", np.tile(image, (*repeats, 1))[:side, :side])
    np.save(root / "probs.npy", np.tile(probs, (1, *repeats))[:, :side, :side])
    options = "--probs", root / "probs.npy", "--memory", "500MB", "--out", root / "mask.npy"
    cost = measure_command(*CRISPSEG, "refine", root / "image.npy", *options)
    accuracy = np.mean(np.load(root / "mask.npy") == np.tile(truth.astype(np.uint8), repeats)[:side, :side])
    return {"side": side, "limit_bytes": 500_000_000, "accuracy": accuracy, "peak_bytes": cost.peak_bytes}
