"""A CPU backend that recomputes only the pixels whose marginals may have changed. See `kernels.active_set`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import log
from typing import override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, LinearOperator, Message, SparseOperator, SplatTarget, StepResult, get_operator
from crispseg.backends.cpu.backend import ActiveSetFields, CpuBackend, SplatOutputs, Table
from crispseg.backends.cpu.buffer_pool import empty, get_address
from crispseg.backends.cpu.descriptors import describe_operator, get_cached_attribute
from crispseg.kernels import active_set
from crispseg.kernels.compaction import PADDING
from crispseg.kernels.descriptors import CELL_SIZE, GUARD_FLOATS, OPERATOR_RECORD
from crispseg.kernels.row_ops import get_row_layout
from crispseg.utils.parallel import ScratchPool, map_parallel

_ROWS_PER_PART = 1 << 14
_SAMPLE_STRIDE = 7
_MIN_INACTIVE_TO_SKIP = 0.35
"""The fraction of inactive pixels below which tracking changes costs more than skipping saves."""
_MIN_INACTIVE_TO_STORE = 0.1
"""The fraction of inactive pixels above which the marginals are stored, so that the next step can skip pixels."""
_MIN_ITERATIONS_FOR_TILE_ROWS = 6
_MAX_TILED_ROWS = 1 << 15
"""The rows per partition above which listing a tile's rows, which scans them, takes too long."""


class UpdateMode(Enum):
    """How a step updates the marginals."""

    INITIAL = auto()
    """The step on the unary alone: compute, store and splat all pixels."""
    FULL = auto()
    """Compute, store and splat all pixels."""
    STREAMING = auto()
    """Compute and splat all pixels, without storing the marginals."""
    DELTA = auto()
    """Compute and store all pixels, and splat only their changes."""
    ACTIVE_SET = auto()
    """Compute and store only the active pixels, and splat only their changes."""

    @property
    def splats_deltas(self) -> bool:
        return self in (UpdateMode.DELTA, UpdateMode.ACTIVE_SET)


def select_update_mode(previous: UpdateMode | None, inactive_fraction: float, keep_marginals: bool) -> UpdateMode:
    """Return the mode of the next step, given the previous mode and the fraction of pixels it left inactive."""
    if previous is None:
        return UpdateMode.INITIAL
    # Splatting changes requires the previous marginals.
    can_splat_deltas = inactive_fraction >= _MIN_INACTIVE_TO_SKIP and previous is not UpdateMode.STREAMING
    if previous is UpdateMode.INITIAL:
        # The first messages have no predecessors to bound their drift, so every pixel is active.
        return UpdateMode.DELTA if can_splat_deltas else UpdateMode.FULL
    if can_splat_deltas:
        return UpdateMode.ACTIVE_SET
    return UpdateMode.FULL if keep_marginals or inactive_fraction > _MIN_INACTIVE_TO_STORE else UpdateMode.STREAMING


@dataclass(eq=False)
class _TrackedTable:
    """A double-buffered table, with each row's largest change in the last step."""

    table: Table
    pending: Table
    """Receives the next values, or their difference from `table`."""
    max_deltas: Table
    has_changed: bool = True

    def swap_buffers(self) -> None:
        self.table, self.pending = self.pending, self.table


@dataclass(eq=False)
class _MessageSource:
    """The parts of one factor's messages that stay the same between iterations."""

    operator: LinearOperator
    gain: Array
    tracked: _TrackedTable
    record: tuple[int, ...]
    drift_scale: float


