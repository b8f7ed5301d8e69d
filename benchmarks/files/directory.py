"""A directory of CamVid photos with coarse logits: beside pydensecrf, and killed halfway."""

import os
import shutil
import subprocess
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.files.processes import BASELINE, CRISPSEG, measure_command
from crispseg.io import read_mask


def write_inputs(root: Path, image_count: int) -> None:
    """The photos that have scores, over and over under new names."""
    data = Path(os.environ["CRISPSEG_DATA"])
    for name in ("images", "scores"):
        (root / name).mkdir(parents=True)
    for index, scores in zip(range(image_count), cycle(sorted(data.glob("scores/CamVid/*/*.npy"))), strict=False):
        shutil.copyfile(data / "CamVid" / scores.parent.name / f"{scores.stem}.png", root / f"images/{index}.png")
        shutil.copyfile(scores, root / f"scores/{index}.npy")


def build_command(root: Path, out: str) -> tuple[object, ...]:
    return *CRISPSEG, "refine", root / "images", "--logits", root / "scores", "--crf", "deeplab", "--out", root / out


def compute_agreements(actual_directory: Path, expected_directory: Path) -> list[float]:
    return [
        float(np.mean(read_mask(path) == read_mask(actual_directory / path.name)))
        for path in expected_directory.iterdir()
    ]


def read_outputs(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.iterdir() if "journal" not in path.name}


def warm_up(root: Path) -> None:
    measure_command(
        *CRISPSEG,
        "refine",
        root / "images/0.png",
        "--logits",
        root / "scores/0.npy",
        "--crf",
        "deeplab",
        "-o",
        root / "0.png",
    )


def compare_with_baseline(root: Path, image_count: int) -> dict[str, Any]:
    write_inputs(root, image_count)
    warm_up(root)
    cost = measure_command(*build_command(root, "crispseg"))
    rerun_cost = measure_command(*build_command(root, "crispseg"))
    baseline_cost = measure_command(*BASELINE, root / "images", root / "scores", root / "baseline")
    agreements = compute_agreements(root / "crispseg", root / "baseline")
    return {
        "images": image_count,
        "seconds": cost.seconds,
        "peak_bytes": cost.peak_bytes,
        "rerun_seconds": rerun_cost.seconds,
        "baseline_seconds": baseline_cost.seconds,
        "min_agreement": min(agreements),
    }


def measure_kill_and_resume(root: Path, image_count: int) -> dict[str, Any]:
    write_inputs(root, image_count)
    measure_command(*build_command(root, "whole"))
    with subprocess.Popen(list(map(str, build_command(root, "killed")))) as process:
        while len(list(root.glob("killed/[0-9]*.png"))) < image_count // 2 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    expected, after_kill = read_outputs(root / "whole"), read_outputs(root / "killed")
    masks = [name for name in after_kill if not name.startswith(".")]
    measure_command(*build_command(root, "killed"))
    measure_command(*build_command(root, "ray"), "--cluster", "local")
    return {
        "images": image_count,
        "finished_when_killed": len(masks),
        "partial_when_killed": sum(after_kill[name] != expected[name] for name in masks),
        "same_after_rerun": read_outputs(root / "killed") == expected,
        "same_on_ray": read_outputs(root / "ray") == expected,
    }
