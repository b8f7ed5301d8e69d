"""The backend interface, and the unfused mean-field step built from its primitives.

Marginals and tables are (row count, row width) arrays whose first channels hold the labels. Message passing follows
Adams et al. (2010): marginals are splatted into a table, the table is transformed (on a lattice: blurred), and the
result is sliced back to the pixels. A term returns a `Message` that describes the slice instead of performing it, so a
backend can fuse all per-pixel work without knowing any term.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.separable import Separable
from crispseg.kernels.row_ops import PADDING_LOGIT
from crispseg.kernels.simd import MIN_EXPONENT
from crispseg.kernels.unary import MIN_LOGIT

Array = Any
"""A NumPy array or a torch tensor, depending on the backend."""

NO_LABELS: NDArray[np.int64] = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class SparseOperator:
    """A sparse linear map from table rows to pixels. Only the backend that created it reads its arrays."""

    index: Array
    weight: Array
    row_count: int
    scale: Array = None
    """An optional factor for each pixel."""
    partition_rows: Array = None
    """If set, the first table row of each partition of pixels. `index` is relative to it."""
    bound: Array = None
    """If set, a scalar or one value per row, such that no pixel receives more than max(`bound * |table|`)."""
    used_row_count: Array = None
    """If set, a count in device memory. No pixel refers to the rows beyond it."""


LinearOperator = SparseOperator | Separable
"""Slicing applies the operator, and splatting applies its transpose."""


class Message(NamedTuple):
    """Adds `gain * slice_values(operator, table)` to the logits."""

    operator: LinearOperator | None
    """None if `table` already has one row per pixel."""
    table: Array
    gain: Array = None
    """One factor per channel. None means 1."""


class StepResult(NamedTuple):
    marginals: Array
    """May be None unless `keep_marginals` was set."""
    splatted_marginals: list[Array]
    argmax_labels: Array
    """Each pixel's most probable channel among the labels. May be None unless `find_argmax` was set."""


@dataclass(frozen=True, eq=False)
class Features:
    """The feature vectors of a Gaussian kernel: scaled positions along some axes, then `values / sigmas`."""

    shape: tuple[int, ...]
    positions: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Pairs of an axis and the feature value at each index along it."""
    values: Array = None
    """(N, C), uint8 or float32, or None."""
    sigmas: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def dimension_count(self) -> int:
        return len(self.positions) + len(self.sigmas)

    @property
    def scales(self) -> NDArray[np.float32]:
        """The factors that give splat, blur and slice together a standard deviation of 1 in feature space."""
        return _compute_feature_scales(self.dimension_count)


@cache
def _compute_feature_scales(dimension_count: int) -> NDArray[np.float32]:
    order = np.arange(1, dimension_count + 1)
    lattice_sigma = float(np.float32(np.sqrt(2 / 3) * (dimension_count + 1)))
    return (lattice_sigma / np.sqrt(order * (order + 1))).astype(np.float32)


class Lattice(NamedTuple):
    """A permutohedral lattice. Its table has one row per vertex."""

    operator: SparseOperator
    """Each pixel's barycentric weights on the vertices of its enclosing simplex."""
    adjacency: Any
    """The vertices' neighbors along each lattice axis, in a backend-specific format."""


SplatTarget = LinearOperator | Lattice
"""What marginals are splatted onto. A lattice's table is also blurred."""


def get_operator(target: SplatTarget) -> LinearOperator:
    return target.operator if isinstance(target, Lattice) else target