class ActiveSetBackend(CpuBackend):
    """Serves one run of the mean-field loop. Each step's marginals are within `tolerance` of a full step's."""

    def __init__(
        self,
        shape: tuple[int, ...],
        label_count: int,
        *,
        tolerance: float,
        iterations: int,
        residual_channel_count: int = 0,
        thread_count: int = 1,
    ) -> None:
        super().__init__(shape, label_count, residual_channel_count=residual_channel_count, thread_count=thread_count)
        self._tolerance, self._iterations = tolerance, iterations
        self._mode: UpdateMode | None = None
        self._inactive_fraction = 0.0
        line_length = shape[-1]
        budgets = empty((self._pixel_count // line_length, line_length + -line_length % CELL_SIZE))
        budgets[:, line_length:] = np.inf
        self._padded_budgets, self._drift_budgets = self._register_array(budgets), budgets[:, :line_length]
        self._pixel_lists = empty(
            (self._partition_count, int(np.diff(self.partition_bounds).max()) + PADDING), np.int32
        )
        self._active_pixels = list(self._pixel_lists[:, :0])
        self._has_zeroed_targets = False
        self._marginals = self.allocate_table(self._pixel_count)
        self._tracked_marginals: _TrackedTable | None = None
        """Set if a factor reads the marginals themselves, which then must not change during a step."""
        self._splatted: list[_TrackedTable] = []
        self._message_copies: dict[int, _TrackedTable] = {}
        self._sources: dict[int, _MessageSource] = {}

    @override
    def run_iteration(
        self,
        messages: Sequence[Message],
        targets: Sequence[SplatTarget],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        operators = [get_operator(target) for target in targets]
        mode = self._mode = select_update_mode(self._mode, self._inactive_fraction, keep_marginals)
        if mode is UpdateMode.INITIAL:
            self._allocate_tracked_tables(operators, keep_marginals)
        argmax_labels = self._allocate_argmax() if find_argmax else None
        outputs = [(operator, tracked.pending) for operator, tracked in zip(operators, self._splatted, strict=True)]
        has_changed = self._update_marginals(mode, messages, outputs, argmax_labels)
        needs_deltas = select_update_mode(mode, self._inactive_fraction, keep_marginals) is UpdateMode.ACTIVE_SET
        tables = []
        for target, operator, tracked in zip(targets, operators, self._splatted, strict=True):
            if has_changed:
                self.blur_splatted(target, tracked.pending)
                self._commit_table(tracked, accumulate=mode.splats_deltas, measure_deltas=needs_deltas)
            tracked.has_changed = has_changed
            tables.append(self._splat_across_lines(operator, tracked.table))
        self._has_zeroed_targets = mode.splats_deltas or needs_deltas
        # In the other modes the fused kernel has measured the marginals' deltas already.
        self._commit_marginals(mode, has_changed, measure_deltas=needs_deltas and mode is UpdateMode.FULL)
        return StepResult(self._marginals if keep_marginals else None, tables, argmax_labels)

    @override
    def run_final_step(self, messages: Sequence[Message], *, find_argmax: bool = False) -> StepResult:
        mode = self._mode = select_update_mode(self._mode, self._inactive_fraction, keep_marginals=True)
        argmax_labels = self._allocate_argmax() if find_argmax else None
        has_changed = self._update_marginals(mode, messages, [], argmax_labels)
        self._commit_marginals(mode, has_changed, measure_deltas=False)
        return StepResult(self._marginals, [], argmax_labels)

    def _allocate_tracked_tables(self, operators: Sequence[LinearOperator], keep_marginals: bool) -> None:
        self._splatted = [self._create_tracked_table(self._count_splat_rows(operator)) for operator in operators]
        if keep_marginals:
            max_deltas = self._swap_buffer("max_deltas", self._pixel_count)
            self._tracked_marginals = _TrackedTable(self._marginals, self.allocate_table(self._pixel_count), max_deltas)

    def _create_tracked_table(self, row_count: int) -> _TrackedTable:
        max_deltas = self._register_array(empty((row_count,)))
        max_deltas[:] = 0
        return _TrackedTable(self.allocate_table(row_count), self.allocate_table(row_count), max_deltas)

    def _update_marginals(
        self,
        mode: UpdateMode,
        messages: Sequence[Message],
        outputs: SplatOutputs,
        argmax_out: NDArray[np.uint16] | None,
    ) -> bool:
        """Run one step in `mode`, and return whether it computed any pixel."""
        is_sparse = mode is UpdateMode.ACTIVE_SET
        messages = [messages[0], *(self._track_message(*pair, is_sparse) for pair in enumerate(messages[1:]))]
        if not is_sparse:
            self._compute_pixels(mode, messages, outputs, argmax_out)
            return True
        has_changed = self._compute_active_pixels(messages, outputs)
        if argmax_out is not None:
            self._run_fused_step([Message(None, self._marginals)], [], apply_softmax=False, argmax_out=argmax_out)
        return has_changed

    def _compute_pixels(
        self,
        mode: UpdateMode,
        messages: Sequence[Message],
        outputs: SplatOutputs,
        argmax_out: NDArray[np.uint16] | None = None,
        list_pixels: Callable[[int], NDArray[np.int32]] | None = None,
    ) -> None:
        """Run the fused kernel, which also resets the drift budgets of the pixels that it computes."""
        tracked, previous_marginals, max_deltas = self._tracked_marginals, 0, 0
        if mode.splats_deltas:
            previous_marginals = self._get_address(self._marginals)
            if tracked:
                tracked.max_deltas = self._swap_buffer("max_deltas", self._pixel_count)
                max_deltas = self._get_address(tracked.max_deltas)
        out = tracked.pending if tracked else None if mode is UpdateMode.STREAMING else self._marginals
        fields = ActiveSetFields(
            previous_marginals,
            max_deltas,
            self._get_address(self._padded_budgets),
            self._has_zeroed_targets,
            self._tolerance,
        )
        self._run_fused_step(
            messages,
            outputs,
            apply_softmax=True,
            out=out,
            argmax_out=argmax_out,
            active_set=fields,
            list_pixels=list_pixels,
        )
        sample = self._drift_budgets[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
        # The second step computes every pixel, and skips only the splat of those below the change threshold. Computing
        # the changes pays off if there are many, or if tracked marginals need them anyway.
        odds_fraction = active_set.CHANGE_THRESHOLD_FRACTION if mode is UpdateMode.INITIAL and not tracked else 1
        # This is the budget of a pixel whose odds are `odds_fraction` times the tolerance.
        min_budget = log(1 + active_set.BUDGET_FRACTION / odds_fraction)
        self._inactive_fraction = np.count_nonzero(sample > min_budget) / sample.size

    def _compute_active_pixels(self, messages: Sequence[Message], outputs: SplatOutputs) -> bool:
        """Compute the pixels whose drift budget is used up, and return whether there were any."""
        sources = [source for source in self._sources.values() if source.tracked.has_changed]
        if not sources:
            return False
        records = np.array([self._describe_source(source) for source in sources], OPERATOR_RECORD)
        drift_scales = np.array([source.drift_scale for source in sources], np.float32)
        active_pixels, bounds, line_length = self._active_pixels, self.partition_bounds, self.shape[-1]

        def list_pixels(partition: int) -> NDArray[np.int32]:
            pixels = self._pixel_lists[partition]
            count = active_set.update_active_set(
                partition,
                bounds,
                line_length,
                records,
                drift_scales,
                self._padded_budgets,
                np.empty(line_length + GUARD_FLOATS, np.float32),
                pixels,
            )
            active_pixels[partition] = pixels[:count]
            return active_pixels[partition]

        self._compute_pixels(UpdateMode.ACTIVE_SET, messages, outputs, list_pixels=list_pixels)
        if tracked := self._tracked_marginals:
            # Messages read the neighbors' previous marginals, so the copy waits until all partitions are done.
            _, variant, lanes = get_row_layout(self.row_width)

            def store_marginals(partition: int) -> None:
                pixels = active_pixels[partition]
                active_set.scatter_rows[variant](tracked.pending, bounds[partition], pixels, tracked.table, lanes)

            map_parallel(store_marginals, self._partition_count, self.thread_count)
        return any(map(len, active_pixels))

    def _describe_source(self, source: _MessageSource) -> tuple[int, ...]:
        """Return the operator record that `update_active_set` reads."""
        operator, tile_rows = source.operator, 0
        # Listing each tile's rows pays off if many pixels share a row and many iterations use the list.
        if (
            self._iterations >= _MIN_ITERATIONS_FOR_TILE_ROWS
            and isinstance(operator, SparseOperator)
            and 0 < operator.partition_rows[-1] < min(self._pixel_count // 3, _MAX_TILED_ROWS * self._partition_count)
        ):
            tile_rows = get_cached_attribute(operator, "_tile_rows", self._list_tile_rows)[0]
        return self._get_address(source.tracked.max_deltas), *source.record[:-1], tile_rows

    def _list_tile_rows(self, operator: SparseOperator) -> tuple[int, object]:
        """Return the address of an array with the address of each partition's list, and references to all of them."""
        bounds, row_counts = self.partition_bounds, np.diff(operator.partition_rows).tolist()
        max_length = int(np.diff(bounds).max() + 1) * (operator.index.shape[1] + 1)
        scratch_pool = ScratchPool(lambda: empty((max_length,), np.int32))

        def list_rows(partition: int) -> NDArray[np.int32]:
            marks, out = np.zeros(row_counts[partition] + PADDING, np.int32), scratch_pool.acquire()
            length = active_set.list_tile_rows(partition, bounds, self.shape[-1], operator.index, marks, out)
            rows = out[:length].copy()
            scratch_pool.release(out)
            return rows

        row_lists = map_parallel(list_rows, len(row_counts), self.thread_count)
        addresses = np.array([get_address(rows) for rows in row_lists], np.int64)
        return get_address(addresses), (addresses, row_lists)

    def _track_message(self, index: int, message: Message, measure_deltas: bool) -> Message:
        """Return the message with a tracked table. A table that a factor computed is copied into one."""
        operator, table, gain = message
        assert operator is not None
        candidates = self._tracked_marginals, *self._splatted
        tracked = next((candidate for candidate in candidates if candidate and candidate.table is table), None)
        needs_copy = tracked is None
        if tracked is None:
            if index not in self._message_copies or self._message_copies[index].table.shape != table.shape:
                self._message_copies[index] = self._create_tracked_table(len(table))
            tracked = self._message_copies[index]
        source = self._sources.get(index)
        if not (source and source.operator is operator and source.gain is gain and source.tracked is tracked):
            # The drift relative to the previous message is unknown, so every pixel becomes active.
            self._sources[index] = _MessageSource(operator, gain, tracked, *_compute_drift_bound(operator, gain))
            self._drift_budgets[:], tracked.has_changed, measure_deltas = -1, True, False
        if needs_copy:
            tracked.pending[...] = table
            self._commit_table(tracked, accumulate=False, measure_deltas=measure_deltas)
        return Message(operator, tracked.table, gain)

    def _commit_marginals(self, mode: UpdateMode, has_changed: bool, *, measure_deltas: bool) -> None:
        if tracked := self._tracked_marginals:
            if mode is not UpdateMode.ACTIVE_SET:
                self._commit_table(tracked, accumulate=False, measure_deltas=measure_deltas)
            self._marginals, tracked.has_changed = tracked.table, has_changed

    def _commit_table(self, tracked: _TrackedTable, *, accumulate: bool, measure_deltas: bool) -> None:
        """Add the pending values to the table if `accumulate`, and otherwise replace the table with them."""
        if not (accumulate or measure_deltas):
            tracked.swap_buffers()
            return
        row_count, (_, variant, lanes) = len(tracked.table), get_row_layout(self.row_width)
        kernel = active_set.merge_rows[variant]

        def merge_part(part: int) -> None:
            first_row, end_row = part * _ROWS_PER_PART, min(row_count, (part + 1) * _ROWS_PER_PART)
            kernel(tracked.pending, tracked.table, tracked.max_deltas, first_row, end_row, accumulate, lanes)

        map_parallel(merge_part, -(-row_count // _ROWS_PER_PART), self.thread_count)


def _compute_drift_bound(operator: LinearOperator, gain: Array) -> tuple[tuple[int, ...], float]:
    """Return an operator's record, and the largest drift of a logit difference per unit of change in its table."""
    drift_scale, row_bounds = 2 * (1.0 if gain is None else float(np.abs(gain).max())), None
    if isinstance(operator, SparseOperator) and isinstance(operator.bound, np.ndarray):
        row_bounds = operator.bound
    elif isinstance(operator, SparseOperator) and operator.bound is not None:
        drift_scale *= operator.bound
    else:
        if isinstance(operator, SparseOperator):
            weight = operator.weight
        else:
            weight = np.abs(operator.axes[-1].weight).sum(axis=1, keepdims=True)
        drift_scale *= weight.shape[1] * max(weight.max(), -weight.min())
        drift_scale *= 1 if operator.scale is None else np.abs(operator.scale).max()
    return (get_address(row_bounds), *describe_operator(operator)), drift_scale
