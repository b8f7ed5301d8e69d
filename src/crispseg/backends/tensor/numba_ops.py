"""The primitives for one image of float32 CPU tensors, which the Numba kernels access without a copy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crispseg.backends.base import Array, Features, Lattice, LinearOperator, Message, SparseOperator, StepResult
from crispseg.backends.cpu import buffer_pool
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.backends.tensor.torch_ops import TorchOps
from crispseg.kernels import gradients, log_ratio, matmul
from crispseg.kernels.row_ops import get_row_layout


class _CpuOperator(NamedTuple):
    """The value of `SparseOperator.index` in this backend."""

    operator: SparseOperator
    row_indices: Any = None


class NumbaOps(TorchOps):
    def __init__(
        self, shape: tuple[int, ...], label_count: int, thread_count: int, *, residual_channel_count: int = 0
    ) -> None:
        device = torch.device("cpu")
        super().__init__(shape, label_count, device, torch.float32, residual_channel_count=residual_channel_count)
        self.thread_count = thread_count
        self._cpu = self._create_cpu_backend()
        self.row_width = self._cpu.row_width

    @override
    def build_lattice(self, features: Features) -> Lattice:
        lattice = self._cpu.build_lattice(features)
        return Lattice(SparseOperator(_CpuOperator(lattice.operator), None, lattice.operator.row_count), lattice)

    @override
    def compute_normalization(self, lattice: Lattice, *, symmetric: bool) -> tuple[Array, Array]:
        pixel_factors, vertex_factors = self._cpu.compute_normalization(
            lattice.adjacency._replace(operator=self._convert_operator(lattice.operator)), symmetric=symmetric
        )
        return torch.from_numpy(pixel_factors), torch.from_numpy(vertex_factors)

    @override
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        index = np.ascontiguousarray(np.asarray(index), np.int32)
        operator = self._cpu.create_sparse_operator(index, _to_array(weight), row_count)
        return SparseOperator(_CpuOperator(operator, index), None, operator.row_count)

    @override
    def find_neighbors(self, offsets: NDArray[Any], values: Array) -> tuple[Array, Array]:
        index, distances = self._cpu.find_neighbors(offsets, values.detach().numpy())
        return torch.from_numpy(index), torch.from_numpy(distances)

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        copy = self.empty(*table.shape).copy_(table).numpy()
        return torch.from_numpy(self._cpu.blur_lattice(lattice.adjacency, copy, reverse=reverse))

    @override
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        return torch.from_numpy(
            self._cpu.slice_values(self._convert_operator(operator), _pad_to_layout(table))[:, : table.shape[1]]
        )

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        return torch.from_numpy(
            self._cpu.splat_values(self._convert_operator(operator), _pad_to_layout(values))[:, : values.shape[1]]
        )

    @override
    def sum_messages(self, messages: Sequence[Message]) -> Array:
        return torch.from_numpy(self._cpu.sum_messages(self._convert_messages(messages)))

    @override
    def run_step(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        # A CPU backend reuses its buffers, but the backward pass needs those of every step.
        marginals, splatted, _ = self._create_cpu_backend().run_step(
            self._convert_messages(messages),
            [*map(self._convert_operator, operators)],
            keep_marginals=keep_marginals or find_argmax,
        )
        marginals = marginals if marginals is None else torch.from_numpy(marginals)
        argmax_labels = marginals[:, : self.label_count].argmax(1) if find_argmax and marginals is not None else None
        return StepResult(marginals, [*map(torch.from_numpy, splatted)], argmax_labels)

    @override
    def empty(self, *shape: int) -> Tensor:
        return torch.from_numpy(buffer_pool.empty(shape))

    @override
    def to_rows(self, planes: Tensor, padding: float) -> Tensor:
        table = self.empty(planes.shape[2], self.row_width)
        gradients.to_rows(_to_array(planes[0]), table.numpy(), np.float32(padding))
        return table

    @override
    def to_planes(self, table: Tensor, *, log_softmax: bool = False) -> Tensor:
        planes = self.empty(self.label_count, len(table))
        gradients.to_planes(_to_array(table), planes.numpy())
        return (torch.log_softmax(planes, 0, out=self.empty(*planes.shape)) if log_softmax else planes)[None]

    @override
    def backpropagate_softmax(self, marginals: Tensor, gradient: Tensor) -> Tensor:
        gradients.backpropagate_softmax(_to_array(marginals), gradient.numpy(), self.thread_count)
        return gradient

    @override
    def compute_log_ratio(self, table: Array, floor: float) -> Array:
        return torch.from_numpy(self._cpu.compute_log_ratio(_to_array(table), floor))

    @override
    def backpropagate_log_ratio(self, table: Tensor, floor: float, gradient: Tensor) -> Tensor:
        if len(table) < log_ratio.MIN_ROW_COUNT:
            return super().backpropagate_log_ratio(table, floor, gradient)
        out = self.empty(*table.shape)
        log_ratio.backpropagate_log_ratio(_to_array(table), floor, _to_array(gradient), out.numpy(), self.thread_count)
        return out

    @override
    def matmul(self, table: Array, matrix: Array) -> Array:
        if self.row_width not in matmul.SUPPORTED_WIDTHS:
            return super().matmul(table, matrix)
        out = self.empty(*table.shape)
        matmul.matmul(_to_array(table), _to_array(matrix), out.numpy(), self.thread_count)
        return out

    @override
    def sum_outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        if self.row_width not in matmul.SUPPORTED_WIDTHS:
            return super().sum_outer_products(left, right)
        return torch.from_numpy(matmul.sum_outer_products(_to_array(left), _to_array(right), self.thread_count))

    @override
    def backpropagate_gain(self, gradient: Tensor, table: Tensor, gain: Tensor) -> Tensor:
        return torch.from_numpy(
            gradients.backpropagate_gain(gradient.numpy(), _to_array(table), _to_array(gain), self.thread_count)
        )

    @override
    def compute_entry_products(self, operator: SparseOperator, values: Tensor, table: Tensor) -> Tensor:
        return torch.from_numpy(
            gradients.compute_entry_products(
                operator.index.row_indices, _to_array(values), _to_array(table), self.thread_count
            )
        )

    def _create_cpu_backend(self) -> CpuBackend:
        return CpuBackend(
            self.shape,
            self.label_count,
            residual_channel_count=self.residual_channel_count,
            thread_count=self.thread_count,
        )

    def _convert_messages(self, messages: Sequence[Message]) -> list[Message]:
        return [
            Message(operator and self._convert_operator(operator), _to_array(table), _to_array(gain))
            for operator, table, gain in messages
        ]

    def _convert_operator(self, operator: LinearOperator) -> LinearOperator:
        if operator not in self._constants:
            cpu_operator = operator.index.operator if isinstance(operator, SparseOperator) else operator
            self._constants[operator] = (
                cpu_operator if operator.scale is None else replace(cpu_operator, scale=_to_array(operator.scale))
            )
        return self._constants[operator]


def _to_array(values: Any) -> Any:
    return values.detach().contiguous().numpy() if isinstance(values, Tensor) else values


def _pad_to_layout(table: Tensor) -> NDArray[np.float32]:
    padding_count = get_row_layout(table.shape[1]).row_width - table.shape[1]
    return _to_array(torch.nn.functional.pad(table, (0, padding_count)) if padding_count else table)