class Backend(ABC):
    """The primitives for `batch_size` images of `shape` with `label_count` labels.

    The images' pixels are consecutive rows. A `Separable` applies to each image, and no lattice vertex is shared.

    `residual_channel_count` channels follow the labels. They count in the softmax's denominator, but receive no
    message and are never the argmax.
    """

    xp: Any = np
    """The array API namespace of this backend's arrays."""
    dtype: Any = np.float32
    device: Any = "cpu"
    thread_count = 1
    batch_size = 1
    can_cache_lattices = False
    """Whether a lattice is valid for every backend of the same class and shape."""

    def __init__(self, shape: tuple[int, ...], label_count: int, *, residual_channel_count: int = 0) -> None:
        self.shape, self.label_count, self.residual_channel_count = shape, label_count, residual_channel_count
        self.row_width = label_count + residual_channel_count

    @property
    def pixel_count(self) -> int:
        return self.batch_size * prod(self.shape)

    def asarray(self, values: Any) -> Array:
        """Convert `values` to a floating-point array of this backend."""
        return np.asarray(values, self.dtype)

    def to_numpy(self, values: Array) -> NDArray[Any]:
        return np.asarray(values)

    def compute_normal_cdf(self, values: Array) -> Array:
        from scipy.special import ndtr  # Slow to import, and few terms need it.

        return ndtr(values)

    def matmul(self, table: Array, matrix: Array) -> Array:
        return table @ matrix

    def compute_log_ratio(self, table: Array, floor: float) -> Array:
        """Return `log(1 + fraction / floor)`, where `fraction` is each value divided by its row's sum."""
        return self.xp.log(table / (self.xp.sum(table, axis=1, keepdims=True) * floor + 1e-20) + 1)

    def gather_channel(self, table: Array, channels: Array) -> Array:
        """Return one channel of each row. `channels` and the result are (row count, 1)."""
        return self.xp.take_along_axis(table, channels, axis=1)

    def pad_to_row_width(self, values: Array) -> Array:
        """Zero-pad a vector or a square matrix over the labels to the row width."""
        padded = self.xp.zeros((self.row_width,) * values.ndim, dtype=self.dtype, device=self.device)
        padded[(slice(self.label_count),) * values.ndim] = self.asarray(values)
        return padded

    def pack_logits(
        self,
        logits: Array,
        active_labels: NDArray[np.int64],
        *,
        residual_labels: NDArray[np.int64] = NO_LABELS,
        inverse_temperature: float = 1.0,
        bias: NDArray[np.float32] | None = None,
        floor: float = -1e20,
    ) -> Array:
        """Convert (L, N) `logits` to the table of the unary potentials (negated), without gradients.

        A row holds `logits * inverse_temperature + bias` for the `active_labels`, shifted to a maximum of 0 and clamped
        at `floor`. The log-sum-exp of the `residual_labels`, if there are any, follows in the residual channel.
        """
        xp, logits = self.xp, self.asarray(logits)

        def select_logits(labels: NDArray[np.int64]) -> Array:
            selected = logits[xp.asarray(labels, device=self.device)] * inverse_temperature
            selected = selected if bias is None else selected + self.asarray(bias[labels, None])
            return xp.clip(selected, float(MIN_LOGIT), None)

        active = select_logits(active_labels)
        max_logits = xp.max(active, axis=0)
        table = xp.full((logits.shape[1], self.row_width), float(PADDING_LOGIT), dtype=self.dtype, device=self.device)
        table[:, : len(active)] = xp.clip(active - max_logits, floor, None).T
        if len(residual_labels):
            residual = xp.clip(select_logits(residual_labels) - max_logits, max(floor, MIN_EXPONENT), None)
            table[:, len(active)] = xp.log(xp.sum(xp.exp(residual), axis=0))
        return table

    @abstractmethod
    def build_lattice(self, features: Features) -> Lattice:
        """Find each pixel's enclosing simplex and barycentric weights, and the adjacency of the vertices."""

    def compute_normalization(self, lattice: Lattice, *, symmetric: bool) -> tuple[Array, Array]:
        """Return the normalization factors of the pixels and of the vertices.

        They are 1 / mass, or 1 / sqrt(mass) if `symmetric`, where the mass is the filter's response to ones.
        """
        pixel_mass, vertex_mass = (mass[:, 0] + 1e-20 for mass in self.filter_ones(lattice))
        return (1 / pixel_mass**0.5, 1 / vertex_mass**0.5) if symmetric else (1 / pixel_mass, 1 / vertex_mass)

    def filter_ones(self, lattice: Lattice) -> tuple[Array, Array]:
        """Return the filter's response to a column of ones, at the pixels and at the vertices."""
        ones = self.xp.ones((self.pixel_count, 1), dtype=self.dtype, device=self.device)
        table = self.blur_lattice(lattice, self.splat_values(lattice.operator, ones))
        return self.slice_values(lattice.operator, table), table

    @abstractmethod
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        """Connect pixel i to the table rows `index[i]` with the weights `weight[i]`. Both are (N, k)."""

    def create_symmetric_operator(self, index: Array, weight: Array) -> SparseOperator:
        """Create an operator from pixels to pixels that the caller guarantees to equal its transpose."""
        return self.create_sparse_operator(index, weight, len(index))

    def create_lookup_operator(self, index: NDArray[Any], row_count: int) -> SparseOperator:
        """Connect pixel i to the table row `index[i]` with weight 1."""
        return self.create_sparse_operator(index[:, None], np.ones((len(index), 1), np.float32), row_count)

    def find_neighbors(self, offsets: NDArray[Any], values: Array) -> tuple[Array, Array]:
        """Return the pixels at the (k, axis count) `offsets` from each pixel, and their squared distances in `values`.

        Both results are (N, k). An offset that leaves the image yields the pixel itself and the distance -1.
        """
        coordinates = np.indices(self.shape).reshape(len(self.shape), -1, 1) + offsets.T[:, None]
        inside = ((coordinates >= 0) & (coordinates < np.reshape(self.shape, (-1, 1, 1)))).all(axis=0)
        index = np.where(inside, np.ravel_multi_index(coordinates, self.shape, "clip"), np.arange(len(inside))[:, None])
        return index, np.where(inside, ((values[index] - values[:, None]) ** 2).sum(axis=2), -1)

    @abstractmethod
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        """Splat: accumulate per-pixel `values` into a table. This is the transpose of `slice_values`."""

    @abstractmethod
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        """Blur: convolve `table`, possibly in place, along each lattice axis. `reverse` applies the transpose."""

    @abstractmethod
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        """Slice: interpolate `table` at the pixels, or at the output cells of any `Separable`."""

    def blur_splatted(self, target: SplatTarget, table: Array) -> Array:
        """Blur `table` if `target` is a lattice, and otherwise return it unchanged."""
        return self.blur_lattice(target, table) if isinstance(target, Lattice) else table

    def sum_messages(self, messages: Sequence[Message]) -> Array:
        """Return the (N, row width) logits: the sum of the sliced messages. Only the first may lack an operator."""
        logits: Array = 0
        for operator, table, gain in messages:
            values = table if operator is None else self.slice_values(operator, table)
            logits = logits + (values if gain is None else gain * values)
        return logits

    def run_step(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        """Sum the messages (the local update), apply the softmax (normalization) and splat along each operator.

        The first message is the unary. The result stays valid until the next step returns.
        """
        xp, logits = self.xp, self.sum_messages(messages)
        exponentials = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
        marginals = exponentials / xp.sum(exponentials, axis=1, keepdims=True)
        argmax_labels = xp.argmax(logits[:, : self.label_count], axis=1) if find_argmax else None
        return StepResult(marginals, [self.splat_values(operator, marginals) for operator in operators], argmax_labels)

    def run_iteration(
        self,
        messages: Sequence[Message],
        targets: Sequence[SplatTarget],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        """Run `run_step`, then blur the tables that were splatted onto lattices."""
        operators = [get_operator(target) for target in targets]
        step = self.run_step(messages, operators, keep_marginals=keep_marginals, find_argmax=find_argmax)
        tables = [self.blur_splatted(*pair) for pair in zip(targets, step.splatted_marginals, strict=True)]
        return StepResult(step.marginals, tables, step.argmax_labels)

    def run_final_step(self, messages: Sequence[Message], *, find_argmax: bool = False) -> StepResult:
        """Compute the final marginals, possibly in the unary's table. `sum_messages` returns their logits instead."""
        return self.run_step(messages, [], keep_marginals=True, find_argmax=find_argmax)
