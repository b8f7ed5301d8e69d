"""Type aliases that several packages share."""

import os
from collections.abc import Callable
from typing import Any, Literal, Protocol

from numpy.typing import ArrayLike


class SupportsArrayInterface(Protocol):
    """An object that NumPy converts through the array interface, such as a Pillow image."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


type ArrayInput = ArrayLike | SupportsArrayInterface
"""A NumPy array, masked array, torch tensor, Pillow image or nested list."""

type Axis = int | Literal["auto"] | None
"""An axis index, "auto" to infer it, or None if the array has no such axis."""

type FilePath = str | os.PathLike[str]

type ProgressCallback = Callable[[int, int], None]
"""Called with the completed count and the total count."""

type Shape = tuple[int, ...]

type Window = tuple[slice, ...]
"""One slice per axis."""
