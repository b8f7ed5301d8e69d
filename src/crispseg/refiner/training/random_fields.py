"""Seeded random values and image operations whose parameters differ for each sample of a batch."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

type Parameter = Tensor | float
"""One value, or a (B, 1, 1, 1) tensor with a value for each sample."""


class RandomFields:
    """Images are (B, C, size, size) tensors, and lengths are in pixels."""

    def __init__(self, batch_size: int, size: int, device: torch.device, seed: int) -> None:
        self.batch_size, self.size, self.device = batch_size, size, device
        self.generator = torch.Generator(device).manual_seed(seed)
        self.positions = torch.arange(size, device=device) + 0.5
        self.y, self.x = self.positions.view(1, 1, -1, 1) - size / 2, self.positions.view(1, 1, 1, -1) - size / 2

    def sample_uniform(self, low: Parameter, high: Parameter, count: int = 1) -> Tensor:
        values = torch.rand(self.batch_size, count, 1, 1, device=self.device, generator=self.generator)
        return low + (high - low) * values

    def sample_log_uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        return self.sample_uniform(math.log(low), math.log(high), count).exp()

    def sample_flags(self, probability: Parameter) -> Tensor:
        return self.sample_uniform(0, 1) < probability

    def sample_normal(self, count: int = 1, size: int = 1) -> Tensor:
        return torch.randn(self.batch_size, count, size, size, device=self.device, generator=self.generator)

    def sample_noise(self, sigma: Parameter, count: int = 1) -> Tensor:
        """Sample Gaussian noise with unit variance and a correlation length of `sigma`."""
        matrix = F.normalize(self._create_gaussian(sigma), dim=-1)
        return matrix @ self.sample_normal(count, self.size) @ matrix.mT

    def sample_fractal_noise(self, sigma: Parameter, decay: Parameter) -> Tensor:
        return torch.stack([decay**octave * self.sample_noise(sigma / 2.3**octave) for octave in range(4)]).sum(0)

    def sample_coordinates(self, rotation_probability: float, max_offset: float) -> tuple[Tensor, Tensor]:
        """Sample the x and y of a randomly rotated and shifted frame."""
        angle = self.sample_uniform(0, 2 * math.pi) * self.sample_flags(rotation_probability)
        x, y = (axis - self.sample_uniform(-max_offset, max_offset) for axis in (self.x, self.y))
        return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()

    def blur(self, images: Tensor, sigma: Parameter) -> Tensor:
        matrix = F.normalize(self._create_gaussian(sigma), p=1, dim=-1)
        return matrix @ images @ matrix.mT

    def warp(self, images: Tensor, offsets: Tensor) -> Tensor:
        """Read `images` at positions displaced by (B, 2, ...) `offsets`."""
        grid = torch.stack(torch.broadcast_tensors(self.x + offsets[:, :1], self.y + offsets[:, 1:]), -1)[:, 0]
        return F.grid_sample(images, grid * (2 / self.size), "bilinear", "border", align_corners=False)

    def create_resampling(self, stride: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Create (B, 1, size, size) matrices for area pooling, and for linear and nearest upsampling.

        A pooled image fills the first `size / stride` rows and columns of a full-size one. `stride` is at least 1.
        """
        centers = (self.positions[:, None] - self.sample_uniform(0, 1) * (stride > 1)) * stride
        distances = (self.positions - centers).abs()
        pooling = (stride / 2 + 0.5 - distances).clamp(0, 1)
        linear = (1 - distances / stride).clamp(min=0) * (pooling.sum(-1, keepdim=True) > 0)
        nearest = (linear == linear.amax(-2, keepdim=True)).float()
        pooling, linear, nearest = (F.normalize(matrix, p=1, dim=-1) for matrix in (pooling, linear.mT, nearest.mT))
        return pooling, linear, nearest

    def _create_gaussian(self, sigma: Parameter) -> Tensor:
        return (-0.5 * ((self.positions[:, None] - self.positions) / sigma).square()).clamp(min=-30).exp()
