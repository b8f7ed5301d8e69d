"""The primitives on Numba kernels, with each mean-field step fused into one pass over the pixels."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import (
    NO_LABELS,
    Array,
    Backend,
    Features,
    Lattice,
    LinearOperator,
    Message,
    SparseOperator,
    StepResult,
)
from crispseg.backends.cpu import lattice as lattice_ops
from crispseg.backends.cpu.buffer_pool import allocate_table, empty, get_address
from crispseg.backends.cpu.descriptors import describe_operator
from crispseg.backends.cpu.partitions import compute_partition_bounds
from crispseg.backends.cpu.unary import pack_logits
from crispseg.core.separable import Separable, Taps
from crispseg.kernels import log_ratio, unary
from crispseg.kernels.descriptors import OPERATOR_RECORD, STEP_RECORD
from crispseg.kernels.fused_step import get_scratch_size, run_fused_step
from crispseg.kernels.neighbors import find_neighbors
from crispseg.kernels.row_ops import PADDING_LOGIT, get_row_layout
from crispseg.utils.parallel import ScratchPool, map_parallel

Table = NDArray[np.float32]
SplatOutputs = Sequence[tuple[LinearOperator, Table]]
"""Pairs of an operator and the table that receives the marginals splatted along it."""

_MAX_CACHED_PLANS = 8
_NO_PIXELS = np.empty(0, np.int32)


class ActiveSetFields(NamedTuple):
    """The last fields of `STEP_RECORD`: three array addresses, each 0 if unused, a flag and the tolerance."""

    previous_marginals: int = 0
    max_deltas: int = 0
    drift_budgets: int = 0
    has_zeroed_targets: bool = False
    tolerance: float = 0.0


class _StepPlan(NamedTuple):
    """The arguments of the fused kernel."""

    step_record: NDArray[np.void]
    operator_records: NDArray[np.void]
    shared_tables: list[Table]
    """The output tables whose rows all partitions share."""
    references: object
    """Keeps alive every array that the records point to."""


_NO_ACTIVE_SET = ActiveSetFields()


def resample_axis(grid: NDArray[np.float32], axis: int, taps: Taps) -> NDArray[np.float32]:
    """Apply `taps` along one axis of `grid`."""
    leading_shape, trailing_shape = grid.shape[:axis], grid.shape[axis + 1 :]
    source = np.ascontiguousarray(grid, np.float32).reshape(prod(leading_shape), taps.size, prod(trailing_shape))
    source.flags.writeable = False
    out = allocate_table(prod(leading_shape) * len(taps.index), prod(trailing_shape))
    unary.resample_axis(source, taps.index, taps.weight, out)
    return out.reshape(*leading_shape, len(taps.index), *trailing_shape)


@lru_cache(256)
def _get_channel_constants(row_width: int, label_count: int) -> tuple[int, int, int, Table]:
    """Return the addresses of a row of ones and of `find_argmax`'s channel mask and priorities, and their array."""
    constants = np.ones((3, row_width), np.float32)
    constants[1, :label_count], constants[1, label_count:] = 0, PADDING_LOGIT
    constants[2] = np.arange(row_width, 0, -1)
    return get_address(constants[0]), get_address(constants[1]), get_address(constants[2]), constants


def _create_scratch(row_width: int) -> Table:
    scratch = empty((get_scratch_size(row_width),))
    scratch[:] = 0
    return scratch


