"""The results of finished tiles on disk, so that an interrupted run resumes."""

import hashlib
import pickle
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from crispseg import __version__
from crispseg.utils.atomic_write import compute_name_digest
from crispseg.utils.errors import InputError


class TileResult(NamedTuple):
    """The refined core of a tile."""

    labels: NDArray[np.integer]
    changed_count: int
    """The number of pixels whose label changed."""
    reduced_ids: NDArray[np.integer]
    """The ids that lost a pixel."""
    probs: NDArray[np.float32] | None = None


def compute_tile_key(*arguments: object) -> str:
    """Return a digest of the crispseg version and of `arguments`, which must be all that determines a tile's result."""
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Without a memo, the bytes do not depend on which equal objects are identical.
    pickler.dump((__version__, arguments))
    return digest.hexdigest()[:32]


class TileCheckpoint:
    """A hidden directory beside `output` with a compressed file for each finished tile, named by its key.

    Use it in a `with` block that also writes the output. The directory is removed when the block succeeds, or when it
    rejects an input after saving a tile.
    """

    def __init__(self, output: Path) -> None:
        self._directory = output.with_name(f".crispseg-tiles-{compute_name_digest(output)}")
        self._has_saved = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_input_rejected = isinstance(error, InputError) and error.parameter != "force" and self._has_saved
        if error is None or is_input_rejected:
            shutil.rmtree(self._directory, ignore_errors=True)

    def load_tile(self, key: str) -> TileResult | None:
        """Return the result with `key`, or None if its file is missing, truncated or fails the archive's checksum."""
        try:
            with (self._directory / f"{key}.npz").open("rb") as file, np.load(file) as arrays:
                changed_count = int(arrays["changed_count"])
                return TileResult(arrays["labels"], changed_count, arrays["reduced_ids"], arrays.get("probs"))
        except (OSError, EOFError, KeyError, ValueError, BadZipFile, zlib.error):
            return None

    def save_tile(self, key: str, result: TileResult) -> None:
        """Save `result`. The write need not be atomic, since `load_tile` rejects an incomplete file."""
        self._directory.mkdir(parents=True, exist_ok=True)
        self._has_saved = True
        arrays = {name: value for name, value in result._asdict().items() if value is not None}
        # Compressing probabilities would take longer than computing them.
        (np.savez_compressed if result.probs is None else np.savez)(self._directory / f"{key}.npz", **arrays)
