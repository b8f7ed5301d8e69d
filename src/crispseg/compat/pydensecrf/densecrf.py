"""pydensecrf's `DenseCRF` and `DenseCRF2D`. Arrays over labels and pixels are (L, N), with pixel `y * w + x`."""

from enum import IntEnum
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.compat import arguments
from crispseg.compat.field import DenseCrfState
from crispseg.compat.pydensecrf import eigen
from crispseg.core.arrays import check_integer, to_numeric_array
from crispseg.core.limits import MAX_LABELS, MAX_PIXELS, MAX_SCORES, check_limit
from crispseg.crf.terms.pairwise import Normalization
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ArrayInput


class KernelType(IntEnum):
    """Selects what pydensecrf's C++ learner may train. Python cannot call it, so all three give the same result."""

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    """Whether the kernel is normalized before or after message passing, symmetrically, or not at all."""

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType
_MODES: tuple[Normalization, ...] = ("none", "before", "after", "symmetric")


class Unary:
    """Costs for `DenseCRF.setUnary`."""

    _costs: NDArray[Any] | None = None


class ConstUnary(Unary):
    """The costs `u`, (L, N)."""

    def __init__(self, u: ArrayInput) -> None:
        self._costs = to_numeric_array(u, "u").copy()


class LogisticUnary(Unary):
    """The costs `L @ f`, from weights (L, F) and features (F, N)."""

    def __init__(self, L: ArrayInput, f: ArrayInput) -> None:
        weights, features = to_numeric_array(L, "L"), to_numeric_array(f, "f")
        if (weights.ndim, features.ndim) != (2, 2) or weights.shape[1] != len(features):
            raise InputError(
                f"A logistic unary needs weights (L, F) and features (F, N), but got {weights.shape} and "
                f"{features.shape}."
            )
        self._costs = np.matmul(weights, features, dtype=np.float32)


class DenseCRF:
    """A fully connected CRF on `nvar` points with `nlabels` labels.

    `threads` is an extension. It defaults to the number of usable CPUs, or to 1 in a worker process.
    """

    def __init__(self, nvar: int, nlabels: int, *, threads: int | None = None) -> None:
        self._state = _create_state((arguments.parse_count(nvar, "nvar"),), nlabels, threads)

    def setUnaryEnergy(self, u: ArrayInput, f: ArrayInput | None = None) -> None:
        """Replace the costs with `u`, (L, N), such as `-log(probabilities)`; or with `u @ f` if `f` is given."""
        if f is None:
            self._state.set_logits(arguments.parse_unary(u, self._state.label_count, self._state.shape))
        else:
            self.setUnary(LogisticUnary(u, f))

    def setUnary(self, u: Unary) -> None:
        """Replace the costs with those of a `ConstUnary` or a `LogisticUnary`."""
        if not isinstance(u, Unary) or u._costs is None:
            raise InputError(
                f"setUnary needs a ConstUnary or a LogisticUnary, but got a {type(u).__name__}. "
                "Pass an array to setUnaryEnergy."
            )
        self.setUnaryEnergy(u._costs)

    def addPairwiseEnergy(
        self,
        features: ArrayInput,
        compat: ArrayInput,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a Gaussian kernel with sigma 1 on `features`, (d, N).

        A number as `compat` rewards equal labels. A vector (L,) is the cost of equal labels, so negative entries
        smooth. A matrix (L, L) is the cost of each pair, and is made symmetric.
        """
        state = self._state
        compatibility = arguments.parse_compatibility(compat, state.label_count)
        mode = _parse_normalization(kernel, normalization)
        state.add_pairwise(arguments.create_point_features(features, state.shape), compatibility, mode)

    def inference(self, niter: int) -> NDArray[np.float32]:
        """The probabilities (L, N) after `niter` mean-field updates. Each call starts from the unary."""
        return self._state.run_inference(max(0, arguments.parse_count(niter, "niter", minimum=None)))

    def startInference(self) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        """The unary's probabilities `Q`, and two empty matrices, for `stepInference`."""
        return self._state.start_inference(), eigen.MatrixXf(), eigen.MatrixXf()  # type: ignore[return-value]

    def stepInference(self, Q: NDArray[Any], tmp1: object = None, tmp2: object = None) -> None:
        """Update `Q` once, in place."""
        if not (isinstance(Q, np.ndarray) and Q.dtype.kind == "f" and Q.flags.writeable):
            raise InputError("Q is updated in place, so it must be a writable float array, as startInference returns.")
        self._state.step_inference(arguments.parse_marginals(Q, self._state.label_count, self._state.shape))

    def klDivergence(self, Q: ArrayInput) -> float:
        """Return pydensecrf's value, which omits `log Z` and counts each pair twice, so it need not decrease."""
        return self._state.compute_kl_divergence(
            arguments.parse_marginals(Q, self._state.label_count, self._state.shape)
        )


class DenseCRF2D(DenseCRF):
    """A `DenseCRF` on an image. The width comes first."""

    def __init__(self, w: int, h: int, nlabels: int, *, threads: int | None = None) -> None:
        self._state = _create_state((arguments.parse_count(h, "h"), arguments.parse_count(w, "w")), nlabels, threads)

    def addPairwiseGaussian(
        self, sxy: ArrayInput, compat: ArrayInput, kernel: int = DIAG_KERNEL, normalization: int = NORMALIZE_SYMMETRIC
    ) -> None:
        """Add a kernel on positions. `sxy` is one sigma in pixels, or (x, y)."""
        state = self._state
        compatibility = arguments.parse_compatibility(compat, state.label_count)
        mode = _parse_normalization(kernel, normalization)
        state.add_pairwise(arguments.create_spatial_features(sxy, state.shape), compatibility, mode)

    def addPairwiseBilateral(
        self,
        sxy: ArrayInput,
        srgb: ArrayInput,
        rgbim: ArrayInput,
        compat: ArrayInput,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a kernel on positions and the colors of `rgbim`, (h, w, 3). `srgb` is in 8-bit levels."""
        state = self._state
        compatibility = arguments.parse_compatibility(compat, state.label_count)
        mode = _parse_normalization(kernel, normalization)
        state.add_pairwise(arguments.create_bilateral_features(sxy, srgb, rgbim, state.shape), compatibility, mode)


def _create_state(shape: tuple[int, ...], nlabels: int, threads: int | None) -> DenseCrfState:
    label_count, fix = arguments.parse_count(nlabels, "nlabels"), "Refine in tiles with crispseg.tiling."
    check_limit(label_count, MAX_LABELS, "labels", "nlabels is the last argument.")
    check_limit(prod(shape), MAX_PIXELS, "pixels", fix)
    check_limit(prod(shape) * label_count, MAX_SCORES, "pixels times labels", fix)
    return DenseCrfState(
        shape, label_count, get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
    )


def _parse_normalization(kernel: int, normalization: int) -> Normalization:
    for name, value, choices in (("kernel", kernel, KernelType), ("normalization", normalization, NormalizationType)):
        if value not in range(len(choices)):
            raise InputError(f"{name} must be one of {', '.join(choices.__members__)}, but it is {value!r}.")
    return _MODES[int(normalization)]
