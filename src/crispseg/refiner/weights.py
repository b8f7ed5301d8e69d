"""Reading and writing weights files: NumPy archives with one float16 matrix for each layer, and a JSON record."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crispseg.refiner.network import list_layers
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError

VERSIONS = ("v1",)
"""The shipped weights. A version's file never changes, because stored settings name it."""


def get_weights_path(name: str) -> Path:
    return Path(__file__).with_name(f"weights-{name}.npz") if name in VERSIONS else Path(name)


def load_weights(name: str, sha256: str | None = None) -> dict[str, NDArray[np.float32]]:
    """Load a shipped version, or the file at the path `name`, whose digest must be `sha256` if that is given."""
    path = get_weights_path(name)
    try:
        weights, digest = _read_weights(path.resolve(), path.stat().st_mtime_ns)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"weights={name!r} is not one of {VERSIONS} or a file that crispseg train-refiner wrote: {error}",
            parameter="weights",
        ) from error
    if sha256 not in (None, digest):
        raise InputError(
            f"The SHA-256 digest of {path} is {digest}, but the settings expect {sha256}. "
            "Use the settings that were written with this file.",
            parameter="sha256",
        )
    return weights


def compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@lru_cache(maxsize=8)
def _read_weights(path: Path, modification_time: int) -> tuple[dict[str, NDArray[np.float32]], str]:
    weights = {}
    with np.load(path, allow_pickle=False) as archive:
        for name, fan_in, output_count in list_layers():
            weights[name] = layer = np.ascontiguousarray(archive[name], np.float32)
            if layer.shape != (fan_in + 1, output_count) or not np.isfinite(layer).all():
                raise ValueError(f"layer {name} must be finite, with shape {(fan_in + 1, output_count)}")
    return weights, compute_digest(path)


def save_weights(
    path: str | os.PathLike[str], weights: Mapping[str, NDArray[np.floating]], record: Mapping[str, object]
) -> None:
    """Write `weights` atomically, with a `record` of their data, recipe and score."""
    layers = {name: layer.astype(np.float16) for name, layer in weights.items()}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, record=json.dumps(record), **layers)


def read_record(name: str) -> dict[str, object]:
    """Read the data, recipe and score that are stored with the weights."""
    with np.load(get_weights_path(name), allow_pickle=False) as archive:
        return json.loads(str(archive["record"]))
