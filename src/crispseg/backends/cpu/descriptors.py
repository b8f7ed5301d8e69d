"""Conversion of linear operators to the records that the kernels read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from crispseg.backends.base import LinearOperator, SparseOperator
from crispseg.backends.cpu.buffer_pool import get_address
from crispseg.core.separable import Taps
from crispseg.kernels.descriptors import DENSE, OPERATOR_RECORD, SEPARABLE, SPARSE
from crispseg.kernels.fused_step import MAX_TAPS

_DENSE_RECORD = (DENSE,) + (0,) * (OPERATOR_RECORD.itemsize // 8 - 3)


def describe_operator(operator: LinearOperator | None) -> tuple[int, ...]:
    """Return an `OPERATOR_RECORD`'s fields after the table and the gain.

    The addresses are valid while `operator` lives.
    """
    return _DENSE_RECORD if operator is None else get_cached_attribute(operator, "_record", _create_record)[0]


def get_cached_attribute[T](operator: LinearOperator, name: str, create: Callable[[Any], T]) -> T:
    """Return `create(operator)`, cached on the operator, which other calls and threads may share."""
    return operator.__dict__.get(name) or operator.__dict__.setdefault(name, create(operator))


def _create_record(operator: LinearOperator) -> tuple[tuple[int, ...], Any]:
    """Return the record's fields, and the arrays that were created for it."""
    scale = None if operator.scale is None else np.ascontiguousarray(operator.scale, np.float32)
    if isinstance(operator, SparseOperator):
        entries = (
            get_address(operator.index),
            get_address(operator.weight),
            operator.index.shape[1],
            get_address(scale),
        )
        return (SPARSE, *entries, get_address(operator.partition_rows), 0, 0, 0, 0, 0, 0, 0), scale
    *leading, last = operator.axes
    if last.size > len(last.index) + 2 or last.index.shape[1] > MAX_TAPS:
        raise AssertionError("the taps exceed the fused step's scratch buffer")
    index, weight = np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
    for taps in leading:
        line_count = len(index) * len(taps.index)
        index = (index[:, None, :, None] * np.int32(taps.size) + taps.index[:, None, :]).reshape(line_count, -1)
        weight = (weight[:, None, :, None] * taps.weight[:, None, :]).reshape(line_count, -1)
    columns = (get_address(last.index), get_address(last.weight), last.index.shape[1], get_address(scale), 0)
    stencil_range = _find_stencil_columns(last) if scale is None else (0, 0)
    record = (
        SEPARABLE,
        *columns,
        get_address(index),
        get_address(weight),
        index.shape[1],
        last.size,
        *stencil_range,
        0,
    )
    return record, (scale, index, weight)


def _find_stencil_columns(taps: Taps) -> tuple[int, int]:
    """Return the range of columns around the middle whose taps form one shift-invariant stencil."""
    column_count, tap_count = taps.index.shape
    middle = column_count // 2
    expected = taps.index[middle, 0] + np.arange(-middle, column_count - middle)[:, None] + np.arange(tap_count)
    irregular = np.flatnonzero(((taps.index != expected) | (taps.weight != taps.weight[middle])).any(axis=1))
    return irregular[irregular <= middle].max(initial=-1) + 1, irregular[irregular >= middle].min(initial=column_count)
