"""The primitives as torch operations, for any device and without gradients, which `TorchBackend` adds.

They are the fallback where Triton cannot run, and the reference for its kernels.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, override

import numpy as np
import torch
from array_api_compat import torch as array_api
from numpy.typing import NDArray
from torch import Tensor

from crispseg.backends.base import (
    Array,
    Backend,
    Features,
    Lattice,
    LinearOperator,
    Message,
    SparseOperator,
    StepResult,
)
from crispseg.backends.tensor.uploads import upload_array
from crispseg.core.separable import Taps
from crispseg.kernels.row_ops import PADDING_LOGIT

MIN_UNARY_LOGIT = -1e6
"""The finite value that replaces a logit of -inf, so that interpolating it produces no NaN."""


class TensorBackend(Backend):
    """The base class of all backends on tensors."""

    xp = array_api

    def __init__(
        self,
        shape: tuple[int, ...],
        label_count: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        residual_channel_count: int = 0,
        batch_size: int = 1,
    ) -> None:
        super().__init__(shape, label_count, residual_channel_count=residual_channel_count)
        self.device, self.dtype, self.batch_size = device, dtype, batch_size

    @override
    def asarray(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self.device, self.dtype)
        array = np.asarray(values)
        if array.dtype == np.uint8:  # Transfers a quarter of the bytes.
            return self.upload_array(array).to(self.dtype)
        return self.upload_array(array.astype(np.float64 if self.dtype == torch.float64 else np.float32, copy=False))

    def upload_array(self, array: Any) -> Tensor:
        return upload_array(array, self.device)

    @override
    def to_numpy(self, values: Array) -> NDArray[Any]:
        return values.detach().cpu().numpy()

    @override
    def compute_normal_cdf(self, values: Array) -> Array:
        return torch.special.ndtr(values)


class TorchOps(TensorBackend):
    def __init__(
        self,
        shape: tuple[int, ...],
        label_count: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        residual_channel_count: int = 0,
        batch_size: int = 1,
    ) -> None:
        super().__init__(
            shape, label_count, device, dtype, residual_channel_count=residual_channel_count, batch_size=batch_size
        )
        self._constants: dict[Any, Any] = {}
        self.symmetric_operators: set[LinearOperator] = set()
        """Operators that equal their transpose. Slicing is faster than splatting and needs no atomic additions."""

    def gather_weighted_sum(
        self, table: Tensor, index: Tensor, weight: Tensor, scale: Any = None, gain: Any = None, base: Any = None
    ) -> Tensor:
        """Return `base[a, i] + gain * scale[i] * sum(weight[i, k] * table[a, index[i, k]])` for a 3-D `table`."""
        total = table.index_select(1, index[:, 0]) * weight[:, :1]
        for entry in range(1, index.shape[1]):
            total.addcmul_(table.index_select(1, index[:, entry]), weight[:, entry, None])
        for factor in (None if scale is None else scale[:, None], gain):
            total = total if factor is None else total.mul_(factor)
        return total if base is None else total.add_(base)

    def scatter_weighted_sum(self, values: Tensor, index: Tensor, weight: Tensor, scale: Any, row_count: int) -> Tensor:
        """The transpose of `gather_weighted_sum`, for values (N, width)."""
        table = values.new_zeros(row_count, values.shape[1])
        weight = weight if scale is None else weight * scale[:, None]
        for entry in range(index.shape[1]):
            table.index_add_(0, index[:, entry], values * weight[:, entry, None])
        return table

    def compare_rows(self, values: Tensor, table: Tensor, index: Tensor, *, distance: bool) -> Tensor:
        """Return the (N, k) dot products of `values[i]` and `table[index[i, k]]`, or their squared distances."""
        gathered = (table.index_select(0, column) for column in index.T)
        return torch.stack([((row - values).square() if distance else row * values).sum(1) for row in gathered], dim=1)

    def find_simplices(self, scaled: Tensor, key_steps: Tensor, image_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vertex keys and barycentric weights, both (N, d + 1), for the (d, N) features `scaled`.

        `image_keys` holds the key of the origin for each image.
        """
        dimension_count, simplex_size = len(scaled), len(key_steps)
        elevated = scaled.new_zeros(simplex_size, scaled.shape[1])
        for j in range(dimension_count, 0, -1):
            elevated[j] = elevated[0] - j * scaled[j - 1]
            elevated[0] += scaled[j - 1]
        nearest = torch.round(elevated.T * (1 / simplex_size))
        remainder = elevated.T - nearest * simplex_size
        rank = (
            remainder.argsort(dim=1, descending=True, stable=True).argsort(dim=1) + nearest.sum(1, keepdim=True).long()
        )
        wrap = (rank < 0).long() - (rank > dimension_count).long()
        order = (rank + wrap * simplex_size).argsort(dim=1, descending=True)
        sorted_remainders = ((remainder.to(self.dtype) - wrap * simplex_size) / simplex_size).gather(1, order)
        ordered_steps = key_steps[order]
        origin_offsets = ((nearest.long() + wrap) * key_steps).sum(1).view(len(image_keys), -1)
        first_key = (image_keys[:, None] - origin_offsets).view(-1, 1)
        barycentric = sorted_remainders.diff(dim=1, prepend=sorted_remainders[:, -1:] - 1).clamp_(min=0)
        return first_key + ordered_steps.cumsum(1) - ordered_steps, barycentric

    @override
    def build_lattice(self, features: Features) -> Lattice:
        key_steps, image_keys = map(self.upload_array, _create_keys(features.dimension_count + 1, self.batch_size))
        keys, weight = self.find_simplices(self._scale_features(features), key_steps, image_keys)
        return self.connect_vertices(keys, weight, key_steps)

    def connect_vertices(self, keys: Tensor, weight: Tensor, key_steps: Tensor) -> Lattice:
        """Number the distinct `keys`, and find their neighbors. The vertex count is transferred to the host."""
        vertices, index = torch.unique(keys, return_inverse=True)
        # Along each axis the blur combines a vertex with its successor and its predecessor.
        neighbor_keys = vertices[:, None] + key_steps[:, None, None] * self.upload_array(np.array([0, 1, -1]))
        neighbor_index = torch.searchsorted(vertices, neighbor_keys, out_int32=True).clamp_(max=len(vertices) - 1)
        taps = (vertices[neighbor_index] == neighbor_keys) * self.asarray([1, 0.5, 0.5])
        return Lattice(SparseOperator(index.int(), weight, len(vertices)), list(zip(neighbor_index, taps, strict=True)))

    @override
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        return SparseOperator(self.upload_array(index).int().contiguous(), self.asarray(weight).contiguous(), row_count)

    @override
    def find_neighbors(self, offsets: NDArray[Any], values: Array) -> tuple[Array, Array]:
        pixels = torch.arange(len(values), dtype=torch.int32, device=self.device).view(-1, *self.shape, 1)
        inside: Any = True
        for axis, size in enumerate(self.shape):
            coordinates = np.arange(size).reshape(-1, *[1] * (len(self.shape) - axis)) + offsets[:, axis]
            inside = self.upload_array((coordinates >= 0) & (coordinates < size)) & inside
        flat_offsets = offsets @ [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        index = (pixels + inside * self.upload_array(flat_offsets.astype(np.int32))).view(len(values), -1)
        distances = self.compare_rows(values, values, index, distance=True)
        return index, torch.where(inside, distances.view(-1, *inside.shape), -1).view_as(index)

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        table = table[None]
        for index, weight in lattice.adjacency[:: -1 if reverse else 1]:
            table = self.gather_weighted_sum(table, index, weight)
        return table[0]

    @override
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        return self.sum_messages([Message(operator, table)])

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        if isinstance(operator, SparseOperator):
            return self.scatter_weighted_sum(
                values, operator.index, operator.weight, self._get_scale(operator), operator.row_count
            )
        values = values if operator.scale is None else values * self._get_scale(operator)[:, None]
        return self._apply_separable([taps.transposed for taps in operator.axes], values)

    @override
    def sum_messages(self, messages: Sequence[Message]) -> Array:
        logits: Any = None
        for operator, table, gain in messages:
            if operator is None:
                logits = table
            elif isinstance(operator, SparseOperator):
                logits = self.gather_weighted_sum(
                    table[None], operator.index, operator.weight, self._get_scale(operator), gain, logits
                )[0]
            elif operator.scale is None:
                logits = self._apply_separable(operator.axes, table, gain, logits)
            else:
                values = self._apply_separable(operator.axes, table, gain) * self._get_scale(operator)[:, None]
                logits = values if logits is None else logits + values
        return logits

    @override
    def run_step(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        marginals = self.sum_messages(messages).softmax(1)
        argmax_labels = marginals[:, : self.label_count].argmax(1) if find_argmax else None
        return StepResult(marginals, [self.splat_values(operator, marginals) for operator in operators], argmax_labels)

    def backpropagate_step(
        self, marginals: Tensor, messages: Sequence[Message], operators: Sequence[LinearOperator]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits' gradient and its splats along `operators`. `messages` sum to that of the `marginals`."""
        gradient = self.backpropagate_softmax(marginals, self.sum_messages(messages))
        return gradient, [self.splat_values(operator, gradient) for operator in operators]

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def to_rows(self, planes: Tensor, padding: float) -> Tensor:
        """Transpose (B, L, N) `planes` to a table, and fill any further channels with `padding`."""
        table = planes.new_full((len(planes), planes.shape[2], self.row_width), padding)
        table[..., : planes.shape[1]] = planes.mT
        return table.flatten(0, 1)

    def to_planes(self, table: Tensor, *, log_softmax: bool = False) -> Tensor:
        """Transpose the labels' channels to (B, L, N) planes, and optionally convert logits to log-probabilities."""
        planes = table[:, : self.label_count].unflatten(0, (self.batch_size, -1)).mT
        return (
            planes.log_softmax(1).contiguous() if log_softmax else planes.clone(memory_format=torch.contiguous_format)
        )

    def create_unary_table(self, planes: Tensor, inverse_temperature: Tensor, bias: Tensor) -> Tensor:
        """Return the table of `planes * inverse_temperature + bias`, after clamping at `MIN_UNARY_LOGIT`."""
        planes = torch.clamp(planes, min=MIN_UNARY_LOGIT, out=self.empty(*planes.shape))
        return self.to_rows(torch.addcmul(bias[:, None], planes, inverse_temperature, out=planes), float(PADDING_LOGIT))

    def backpropagate_softmax(self, marginals: Tensor, gradient: Tensor) -> Tensor:
        """Return the gradient of the logits, given that of their softmax `marginals`."""
        return torch.ops.aten._softmax_backward_data(gradient, marginals, 1, marginals.dtype)

    def backpropagate_log_ratio(self, table: Tensor, floor: float, gradient: Tensor) -> Tensor:
        """Return the gradient of `table`, given that of `compute_log_ratio(table, floor)`."""
        scales = 1 / (table.sum(1, keepdim=True) * floor + 1e-20)
        ratios = table * scales
        grad_ratios = gradient / (1 + ratios)
        return scales * (grad_ratios - floor * (grad_ratios * ratios).sum(1, keepdim=True))

    def sum_outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        return left.T @ right

    def backpropagate_gain(self, gradient: Tensor, table: Tensor, gain: Tensor) -> Tensor:
        """Convert the gradient of `table * gain` to that of `table` in place, and return the gradient of `gain`."""
        grad_gain = (gradient * table).sum(0)
        gradient.mul_(gain)
        return grad_gain

    def compute_entry_products(self, operator: SparseOperator, values: Tensor, table: Tensor) -> Tensor:
        """Return the (N, k) dot products of each pixel's `values` with the table rows that it refers to."""
        return self.compare_rows(values, table, operator.index, distance=False)

    def _apply_separable(self, axes: Sequence[Taps], table: Tensor, gain: Any = None, base: Any = None) -> Tensor:
        width, batch_count = table.shape[1], self.batch_size
        for axis, taps in enumerate(axes):
            final_operands = (
                (None, gain, None if base is None else base.reshape(batch_count, -1, width))
                if axis == len(axes) - 1
                else ()
            )
            table = self.gather_weighted_sum(
                table.reshape(batch_count, taps.size, -1), *self._upload_taps(taps), *final_operands
            )
            batch_count *= len(taps.index)
        return table.view(-1, width)

    def _upload_taps(self, taps: Taps) -> tuple[Tensor, Tensor]:
        if taps not in self._constants:
            self._constants[taps] = self.upload_array(taps.index), self.asarray(taps.weight)
        return self._constants[taps]

    def _get_scale(self, operator: LinearOperator) -> Any:
        if operator.scale is not None and operator not in self._constants:
            self._constants[operator] = self.asarray(operator.scale)
        return self._constants.get(operator)

    def _scale_features(self, features: Features) -> Tensor:
        """Return the (d, N) features, always in float32: rounding decides the simplex of a point on a face."""
        shape = features.dimension_count, self.batch_size, *self.shape
        scaled = torch.empty(shape, dtype=torch.float32, device=self.device)
        for row, (axis, axis_positions) in enumerate(features.positions):
            scaled[row] = self.upload_array(axis_positions.reshape(-1, *[1] * (len(self.shape) - axis - 1)))
        scaled = scaled.view(len(scaled), -1)
        if features.values is not None:
            values, sigmas = self.upload_array(features.values), self.upload_array(features.sigmas)
            torch.div(values.T, sigmas[:, None], out=scaled[len(features.positions) :])
        return scaled.mul_(self.upload_array(features.scales)[:, None])


@lru_cache(64)
def _create_keys(simplex_size: int, batch_size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return a key's increment along each lattice axis, and each image's offset.

    A vertex's key is a random linear form, modulo 2**64, of its coordinates and its image.
    """
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, simplex_size + batch_size, np.int64)
    key_steps, image_keys = np.split(keys, [simplex_size])
    key_steps[-1:] = -key_steps[:-1].sum(keepdims=True)
    return key_steps, image_keys
