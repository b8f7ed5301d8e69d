"""The reference backend: the primitives in unoptimized float64 NumPy, which tests compare the other backends with."""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, Backend, Features, Lattice, LinearOperator, SparseOperator
from crispseg.core.separable import Taps


class ReferenceBackend(Backend):
    dtype = np.float64

    @override
    def build_lattice(self, features: Features) -> Lattice:
        simplices, weight = find_simplices(features)
        simplex_size = simplices.shape[-1]
        vertices, index = np.unique(simplices.reshape(-1, simplex_size), axis=0, return_inverse=True)
        vertex_rows = {vertex: row for row, vertex in enumerate(map(tuple, vertices.tolist()))}
        adjacency = [
            [[vertex_rows.get(tuple(other), -1) for other in (vertices + sign * step).tolist()] for sign in (1, -1)]
            for step in simplex_size * np.eye(simplex_size, dtype=int) - 1
        ]
        return Lattice(SparseOperator(index.reshape(weight.shape), weight, len(vertices)), np.array(adjacency))

    @override
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        return SparseOperator(index, self.asarray(weight), row_count)

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        for successors, predecessors in lattice.adjacency[:: -1 if reverse else 1]:
            padded = np.vstack([table, np.zeros_like(table[:1])])  # Index -1, an absent neighbor.
            table = table + (padded[successors] + padded[predecessors]) / 2
        return table

    @override
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        if isinstance(operator, SparseOperator):
            values = np.einsum("nk,nkl->nl", operator.weight, table[operator.index])
        else:
            values = _apply_along_axes([_to_dense_matrix(taps) for taps in operator.axes], table)
        return values if operator.scale is None else values * operator.scale[:, None]

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        values = values if operator.scale is None else values * operator.scale[:, None]
        if not isinstance(operator, SparseOperator):
            return _apply_along_axes([_to_dense_matrix(taps).T for taps in operator.axes], values)
        table = np.zeros((operator.row_count, values.shape[1]))
        np.add.at(table, operator.index, operator.weight[:, :, None] * values[:, None, :])
        return table


def find_simplices(features: Features) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return each pixel's simplex vertices, (N, d + 1, d + 1), and their barycentric weights.

    Points are elevated in float32, because rounding decides the simplex of a point on a face.
    """
    coordinates = np.indices(features.shape).reshape(len(features.shape), -1)
    columns = [axis_positions[coordinates[axis]] for axis, axis_positions in features.positions]
    if features.values is not None:
        columns += list((features.values.astype(np.float32) / features.sigmas).T)
    scaled = np.stack(columns, axis=1) * features.scales
    dimension_count, simplex_size = features.dimension_count, features.dimension_count + 1
    elevated = np.zeros((len(scaled), simplex_size), np.float32)
    for j in range(dimension_count, 0, -1):
        elevated[:, j] = elevated[:, 0] - j * scaled[:, j - 1]
        elevated[:, 0] += scaled[:, j - 1]
    rounded = np.rint(elevated * np.float32(1 / simplex_size))
    rank = np.argsort(np.argsort(rounded * simplex_size - elevated, axis=1, kind="stable"), axis=1)
    rank += rounded.sum(axis=1, keepdims=True).astype(int)
    nearest = (rounded.astype(np.int64) - rank // simplex_size) * simplex_size
    rank %= simplex_size
    sorted_remainders = np.take_along_axis((elevated - nearest) / simplex_size, np.argsort(-rank, axis=1), axis=1)
    weight = np.diff(sorted_remainders, axis=1, prepend=sorted_remainders[:, -1:] - 1)
    vertex_index = np.arange(simplex_size)[:, None]
    return nearest[:, None, :] + vertex_index - simplex_size * (
        rank[:, None, :] > dimension_count - vertex_index
    ), weight


def _to_dense_matrix(taps: Taps) -> NDArray[np.float64]:
    matrix = np.zeros((len(taps.index), taps.size))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], taps.index), taps.weight)
    return matrix


def _apply_along_axes(matrices: list[Any], table: Array) -> Array:
    grid = table.reshape(*(matrix.shape[1] for matrix in matrices), -1)
    for axis, matrix in enumerate(matrices):
        grid = np.moveaxis(np.tensordot(matrix, grid, (1, axis)), 0, axis)
    return grid.reshape(-1, table.shape[1])


def create_table(backend, values, padding=0):
    """Return `values` padded to the row width of any NumPy backend."""
    table = np.full((len(values), backend.row_width), padding, backend.dtype)
    table[:, : values.shape[1]] = values
    return table
