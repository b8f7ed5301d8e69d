"""The refiner's operations on CUDA. Unlike those of `TensorOps`, their cost follows the number of active pixels."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.backends.tensor import streams, triton_launch
from crispseg.backends.tensor.triton_launch import count_blocks, launch_kernel, round_up_to_power_of_two
from crispseg.kernels.refiner_features import RECORD_HEADER
from crispseg.refiner.features import CELL_SIZES, FEATURE_COUNT
from crispseg.refiner.guide import Guide
from crispseg.refiner.tensor_ops import TensorOps

TILE_SIZE, COMPONENT_BLOCK_SIZE = 8, 256
_MAX_CHANNEL_COUNT = 16
"""The feature kernel keeps several values per channel in registers."""
_BYTES_PER_PIXEL, _MEMORY_FRACTION = 256, 1 / 8
_EVIDENCE_SCALE = 1 << 12
"""Evidence is summed in fixed point, so that the order of the atomic additions has no effect."""


class SparseTensor(NamedTuple):
    values: Tensor
    """(B, H, W, channels), and uninitialized at inactive pixels."""
    sites: Tensor
    """(B, 1, h, w): 1 for each active square block of pixels, and 0 for the others."""

    @property
    def shift(self) -> int:
        """The base-2 logarithm of a block's side."""
        return (self.values.shape[1] // self.sites.shape[2]).bit_length() - 1


def select_ops_type(device: torch.device, channel_count: int) -> type[TensorOps]:
    """Return the fastest operations for inference on `device`."""
    use_triton = channel_count <= _MAX_CHANNEL_COUNT and triton_launch.can_run_triton(device)
    return TritonOps if use_triton else TensorOps


class TritonOps(TensorOps):
    """For inference only. The estimator, which needs `average`, runs on the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._launch = partial(launch_kernel, device)

    @staticmethod
    @override
    def get_max_batch_pixels(device: torch.device) -> int:
        return int(_MEMORY_FRACTION * streams.get_total_memory(device) / _BYTES_PER_PIXEL)

    @override
    def find_sites(self, margins: Tensor, coverage: Tensor, threshold: float, radius: int) -> Tensor:
        return self.find_active_blocks(margins, coverage, threshold, radius)

    @override
    def compute_features(self, guide: Guide, margins: Tensor, inputs: Tensor, log_errors: Tensor, sites: Tensor) -> Any:
        (plane_count, height, width), (image_count, channel_count) = margins.shape, guide.colors.shape[:2]
        near, far = (
            margins.new_empty(plane_count, height // size, width // size, 2, RECORD_HEADER + channel_count)
            for size in CELL_SIZES
        )
        operands = margins, guide.colors, guide.coverage, image_count, len(guide.coverage), height, width, channel_count
        self._launch("refiner.compute_prototypes", (far.shape[:3].numel(),), near, far, *operands, num_warps=2)
        out = margins.new_empty(plane_count, height, width, FEATURE_COUNT)
        self._launch(
            "refiner.compute_features",
            _compute_tile_grid(out),
            *(out, sites, near, far, inputs, log_errors, guide.gradients, *operands, guide.color_count, TILE_SIZE),
            num_warps=2,
        )
        return SparseTensor(out, sites)

    @override
    def convolve(self, hidden: Any, layer: Tensor, stride: int = 1) -> Any:
        plane_count, height, width, _ = hidden.values.shape
        values = layer.new_empty(plane_count, height // stride, width // stride, layer.shape[1])
        sites = F.max_pool2d(hidden.sites, stride) if stride > 1 and not hidden.shift else hidden.sites
        return self._launch_convolution(SparseTensor(values, sites), hidden, layer, stride, 1, 3)

    @override
    def merge(self, skip: Any, coarse: Any, layer: Tensor) -> Any:
        return self._launch_convolution(skip, coarse, layer, 1, 2, 1)

    @override
    def add_output(self, margins: Tensor, hidden: Any, layer: Tensor) -> Tensor:
        margins = margins.contiguous()
        self._launch_convolution(SparseTensor(margins[..., None], hidden.sites), hidden, layer, 1, 1, 1)
        return margins

    def _launch_convolution(
        self, out: SparseTensor, hidden: SparseTensor, layer: Tensor, stride: int, upsampling: int, size: int
    ) -> SparseTensor:
        _, height, width, output_count = out.values.shape
        self._launch(
            "refiner.convolve",
            _compute_tile_grid(out.values),
            *(*out, *hidden, layer, height, width, out.shift, hidden.shift, stride, upsampling, size),
            *(hidden.values.shape[3], output_count, max(16, round_up_to_power_of_two(output_count)), TILE_SIZE),
        )
        return out

    @override
    def remove_weak_components(
        self,
        labels: Tensor,
        margins: Tensor,
        initial_labels: Tensor,
        label_count: int,
        min_evidence: float,
        weight: float,
    ) -> Tensor:
        """Replace all weak components at once, each with the label of most of its strong neighbors."""
        height, width = labels.shape[-2:]
        pixels = torch.arange(labels.numel(), dtype=torch.int32, device=labels.device).view_as(labels)
        grid, sizes = (count_blocks(labels.numel(), COMPONENT_BLOCK_SIZE),), (labels.numel(), height, width)
        evidence = (1 + margins.clamp(0, min_evidence)) * _EVIDENCE_SCALE
        # With more than two labels, the second pass replaces a component that had only weak neighbors.
        for _ in range(1 + (label_count > 2)):
            is_run_start = F.pad(labels.diff() != 0, (1, 0), value=True)
            roots = (pixels * is_run_start).cummax(-1).values
            self._launch("components.link_runs", grid, roots, labels, *sizes, COMPONENT_BLOCK_SIZE)
            weighted = torch.where(labels == initial_labels, weight * evidence, evidence).long()
            totals = weighted.new_zeros(labels.numel())
            self._launch("components.sum_evidence", grid, totals, roots, weighted, sizes[0], COMPONENT_BLOCK_SIZE)
            is_weak = (totals[roots] < min_evidence * _EVIDENCE_SCALE) & (labels >= 0)
            votes, strong_labels = roots.new_zeros(label_count, labels.numel()), labels.masked_fill(is_weak, -1)
            operands = votes, strong_labels, is_weak.int(), roots
            self._launch("components.count_votes", grid, *operands, *sizes, COMPONENT_BLOCK_SIZE)
            vote_counts, replacements = votes.max(0)
            labels = torch.where(vote_counts[roots] > 0, replacements[roots].int(), labels)
        return labels


def _compute_tile_grid(values: Tensor) -> tuple[int]:
    plane_count, height, width, _ = values.shape
    return (plane_count * count_blocks(height, TILE_SIZE) * count_blocks(width, TILE_SIZE),)