class CpuBackend(Backend):
    """Reuses buffers between steps, so an instance serves one inference at a time."""

    can_cache_lattices = True

    def __init__(
        self,
        shape: tuple[int, ...],
        label_count: int,
        *,
        residual_channel_count: int = 0,
        thread_count: int = 1,
    ) -> None:
        super().__init__(shape, label_count, residual_channel_count=residual_channel_count)
        self.row_width, self.thread_count = get_row_layout(self.row_width).row_width, thread_count
        self.partition_bounds, self._pixel_count = compute_partition_bounds(shape), prod(shape)
        self._partition_count = len(self.partition_bounds) - 1
        self._double_buffers: dict[Hashable, list[Table]] = {}
        self._scratch_pools: dict[int, ScratchPool[Table]] = {}
        self._plans: dict[Hashable, _StepPlan] = {}
        self._owned_arrays: dict[int, tuple[NDArray[Any], int]] = {}
        """Maps the id of each array that this backend allocated to the array and its address."""

    @override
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
        table = self.allocate_table(logits.shape[1])
        pack_logits(
            logits,
            active_labels,
            table,
            residual_labels=residual_labels,
            inverse_temperature=inverse_temperature,
            bias=bias,
            floor=floor,
            thread_count=self.thread_count,
        )
        return table

    @override
    def build_lattice(self, features: Features) -> Lattice:
        return lattice_ops.build_lattice(features, self.partition_bounds, self.thread_count)

    @override
    def compute_normalization(self, lattice: Lattice, *, symmetric: bool) -> tuple[Array, Array]:
        return lattice_ops.compute_normalization(lattice, symmetric, self.partition_bounds, self.thread_count)

    @override
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        index, weight = np.ascontiguousarray(index, np.int32), np.ascontiguousarray(weight, np.float32)
        return SparseOperator(index, weight, row_count, partition_rows=np.zeros(len(self.partition_bounds), np.int32))

    @override
    def find_neighbors(self, offsets: NDArray[Any], values: Array) -> tuple[Array, Array]:
        return find_neighbors(self.shape, offsets, values, self.thread_count)

    @override
    def compute_log_ratio(self, table: Array, floor: float) -> Array:
        if len(table) < log_ratio.MIN_ROW_COUNT:
            return super().compute_log_ratio(table, floor)
        out = allocate_table(*table.shape)
        log_ratio.compute_log_ratio(table, floor, out, self.thread_count)
        return out

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        table = allocate_table(self._count_splat_rows(operator), values.shape[1])
        self._run_fused_step([Message(None, values)], [(operator, table)], apply_softmax=False)
        return self._splat_across_lines(operator, table)

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        if reverse:
            adjacency = lattice.adjacency._replace(axis_bounds=lattice.adjacency.axis_bounds[::-1].copy())
            lattice = Lattice(lattice.operator, adjacency)
        lattice_ops.blur_lattice(lattice, table, self.thread_count)
        return table

    @override
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        if isinstance(operator, SparseOperator):
            return self.sum_messages([Message(operator, table)])
        grid = table.reshape(*operator.input_shape, -1)
        for axis, taps in reversed(list(enumerate(operator.axes))):
            grid = resample_axis(grid, axis, taps)
        values = grid.reshape(-1, table.shape[1])
        return values if operator.scale is None else values * operator.scale[:, None]

    @override
    def sum_messages(self, messages: Sequence[Message]) -> Array:
        logits = allocate_table(self._pixel_count, messages[0].table.shape[1])
        self._run_fused_step(messages, [], apply_softmax=False, out=logits)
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
        outputs = [
            (operator, self._swap_buffer((index, operator), self._count_splat_rows(operator), self.row_width))
            for index, operator in enumerate(operators)
        ]
        marginals = self._swap_buffer("marginals", self._pixel_count, self.row_width) if keep_marginals else None
        argmax_labels = self._allocate_argmax() if find_argmax else None
        apply_softmax = keep_marginals or bool(operators)
        self._run_fused_step(messages, outputs, apply_softmax=apply_softmax, out=marginals, argmax_out=argmax_labels)
        return StepResult(marginals, [self._splat_across_lines(*output) for output in outputs], argmax_labels)

    @override
    def run_final_step(self, messages: Sequence[Message], *, find_argmax: bool = False) -> StepResult:
        if messages[0].operator is not None:
            return super().run_final_step(messages, find_argmax=find_argmax)
        argmax_labels = self._allocate_argmax() if find_argmax else None
        self.compute_marginals(messages, messages[0].table, argmax_labels)
        return StepResult(messages[0].table, [], argmax_labels)

    def compute_marginals(
        self, messages: Sequence[Message], out: Table, argmax_out: NDArray[np.uint16] | None = None
    ) -> None:
        """Write the softmax of the summed messages to `out`, which may be the table of a dense unary."""
        self._run_fused_step(messages, [], apply_softmax=True, out=out, argmax_out=argmax_out)

    def allocate_table(self, row_count: int) -> Table:
        """Return an uninitialized table that steps can read without a copy."""
        return self._register_array(allocate_table(row_count, self.row_width))

    def _allocate_argmax(self) -> NDArray[np.uint16]:
        return empty((self._pixel_count,), np.uint16)

    def _register_array(self, array: Table) -> Table:
        self._owned_arrays[id(array)] = array, get_address(array)
        return array

    def _get_address(self, array: NDArray[Any] | None) -> int:
        entry = self._owned_arrays.get(id(array))
        return entry[1] if entry else get_address(array)

    def _swap_buffer(self, key: Hashable, *shape: int) -> Table:
        """Return the older of two buffers, because a step reads what the previous one wrote."""
        pair = self._double_buffers.setdefault(key, [])
        pair.append(pair.pop(0) if len(pair) == 2 else self._register_array(empty(shape)))
        return pair[-1]

    def _count_splat_rows(self, operator: LinearOperator) -> int:
        if isinstance(operator, SparseOperator):
            return operator.row_count
        return self._pixel_count // self.shape[-1] * operator.axes[-1].size

    def _splat_across_lines(self, operator: LinearOperator, table: Table) -> Table:
        """Complete a separable splat: the fused kernel splats only along the last axis."""
        if isinstance(operator, SparseOperator):
            return table
        grid = table.reshape(*self.shape[:-1], -1)
        for axis, taps in enumerate(operator.axes[:-1]):
            grid = resample_axis(grid, axis, taps.transposed)
        return grid.reshape(-1, table.shape[1])

    def _run_fused_step(
        self,
        messages: Sequence[Message],
        outputs: SplatOutputs,
        *,
        apply_softmax: bool,
        out: Table | None = None,
        argmax_out: NDArray[np.uint16] | None = None,
        active_set: ActiveSetFields = _NO_ACTIVE_SET,
        list_pixels: Callable[[int], NDArray[np.int32]] | None = None,
    ) -> None:
        """Run the fused kernel on all pixels, or on those that `list_pixels(partition)` returns."""
        key = (apply_softmax, id(out), id(argmax_out), active_set, *map(id, chain(*messages, *outputs)))
        plan = self._plans.get(key)
        if plan is None:
            plan = self._create_plan(messages, outputs, apply_softmax, out, argmax_out, active_set)
            # A plan references the objects in its key, so their ids cannot be reused while it is cached.
            if argmax_out is None and len(self._plans) < _MAX_CACHED_PLANS and self._can_recur(messages, outputs, out):
                self._plans[key] = plan
        step_record, operator_records, shared_tables, _ = plan
        row_width, variant, lanes = get_row_layout(messages[0].table.shape[1])
        kernel = run_fused_step[variant]
        if (scratch_pool := self._scratch_pools.get(row_width)) is None:
            scratch_pool = self._scratch_pools[row_width] = ScratchPool(partial(_create_scratch, row_width))

        def run_partition(partition: int) -> None:
            scratch = scratch_pool.acquire()
            pixels = list_pixels(partition) if list_pixels else _NO_PIXELS
            listed_count = len(pixels) if list_pixels else -1
            kernel(
                partition, self.partition_bounds, pixels, listed_count, step_record, operator_records, scratch, lanes
            )
            scratch_pool.release(scratch)

        # Partitions that share table rows run sequentially, so the order of summation is fixed.
        for table in shared_tables:
            table[...] = 0
        map_parallel(run_partition, self._partition_count, 1 if shared_tables else self.thread_count)

    def _can_recur(self, messages: Sequence[Message], outputs: SplatOutputs, out: Table | None) -> bool:
        """Whether a step uses only this backend's buffers. Caching any other plan would keep temporaries alive."""
        tables = [message.table for message in messages] + [table for _, table in outputs] + [out] * (out is not None)
        has_plain_gains = all(_is_plain_gain(message.gain) for message in messages)
        return has_plain_gains and all(id(table) in self._owned_arrays for table in tables)

    def _create_plan(
        self,
        messages: Sequence[Message],
        outputs: SplatOutputs,
        apply_softmax: bool,
        out: Table | None,
        argmax_out: NDArray[np.uint16] | None,
        active_set: ActiveSetFields,
    ) -> _StepPlan:
        row_width = get_row_layout(messages[0].table.shape[1]).row_width
        ones, channel_mask, priorities, constants = _get_channel_constants(row_width, min(row_width, self.label_count))
        records, references = [], list[object]((constants, out, *messages, *outputs))
        for operator, table, gain in messages:
            if not _is_plain_gain(gain):
                references.append(gain := np.ascontiguousarray(gain, np.float32))
            references.append(table := self._require_table(operator, table, row_width))
            records.append((self._get_address(table), get_address(gain) or ones, *describe_operator(operator)))
        records += [(self._get_address(table), 0, *describe_operator(operator)) for operator, table in outputs]
        step_fields = row_width, self.shape[-1], len(messages), apply_softmax, channel_mask, priorities
        step_record = (*step_fields, self._get_address(out), self._get_address(argmax_out), *active_set)
        shared_tables = [
            table
            for operator, table in outputs
            if isinstance(operator, SparseOperator) and not operator.partition_rows[-1]
        ]
        return _StepPlan(
            np.array([step_record], STEP_RECORD), np.array(records, OPERATOR_RECORD), shared_tables, references
        )

    def _require_table(self, operator: LinearOperator | None, table: Array, row_width: int) -> Table:
        """Return `table`, or a copy of it that the kernel can read."""
        row_count = self._pixel_count if operator is None else operator.row_count
        if table.shape != (row_count, row_width):
            raise AssertionError(f"expected a table of shape {(row_count, row_width)}, but got {table.shape}")
        if id(table) in self._owned_arrays:
            return table
        if not isinstance(operator, Separable):
            return np.ascontiguousarray(table, np.float32)
        # The kernel reads past the end of a separable operator's table, so it needs the guard of `allocate_table`.
        guarded = allocate_table(row_count, row_width)
        guarded[...] = table
        return guarded


def _is_plain_gain(gain: Array) -> bool:
    return gain is None or (gain.dtype == np.float32 and gain.flags.c_contiguous)
