import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crispseg.tiling.tile_grid import plan_tile_grid


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 6)), min_size=2, max_size=3), st.integers(400, 20_000))
def test_plan_tile_grid_covers_each_pixel_once_within_size_limit(axes, max_tile_size):
    shape, halo = zip(*axes, strict=True)
    if (grid := plan_tile_grid(shape, halo, max_tile_size)) is None:
        assert np.prod([min(size, 3 * halo_size + 1) for size, halo_size in axes]) > max_tile_size
        return
    use_counts = np.zeros(shape, int)
    for tile in grid.iterate_tiles():
        use_counts[tile.padded][tile.core_in_padded] += 1
        assert use_counts[tile.padded].size <= max_tile_size
    assert (use_counts == 1).all()
