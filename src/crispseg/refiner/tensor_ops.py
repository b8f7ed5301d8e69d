"""The refiner's operations on tensors, for any device and for training. They are the reference for the CPU kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.backends.tensor.uploads import upload_array
from crispseg.core.device_batching import copy_to_host, upload_to_device
from crispseg.kernels import components
from crispseg.refiner.features import CELL_SIZES, MARGIN, MAX_MARGIN, MIN_VARIANCE, MIN_WEIGHT, compute_spline_weights
from crispseg.refiner.guide import Guide
from crispseg.refiner.network import Weights
from crispseg.utils.cache import LRUCache

_uploaded_weights: LRUCache[tuple[Weights, Weights]] = LRUCache(max_items=16, max_size=16)


class MaskedTensor(NamedTuple):
    values: Tensor
    """(B, channels, H, W), and 0 at inactive pixels."""
    sites: Tensor
    """(B, 1, H, W): 1 at active pixels and 0 elsewhere."""


class TensorOps:
    """Dense convolutions times the mask of active pixels. `dtype` is the precision of the convolutions."""

    max_window_side = 2048

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._device, self._dtype, self.max_batch_pixels = device, dtype, self.get_max_batch_pixels(device)
        self._splines = {size: upload_array(compute_spline_weights(size), device).flatten(0, 1) for size in CELL_SIZES}

    @staticmethod
    def get_max_batch_pixels(device: torch.device) -> int:
        return 1 << 21

    def upload_weights(self, weights: Weights) -> Weights:
        """Return `weights` on the device. They are copied once."""

        def copy_layers() -> tuple[Weights, Weights]:
            # The reference to `weights` keeps their id unique. The copy blocks, so that any stream can read it.
            return weights, {name: torch.tensor(layer, device=self._device) for name, layer in weights.items()}

        return _uploaded_weights.get((id(weights), self._device), 1, copy_layers)[1]

    def find_argmax(self, planes: Tensor) -> Tensor:
        return planes.argmax(0)

    def convert_to_margins(self, logits: Tensor) -> Tensor:
        first, index = logits.max(0, keepdim=True)
        second = logits.scatter(0, index, -3e38).amax(0, keepdim=True)
        return (logits - first).scatter_(0, index, first - second)

    def remove_weak_components(
        self,
        labels: Tensor,
        margins: Tensor,
        initial_labels: Tensor,
        label_count: int,
        min_evidence: float,
        weight: float,
    ) -> Tensor:
        """Connected components have no torch operation, so the batch is copied to the host."""
        arrays = copy_to_host([tensor.reshape(-1, *labels.shape[-2:]) for tensor in (labels, margins, initial_labels)])
        for planes in zip(*arrays, strict=True):
            components.remove_weak_components(*planes, min_evidence, weight)
        return upload_to_device(arrays[0], labels.device).view(labels.shape)

    def upsample(self, planes: Tensor) -> Tensor:
        return F.interpolate(planes[:, None], scale_factor=2, mode="bilinear")[:, 0]

    def find_sites(self, margins: Tensor, coverage: Tensor, threshold: float, radius: int) -> Tensor:
        return F.interpolate(self.find_active_blocks(margins, coverage, threshold, radius), scale_factor=4)

    @torch.no_grad()
    def find_active_blocks(self, margins: Tensor, coverage: Tensor, threshold: float, radius: int) -> Tensor:
        """Return (B, 1, H / 4, W / 4) values that are 1 for an active block and 0 otherwise."""
        has_data = coverage[:, None] > 0
        flags = torch.stack([margins > -threshold, margins < threshold], 1) & has_data
        nearby = F.max_pool2d(F.max_pool2d(flags.to(self._dtype), 4), 2 * radius + 1, 1, radius)
        return nearby[:, :1] * nearby[:, 1:] * F.max_pool2d(has_data.to(self._dtype), 4)

    @torch.no_grad()
    def compute_features(
        self, guide: Guide, margins: Tensor, inputs: Tensor, log_errors: Tensor, sites: Tensor
    ) -> MaskedTensor:
        margins = margins.clamp(-MAX_MARGIN, MAX_MARGIN)
        # Plane p belongs to image `p % len(guide.colors)`.
        colors, gradients = (
            planes.expand(len(margins) // len(planes), *planes.shape).flatten(0, 1).transpose(0, 1)
            for planes in (guide.colors, guide.gradients)
        )
        probability = margins.sigmoid()
        weights = (torch.stack([probability, 1 - probability]).square() + MIN_WEIGHT) * guide.coverage
        powers = torch.cat([torch.ones_like(colors[:1]), colors.square().sum(0, keepdim=True), colors])
        moments = F.avg_pool2d((weights[:, None] * powers).flatten(0, 1), CELL_SIZES[0])
        near = self._compare_prototypes(colors, moments, CELL_SIZES[0], guide.color_count)
        moments = F.avg_pool2d(moments, CELL_SIZES[1] // CELL_SIZES[0])
        far = self._compare_prototypes(colors, moments, CELL_SIZES[1], guide.color_count)
        variance, brightness = near[4:]
        features = [
            *(2 * probability - 1, margins / MARGIN, inputs / MARGIN, log_errors[:, None, None].expand_as(margins)),
            *near[:4],
            *far[:4],
            *(gradients / variance).log1p(),
            (brightness * variance.rsqrt()).clamp(-4, 4),
            (variance.log() + 6) / 3,
        ]
        values = (torch.stack(features, 1) * (sites * (guide.coverage[:, None] > 0))).to(self._dtype)
        return MaskedTensor(values.contiguous(memory_format=torch.channels_last), sites)

    def _compare_prototypes(self, colors: Tensor, moments: Tensor, size: int, color_count: int) -> Tensor:
        """Compute 4 features, the variance and the relative brightness, (6, B, H, W), from one grid's moments."""
        spline, (batch_size, row_count, column_count) = self._splines[size], moments.shape[1:]
        # The last two axes of every tensor below are (pixel of the cell, cell) or (neighbor, cell).
        pixels = colors.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 3, 5, 1, 2, 4)
        pixels = pixels.reshape(len(colors), size * size, -1)
        windows = F.pad(moments, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
        neighbors = windows.permute(0, 4, 5, 1, 2, 3).reshape(2, len(colors) + 2, 9, -1)

        masses, means, variances = _normalize_moments(neighbors)
        distances = variances[:, :, None].repeat(1, 1, size * size, 1)
        for channel, channel_pixels in enumerate(pixels):
            difference = channel_pixels - means[:, channel, :, None]
            distances.addcmul_(difference, difference)
        densities = distances.pow_(-2).mul_((masses * variances)[:, :, None]).mul_(spline.T[:, :, None]).sum(1)

        masses, means, variances = _normalize_moments(spline @ neighbors)
        densities = densities / masses + 1e-12
        offsets, variance, mass = pixels - means, variances.sum(0), masses.sum(0)
        distances, separation = offsets.square().sum(1), (means[0] - means[1]).square().sum(0)
        features = [
            ((distances[1] - distances[0]) / (separation + 0.02 * variance)).clamp(-3, 3),
            0.4 * (densities[0] / densities[1]).log(),
            0.5 * (separation / variance + 0.05).log(),
            (masses[0] - masses[1]) / mass,
            variance,
            (offsets[:, :color_count].sum(1) * masses).sum(0) / (mass * color_count**0.5),
        ]
        cells = torch.stack(features).view(-1, size, size, batch_size, row_count, column_count)
        return cells.permute(0, 3, 4, 1, 5, 2).reshape(-1, *colors.shape[1:])

    def convolve(self, hidden: MaskedTensor, layer: Tensor, stride: int = 1) -> MaskedTensor:
        sites = hidden.sites if stride == 1 else F.max_pool2d(hidden.sites, stride)
        return MaskedTensor(self._apply_layer(hidden.values, layer, 3, stride).relu() * sites, sites)

    def merge(self, skip: MaskedTensor, coarse: MaskedTensor, layer: Tensor) -> MaskedTensor:
        upsampled = F.interpolate(self._apply_layer(coarse.values, layer, 1, 1), scale_factor=2)
        return MaskedTensor(torch.addcmul(skip.values, upsampled, skip.sites), skip.sites)

    def add_output(self, margins: Tensor, hidden: MaskedTensor, layer: Tensor) -> Tensor:
        return margins + (self._apply_layer(hidden.values, layer, 1, 1) * hidden.sites)[:, 0]

    def average(self, hidden: MaskedTensor) -> Tensor:
        return hidden.values.float().mean((2, 3))

    def _apply_layer(self, values: Tensor, layer: Tensor, size: int, stride: int) -> Tensor:
        layer = layer.to(self._dtype)
        kernel = layer[:-1].T.contiguous().view(layer.shape[1], size, size, -1).permute(0, 3, 1, 2)
        return F.conv2d(values, kernel, layer[-1], stride, size // 2)


def _normalize_moments(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute masses, mean colors and variances from (2, C + 2, ...) sums of weights, squared norms and colors."""
    masses = moments[:, 0] + 1e-12
    means = moments[:, 2:] / masses[:, None]
    return masses, means, (moments[:, 1] / masses - means.square().sum(1)).clamp(min=0) + MIN_VARIANCE
