import numpy as np
import pytest

from crispseg.refinement.instances.atlas import pack_crops


@pytest.mark.parametrize("max_side", [2, 60, 300, 1500])
def test_every_crop_gets_a_separate_tile(max_side):
    shapes = dict(enumerate(map(tuple, np.random.default_rng(max_side).integers(1, max_side, (40, 2)).tolist())))
    packed_shapes = []
    for atlas in pack_crops(shapes):
        is_used = np.zeros(atlas.shape, bool)
        for index, (rows, columns) in atlas.tiles.items():
            assert not is_used[
                max(rows.start - 1, 0) : rows.stop + 1, max(columns.start - 1, 0) : columns.stop + 1
            ].any()
            is_used[rows, columns] = True
            packed_shapes.append((index, is_used[rows, columns].shape))
    assert sorted(packed_shapes) == list(shapes.items())
