"""The labeled clips, and each network's logits for them."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accuracy.sets import get_data_path

CLIPS = ("blackswan", "car-shadow", "horsejump-high")


def read_sample(path: Path) -> tuple[np.ndarray, np.ndarray]:
    return np.array(Image.open(path)), np.array(Image.open(path.with_suffix(".png"))) == 1


@cache
def read_clip(name: str) -> tuple[np.ndarray, np.ndarray]:
    frames, masks = zip(*map(read_sample, sorted(get_data_path(f"benchmark/video/{name}").glob("*.jpg"))), strict=True)
    return np.stack(frames), np.stack(masks)


def load_logits(directory: Path, network: str) -> list[np.ndarray]:
    """Return each clip's logits. If they are not in `directory`, train the network on other sequences of DAVIS."""
    paths = [directory / f"{clip}-{network}.npy" for clip in CLIPS]
    if not all(map(Path.exists, paths)):
        from benchmarks.video.networks import fit_network

        images = sorted(get_data_path("benchmark/sets/DAVIS2016/train").glob("*.jpg"))
        predict = fit_network(network, [read_sample(path) for path in images if path.stem.split("_")[0] not in CLIPS])
        directory.mkdir(parents=True, exist_ok=True)
        for clip, path in zip(CLIPS, paths, strict=True):
            np.save(path, np.stack(list(map(predict, read_clip(clip)[0]))).astype(np.float16))
    return [np.load(path).astype(np.float32) for path in paths]
