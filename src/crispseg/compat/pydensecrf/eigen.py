"""pydensecrf's matrix types. They expose only the buffer protocol, so NumPy arrays replace them."""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

__all__ = ["MatrixXf", "VectorXf", "matrixXf", "vectorXf"]


class _FloatArrayType(type):
    """Calling such a type returns an empty array, and every float32 array of its rank is an instance."""

    rank: int

    @override
    def __call__(cls) -> NDArray[np.float32]:
        return np.empty((0,) * cls.rank, np.float32)

    @override
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim == cls.rank


class VectorXf(metaclass=_FloatArrayType):
    rank = 1


class MatrixXf(metaclass=_FloatArrayType):
    rank = 2


def vectorXf(v: ArrayInput) -> NDArray[np.float32]:
    """A float32 copy of a vector."""
    return _copy_array(v, 1, "vectorXf")


def matrixXf(m: ArrayInput) -> NDArray[np.float32]:
    """A float32 copy of a matrix, in Fortran order."""
    return _copy_array(m, 2, "matrixXf")


def _copy_array(values: ArrayInput, rank: int, name: str) -> NDArray[np.float32]:
    array = np.array(values, np.float32, order="F")
    if array.ndim != rank:
        raise InputError(f"{name} needs a {rank}-D array, but got one of shape {array.shape}.")
    return array
