"""Upper bounds of the CPU backends' memory use, in bytes per pixel."""

from dataclasses import dataclass

from crispseg.kernels.row_ops import get_row_layout

_ENTRY_BYTES = 8
"""An int32 row index and a float32 weight."""
_CONSTRUCTION_BYTES_PER_VERTEX = 80
"""The keys, the hash table and the traversal scratch of lattice construction."""


@dataclass(frozen=True)
class MemorySizes:
    """The sizes that determine memory use, and the backend's rules for the structures that terms create."""

    spacing: tuple[float, ...]
    channel_count: int
    label_count: int
    """The labels that take part in inference, including the residual channel."""
    guide_channel_count: int = 0
    vertex_density: float | None = None
    """The measured table rows per pixel of the term's splat target (0 if it has none), or None for the worst case."""

    @property
    def axis_count(self) -> int:
        return len(self.spacing)

    @property
    def row_bytes(self) -> int:
        return 4 * get_row_layout(self.label_count).row_width

    def estimate_solver(self) -> float:
        """The unary, two tables of marginals, their deltas, the active set and the argmax labels."""
        return 3 * self.row_bytes + 24

    def estimate_sparse_operator(self, entries_per_row: int) -> float:
        return _ENTRY_BYTES * entries_per_row

    def estimate_splatted_table(self, rows_per_pixel: float) -> float:
        """A double-buffered table, and each row's delta."""
        return rows_per_pixel * (2 * self.row_bytes + 4)

    def estimate_computed_table(self, rows_per_pixel: float) -> float:
        """A table that a factor computes in each iteration: two consecutive ones, and the active set's tracked copy."""
        return rows_per_pixel * 2 * self.row_bytes + self.estimate_splatted_table(rows_per_pixel)

    def estimate_lattice(self, dimension_count: int, *, has_computed_table: bool) -> float:
        """A lattice with its normalization and tables. In the worst case no two pixels share a vertex."""
        simplex_size = dimension_count + 1
        density = simplex_size if self.vertex_density is None else self.vertex_density
        pixel_bytes = self.estimate_sparse_operator(simplex_size) + 16
        vertex_bytes = 4 * simplex_size + _CONSTRUCTION_BYTES_PER_VERTEX
        table_bytes = self.estimate_splatted_table(density) + has_computed_table * self.estimate_computed_table(density)
        return pixel_bytes + density * vertex_bytes + table_bytes
