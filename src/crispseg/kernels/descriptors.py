"""Records of addresses and sizes that describe a mean-field step, so one compiled kernel serves any set of terms."""

import numpy as np

from crispseg.kernels.jit import helper

DENSE, SPARSE, SEPARABLE = range(3)

CELL_SIZE = 16
"""The number of consecutive pixels of a line whose drift budgets are updated together."""
L2_CACHE_FLOATS = 1 << 17
"""A table with at most this many floats fits in the L2 cache."""
GUARD_FLOATS = 256
"""The number of floats that full-width vector accesses may touch past the end of a table."""

OPERATOR_RECORD = np.dtype(
    [
        (name, np.int64)
        for name in (
            "table",
            "gain",
            "kind",
            "index",  # SPARSE: per pixel. SEPARABLE: per column.
            "weight",
            "entries_per_row",
            "scale",  # per pixel, or 0
            "partition_rows",  # SPARSE: the first table row of each partition
            "line_index",  # SEPARABLE: the table lines that each line of pixels interpolates
            "line_weight",
            "line_entry_count",
            "column_count",  # SEPARABLE: the number of rows in one line of the table
            "stencil_start",  # SEPARABLE: the range of columns that share one shift-invariant stencil
            "stencil_end",
            "tile_rows",  # SPARSE, for `update_active_set`: each partition's `list_tile_rows` address, or 0
        )
    ]
)

STEP_RECORD = np.dtype(
    [
        *(
            (name, np.int64)
            for name in (
                "width",
                "line_length",
                "message_count",  # The first operators slice messages; the remaining ones splat marginals.
                "apply_softmax",
                "channel_mask",
                "priorities",
                # The address of each optional array is 0 if it is absent.
                "marginals",
                "argmax_labels",
                "previous_marginals",  # If set, only the difference from these marginals is splatted.
                "max_deltas",  # per pixel: the largest absolute change of a marginal
                "drift_budgets",  # per pixel: the logit drift that keeps its marginals within `tolerance`
                "has_zeroed_targets",
            )
        ),
        ("tolerance", np.float64),
    ]
)


@helper
def get_budget_index(line: int, column: int, line_length: int) -> int:
    """Return a pixel's index in the drift budgets, whose lines are padded to whole cells."""
    return line * ((line_length + CELL_SIZE - 1) // CELL_SIZE * CELL_SIZE) + column
