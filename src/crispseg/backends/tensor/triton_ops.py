"""The primitives on CUDA: `TorchOps` with Triton kernels for the per-pixel and per-vertex work."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from crispseg.backends.base import Array, Lattice, LinearOperator, Message, SparseOperator, StepResult
from crispseg.backends.tensor import streams
from crispseg.backends.tensor.torch_ops import MIN_UNARY_LOGIT, TorchOps
from crispseg.backends.tensor.triton_launch import count_blocks, launch_kernel, round_up_to_power_of_two
from crispseg.kernels.row_ops import PADDING_LOGIT

BLOCK_SIZE, KEY_BLOCK_SIZE = 1024, 512
"""The numbers of values and of lattice keys that one Triton program processes."""
STEP_WARP_COUNT, RUN_LENGTH = 4, 32
"""The fused step holds 4 values per thread, and sums up to `RUN_LENGTH` pixels before an atomic addition."""

_MAX_SIMPLEX_SIZE, _MAX_KEY_COUNT = 12, 1 << 29
_MAX_FUSED_WIDTH, _MAX_MATMUL_WIDTH = 256, 64
_MAX_OPERATOR_ENTRIES, _MAX_SPLAT_ENTRIES = 8, 16
"""Each entry of a fused splat occupies 5 registers per thread."""
_MAX_PROGRAM_COUNT = 4096
"""The grid size of kernels that loop over a row count in device memory."""
_WORST_CASE_MEMORY_FRACTION = 1 / 8


class _Adjacency(NamedTuple):
    neighbors: Sequence[Tensor]
    """For each lattice axis, the (row count, 2) successors and predecessors, with -1 for none."""
    vertex_count: Tensor


class TritonOps(TorchOps):
    """Rows are padded to a multiple of 4 channels, so that loads and atomic additions are 16 bytes wide.

    Without gradients, a lattice's tables have room for the largest possible number of vertices, so the host never waits
    for the actual number. Only that many rows are initialized, and such a table has it as `table.used_row_count`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.row_width += -self.row_width % 4 if self.row_width > 2 else 0
        self._has_gradients = torch.is_grad_enabled()
        self._entries: dict[LinearOperator, tuple[Tensor, Tensor]] = {}

    @override
    def run_step(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        if self.row_width > _MAX_FUSED_WIDTH:
            return super().run_step(messages, operators, find_argmax=find_argmax)
        return self._run_fused(messages, operators, keep_values=keep_marginals, softmax=True, find_argmax=find_argmax)

    @override
    def backpropagate_step(
        self, marginals: Tensor, messages: Sequence[Message], operators: Sequence[LinearOperator]
    ) -> tuple[Tensor, list[Tensor]]:
        if self.row_width > _MAX_FUSED_WIDTH:
            return super().backpropagate_step(marginals, messages, operators)
        return self._run_fused(messages, operators, marginals=marginals)[:2]

    @override
    def sum_messages(self, messages: Sequence[Message]) -> Array:
        if any(self._can_fuse(operator, table.shape[1]) for operator, table, _ in messages):
            return self._run_fused(messages, []).marginals
        return super().sum_messages(messages)

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        if self._can_fuse(operator, values.shape[1]) and not torch.are_deterministic_algorithms_enabled():
            return self._run_fused([Message(None, values)], [operator], keep_values=False).splatted_marginals[0]
        return super().splat_values(operator, values)

    def _run_fused(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_values: bool = True,
        softmax: bool = False,
        marginals: Tensor | None = None,
        find_argmax: bool = False,
    ) -> StepResult:
        """Launch `step.run_step`. Operators that it cannot take are applied before and after it."""
        width = messages[0].table.shape[1]
        fused = [message for message in messages if self._can_fuse(message.operator, width)]
        base = super().sum_messages([message for message in messages if not self._can_fuse(message.operator, width)])
        tables: dict[int, Tensor] = {}
        entry_count = 0
        for position, operator in enumerate(operators):
            # Atomic additions have no fixed order.
            if self._can_fuse(operator, width) and not torch.are_deterministic_algorithms_enabled():
                entry_count += _count_entries(operator)
                if entry_count <= _MAX_SPLAT_ENTRIES:
                    tables[position] = self._create_zero_table(operator, width)
        values = self.empty(self.pixel_count, width) if keep_values or len(tables) < len(operators) else None
        argmax = torch.empty(self.pixel_count, dtype=torch.int64, device=self.device) if find_argmax else None
        slices = [self._describe_operator(message.operator, message.table) for message in fused]
        splats = [self._describe_operator(operators[position], table) for position, table in tables.items()]
        gains = [self.asarray(np.ones(width)) if gain is None else gain.contiguous() for _, _, gain in fused]
        block_width = round_up_to_power_of_two(width)
        run_count = max(1, min(128 * STEP_WARP_COUNT // block_width, 32 * STEP_WARP_COUNT))
        # Shorter runs give a narrow table enough programs, and a step without splats needs none.
        run_length = min(RUN_LENGTH, 2048 // run_count) if splats else 4
        self._launch(
            "step.run_step",
            self.batch_size * count_blocks(prod(self.shape), run_count * run_length),
            *(values, argmax, base, marginals),
            tuple(operands for operands, _ in slices),
            tuple(gains),
            tuple(operands for operands, _ in splats),
            *(prod(self.shape), self.label_count),
            *(tuple(entry_format for _, entry_format in described) for described in (slices, splats)),
            *(softmax, width, block_width, run_count, run_length),
            num_warps=STEP_WARP_COUNT,
        )
        splatted = [
            tables[position] if position in tables else self.splat_values(operator, values)
            for position, operator in enumerate(operators)
        ]
        return StepResult(values, splatted, argmax)

    def _can_fuse(self, operator: LinearOperator | None, width: int) -> bool:
        if operator is None or width > _MAX_FUSED_WIDTH or _count_entries(operator) > _MAX_OPERATOR_ENTRIES:
            return False
        return isinstance(operator, SparseOperator) or operator.output_shape == self.shape

    def _describe_operator(self, operator: Any, table: Tensor) -> tuple[tuple[Any, ...], tuple[int, bool]]:
        """Return the operands and the format of an operator in `step.run_step`."""
        if operator not in self._entries:
            self._entries[operator] = self._expand_entries(operator)
        index, weight = self._entries[operator]
        image_row_count = 0 if isinstance(operator, SparseOperator) else operator.row_count
        return (table.contiguous(), index, weight, image_row_count), (index.shape[1], len(index) < self.pixel_count)

    def _expand_entries(self, operator: LinearOperator) -> tuple[Tensor, Tensor]:
        """Return an operator's (pixel count, k) rows and weights, for one image if all images have the same."""
        if isinstance(operator, SparseOperator):
            index, weight = operator.index, operator.weight
        else:
            index, weight = self._upload_taps(operator.axes[0])
            for taps in operator.axes[1:]:
                axis_index, axis_weight = (part[:, None] for part in self._upload_taps(taps))
                index = torch.add(axis_index, index[:, None, :, None], alpha=taps.size).flatten(2).flatten(0, 1)
                weight = (axis_weight * weight[:, None, :, None]).flatten(2).flatten(0, 1)
        if operator.scale is not None:
            weight = (self._get_scale(operator).view(-1, len(weight), 1) * weight).flatten(0, 1)
            index = index if len(index) == len(weight) else index.repeat(self.batch_size, 1)
        return index.contiguous(), weight.contiguous()

    def _create_zero_table(self, operator: LinearOperator, width: int) -> Tensor:
        if not isinstance(operator, SparseOperator):
            return self.empty(self.batch_size * operator.row_count, width).zero_()
        table = self.empty(operator.row_count, width)
        if operator.used_row_count is None or self._has_gradients or width > _MAX_FUSED_WIDTH:
            return table.zero_()
        return self._transform_rows(table, operator.used_row_count)

    @override
    def find_simplices(self, scaled: Tensor, key_steps: Tensor, image_keys: Tensor) -> tuple[Tensor, Tensor]:
        row_count, size = scaled.shape[1], len(key_steps)
        if size > _MAX_SIMPLEX_SIZE:
            return super().find_simplices(scaled, key_steps, image_keys)
        keys, weights = key_steps.new_empty(row_count, size), scaled.new_empty(row_count, size)
        self._launch(
            "lattice.find_simplices",
            count_blocks(row_count, 128),
            *(keys, weights, scaled, key_steps, image_keys, row_count, row_count // len(image_keys), size, 128),
            enable_fp_fusion=False,
        )
        return keys, weights

    @override
    def connect_vertices(self, keys: Tensor, weight: Tensor, key_steps: Tensor) -> Lattice:
        key_count, size = keys.numel(), len(key_steps)
        # The hash table numbers the vertices in no fixed order, which would change sums over them.
        if torch.are_deterministic_algorithms_enabled() or key_count > _MAX_KEY_COUNT:
            return super().connect_vertices(keys, weight, key_steps)
        slot_count, block_count = key_count + key_count // 2, count_blocks(key_count, KEY_BLOCK_SIZE)
        slot_keys = keys.new_full((slot_count,), torch.iinfo(torch.int64).min)
        slot_rows, row_slots, index = (
            keys.new_empty(shape, dtype=torch.int32) for shape in (slot_count, key_count, keys.shape)
        )
        vertex_count = index.new_zeros(1)
        hash_table = slot_keys, slot_rows, row_slots, vertex_count
        self._launch("lattice.insert_keys", block_count, *hash_table, keys, key_count, slot_count, size, KEY_BLOCK_SIZE)
        self._launch(
            "lattice.find_rows", block_count, index, slot_keys, slot_rows, keys, key_count, slot_count, KEY_BLOCK_SIZE
        )
        is_exact = not (streams.is_capturing(self.device) or self._can_allocate_worst_case(key_count, size))
        row_count = int(vertex_count) if is_exact else key_count
        row_capacity = row_count + -row_count % 16  # Triton compiles a kernel again for another alignment.
        neighbors = index.new_empty(size, row_capacity, 2)
        self._launch(
            "lattice.find_neighbors",
            min(count_blocks(2 * row_count, 128), _MAX_PROGRAM_COUNT),
            *(neighbors, *hash_table, key_steps, row_capacity, slot_count, size, 128),
        )
        operator = SparseOperator(index, weight, row_count, used_row_count=None if is_exact else vertex_count)
        return Lattice(operator, _Adjacency(neighbors.unbind(), vertex_count))

    def _can_allocate_worst_case(self, vertex_count: int, simplex_size: int) -> bool:
        """The backward pass would keep the tables of every iteration, and sum over their unused rows."""
        byte_count = vertex_count * (3 * 4 * self.row_width + 8 * simplex_size)
        max_byte_count = _WORST_CASE_MEMORY_FRACTION * streams.get_total_memory(self.device)
        skips_unused_rows = self.row_width <= _MAX_MATMUL_WIDTH and simplex_size <= _MAX_OPERATOR_ENTRIES
        return skips_unused_rows and not self._has_gradients and byte_count <= max_byte_count

    @override
    def compute_normalization(self, lattice: Lattice, *, symmetric: bool) -> tuple[Array, Array]:
        """Only the CPU's active set reads the vertices' factors, so they are None."""
        mass = self.filter_ones(lattice)[0][:, 0].add_(1e-20)
        return mass.rsqrt_() if symmetric else mass.reciprocal_(), None

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        if not isinstance(lattice.adjacency, _Adjacency):
            return super().blur_lattice(lattice, table, reverse=reverse)
        (neighbors, vertex_count), used_row_count = lattice.adjacency, lattice.operator.used_row_count
        axes, (row_count, width) = neighbors[:: -1 if reverse else 1], table.shape
        block_width = min(round_up_to_power_of_two(width), _MAX_FUSED_WIDTH)
        block_rows = BLOCK_SIZE // max(2 * block_width, 8)
        grid = min(count_blocks(row_count, block_rows), _MAX_PROGRAM_COUNT), count_blocks(width, block_width)
        for axis_pair in zip_longest(axes[::2], axes[1::2]):
            out = self.empty(row_count, width)
            out = out.zero_() if used_row_count is not None and self._has_gradients else out
            operands = out, table, *axis_pair, vertex_count, width, block_rows, block_width
            launch_kernel(self.device, "lattice.blur_lattice", grid, *operands)
            table = out
        table.used_row_count = None if self._has_gradients else used_row_count
        return table

    @override
    def matmul(self, table: Array, matrix: Array) -> Array:
        if (used_row_count := getattr(table, "used_row_count", None)) is None or len(matrix) > _MAX_MATMUL_WIDTH:
            return super().matmul(table, matrix)
        return self._transform_rows(torch.empty_like(table), used_row_count, table, matrix=matrix)

    @override
    def compute_log_ratio(self, table: Array, floor: float) -> Array:
        if table.shape[1] > _MAX_FUSED_WIDTH:
            return super().compute_log_ratio(table, floor)
        if (used_row_count := getattr(table, "used_row_count", None)) is None:
            used_row_count = torch.full((1,), len(table), dtype=torch.int32, device=self.device)
        return self._transform_rows(self.empty(*table.shape), used_row_count, table, floor=float(floor))

    def _transform_rows(
        self, out: Tensor, used_row_count: Tensor, table: Any = None, matrix: Any = None, floor: float | None = None
    ) -> Tensor:
        row_count, width = out.shape
        block_width = max(round_up_to_power_of_two(width), 1 if matrix is None else 16)
        block_rows = BLOCK_SIZE // block_width
        self._launch(
            "rows.transform_rows",
            min(count_blocks(row_count, block_rows), _MAX_PROGRAM_COUNT),
            *(out, table, matrix, floor, used_row_count, width, block_rows, block_width),
        )
        return out

    @override
    def to_rows(self, planes: Tensor, padding: float) -> Tensor:
        if self.row_width > _MAX_FUSED_WIDTH:
            return super().to_rows(planes, padding)
        return self._launch_to_rows(planes, None, None, padding)

    @override
    def create_unary_table(self, planes: Tensor, inverse_temperature: Tensor, bias: Tensor) -> Tensor:
        if self.row_width > _MAX_FUSED_WIDTH:
            return super().create_unary_table(planes, inverse_temperature, bias)
        return self._launch_to_rows(planes, inverse_temperature, bias, float(PADDING_LOGIT))

    def _launch_to_rows(self, planes: Tensor, inverse_temperature: Any, bias: Any, padding: float) -> Tensor:
        _, label_count, pixel_count = planes.shape
        table = self.empty(self.batch_size * pixel_count, self.row_width)
        program_count, block_shape = self._compute_transpose_grid(pixel_count)
        self._launch(
            "rows.to_rows",
            program_count,
            *(table, planes, inverse_temperature, bias, MIN_UNARY_LOGIT, padding, pixel_count, label_count),
            *block_shape,
        )
        return table

    @override
    def to_planes(self, table: Tensor, *, log_softmax: bool = False) -> Tensor:
        if self.row_width > _MAX_FUSED_WIDTH:
            return super().to_planes(table, log_softmax=log_softmax)
        pixel_count = len(table) // self.batch_size
        planes = self.empty(self.batch_size, self.label_count, pixel_count)
        program_count, block_shape = self._compute_transpose_grid(pixel_count)
        self._launch(
            "rows.to_planes", program_count, planes, table, pixel_count, self.label_count, log_softmax, *block_shape
        )
        return planes

    def _compute_transpose_grid(self, pixel_count: int) -> tuple[int, tuple[int, int, int]]:
        block_width = round_up_to_power_of_two(self.row_width)
        block_rows = max(2 * BLOCK_SIZE // block_width, 16)
        return self.batch_size * count_blocks(pixel_count, block_rows), (self.row_width, block_rows, block_width)

    @override
    def gather_weighted_sum(
        self, table: Tensor, index: Tensor, weight: Tensor, scale: Any = None, gain: Any = None, base: Any = None
    ) -> Tensor:
        (batch_count, table_row_count, width), (row_count, entries_per_row) = table.shape, index.shape
        out = table.new_empty(batch_count, row_count, width)
        program_count, block_shape = _compute_launch_grid(batch_count * row_count, width)
        sizes = batch_count * row_count, row_count, table_row_count, width, entries_per_row
        self._launch(
            "rows.gather_weighted_sum",
            program_count,
            out,
            table,
            index,
            weight,
            scale,
            gain,
            base,
            *sizes,
            *block_shape,
        )
        return out

    @override
    def scatter_weighted_sum(self, values: Tensor, index: Tensor, weight: Tensor, scale: Any, row_count: int) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return super().scatter_weighted_sum(values, index, weight, scale, row_count)
        table = values.new_zeros(row_count, values.shape[1])
        program_count, block_shape = _compute_launch_grid(*values.shape)
        operands = table, values, index, weight, scale, *values.shape, index.shape[1]
        self._launch("rows.scatter_weighted_sum", program_count, *operands, *block_shape)
        return table

    @override
    def compare_rows(self, values: Tensor, table: Tensor, index: Tensor, *, distance: bool) -> Tensor:
        (row_count, width), out = values.shape, values.new_empty(index.shape)
        program_count, block_shape = _compute_launch_grid(row_count, min(width, 32))
        operands = out, values, table, index, row_count, distance, width, index.shape[1]
        self._launch("rows.compare_rows", program_count, *operands, *block_shape)
        return out

    def _launch(self, name: str, program_count: int, *operands: Any, **options: Any) -> None:
        launch_kernel(self.device, name, (program_count,), *operands, **options)


def _count_entries(operator: LinearOperator) -> int:
    if isinstance(operator, SparseOperator):
        return operator.index.shape[1]
    return prod(taps.index.shape[1] for taps in operator.axes)


def _compute_launch_grid(row_count: int, width: int) -> tuple[int, tuple[int, int]]:
    """Return the number of programs, and the (row count, width) of each one's block."""
    block_width = min(round_up_to_power_of_two(width), 256)
    block_rows = min(BLOCK_SIZE // block_width, 256)
    return count_blocks(row_count, block_rows) * count_blocks(width, block_width), (block_rows, block_width)
