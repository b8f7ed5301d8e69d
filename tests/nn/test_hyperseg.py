import pytest
import torch
from torch.nn import functional as F

from crispseg.nn.networks.hyperseg import DecoderLevel, MetaBlock
from crispseg.nn.networks.patchwise import (
    convolve_depthwise,
    convolve_depthwise_by_shifts,
    extract_patches,
    merge_patches,
)


def test_patches_round_trip_and_depthwise_matches_reference():
    maps = torch.randn(2, 3, 8, 12)
    assert torch.equal(merge_patches(extract_patches(maps, 4), 2, 3), maps)
    patches, weights = extract_patches(maps, 4, halo=1), torch.randn(12, 27)
    torch.testing.assert_close(convolve_depthwise(patches, weights), convolve_depthwise_by_shifts(patches, weights))


@pytest.mark.parametrize("expand_halo", [True, False])
def test_meta_block_matches_per_patch_convolution(expand_halo):
    torch.manual_seed(0)
    block = MetaBlock(3, 2, DecoderLevel(3, 2, 8, 4), patch_size=4, expand_halo=expand_halo).eval()
    features, signal = torch.randn(1, 3, 8, 12), torch.randn(1, 8, 2, 3)
    first, second, third = block.norms
    cells = [(row, column) for row in range(2) for column in range(3)]
    weights = {cell: block.mapper(signal)[0, :84, *cell].split([18, 54, 12]) for cell in cells}

    def get_window(cell):
        return ..., slice(4 * cell[0], 4 * cell[0] + 4), slice(4 * cell[1], 4 * cell[1] + 4)

    def expand_features(cell):
        return F.relu6(first(F.conv2d(features, weights[cell][0].view(6, 3, 1, 1))))

    shared = torch.zeros(1, 6, 8, 12)
    for cell in cells:
        shared[get_window(cell)] = expand_features(cell)[get_window(cell)]
    for cell in cells:
        hidden = F.pad(expand_features(cell) if expand_halo else shared, (1, 1, 1, 1), mode="reflect")
        hidden = F.relu6(second(F.conv2d(hidden, weights[cell][1].view(6, 1, 3, 3), groups=6)))
        output = third(F.conv2d(hidden, weights[cell][2].view(2, 6, 1, 1)))
        torch.testing.assert_close(block(features, signal)[get_window(cell)], output[get_window(cell)])
