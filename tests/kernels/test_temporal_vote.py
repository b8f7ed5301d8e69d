from collections import defaultdict

import numpy as np
import pytest

from crispseg.kernels import temporal_vote as vote
from crispseg.refinement.video.motion import plan_grid


def vote_on_pixel(codes, colors, flows, consistencies, center, cell_size, previous, y, x):
    """The plain twin of `vote_labels`: each label's votes at one pixel."""

    def compare_colors(frame, row, column):
        difference = np.abs(colors[frame, row, column].astype(int) - colors[center, y, x]).mean()
        return np.exp(-((difference / vote.COLOR_SIGMA) ** 2))

    bonus, votes = vote.HYSTERESIS * compare_colors(center - 1, y, x) if center else 0, defaultdict(float)
    votes[codes[center, y, x]] = 1 + bonus * (codes[center, y, x] == previous[y, x])
    for direction, frames in enumerate((range(center - 1, -1, -1), range(center + 1, len(codes)))):
        start = position = np.array([y // cell_size, x // cell_size], np.float32)
        weight, source = 1.0, center
        for frame in frames:
            cell = tuple((position + 0.5).clip(0, np.array(flows.shape[2:4]) - 1).astype(int))
            weight *= consistencies[source, direction][cell]
            if weight <= vote.MIN_WEIGHT:
                break
            position, weight, source = position + flows[source, direction][cell], weight * vote.DECAY, frame
            pixel = (np.rint((position - start) * cell_size).astype(int) + np.array([y, x])).clip(
                0, np.array(codes.shape[1:]) - 1
            )
            if (code := codes[frame, *pixel]) != vote.NO_DATA:
                is_held = direction and code == previous[y, x]
                votes[code] += weight * compare_colors(frame, *pixel) * (1 + bonus * is_held)
    return votes


@pytest.mark.parametrize(("center", "cell_size"), [(0, 1), (2, 2), (4, 3)])
def test_vote_matches_plain_twin(center, cell_size):
    generator, shape = np.random.default_rng(center), (19, 26)
    grid_shape = tuple(-(-size // cell_size) for size in shape)
    codes = generator.choice([vote.NO_DATA, 0, 0, 0, 0, 0, 1, 7], (5, 2, 3)).repeat(10, 1).repeat(9, 2)
    codes = np.ascontiguousarray(codes[:, :19, :26], np.int32)
    colors = generator.integers(100, 130, (5, *shape, 3), np.uint8)
    flows = generator.normal(0, 1, (5, 2, *grid_shape, 2)).astype(np.float32)
    consistencies = generator.random((5, 2, *grid_shape), np.float32)
    previous, blocks = generator.integers(0, 2, shape, np.int32), np.empty((5, *grid_shape), np.int32)
    for frame_codes, frame_blocks in zip(codes, blocks, strict=True):
        vote.summarize_blocks(frame_codes, cell_size, frame_blocks)
    actual, expected = codes[center].copy(), codes[center].copy()
    window = codes, colors, blocks, flows, consistencies, np.arange(5), center
    vote.vote_labels(*window, cell_size, 1.0, previous, (0, grid_shape[0]), actual, np.ones(shape, bool))
    for y, x in np.argwhere(expected != vote.NO_DATA):
        votes = vote_on_pixel(codes, colors, flows, consistencies, center, cell_size, previous, y, x)
        expected[y, x] = max(votes, key=votes.get)
    np.testing.assert_array_equal(actual, expected)
    assert (actual != codes[center]).any()


def test_grid_size_is_bounded():
    assert plan_grid((2160, 3840)) == (12, (180, 320))
