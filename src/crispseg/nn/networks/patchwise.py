"""Dynamic patch-wise convolutions: each patch of a feature map is convolved with its own weights.

Patches have shape (B * rows * columns, C, h, w). Their weights have shape (B * rows * columns, count), in
(out, in, kh, kw) order within a patch.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def extract_patches(maps: Tensor, patch_size: int, halo: int = 0) -> Tensor:
    """Split (B, C, H, W) `maps` into square patches that overlap by `halo` pixels, with reflection at the border."""
    channels, padded_size = maps.shape[1], patch_size + 2 * halo
    if halo:
        maps = F.pad(maps, (halo,) * 4, mode="reflect")
    patches = maps.unfold(2, padded_size, patch_size).unfold(3, padded_size, patch_size)
    return patches.permute(0, 2, 3, 1, 4, 5).reshape(-1, channels, padded_size, padded_size)


def merge_patches(patches: Tensor, row_count: int, column_count: int) -> Tensor:
    channels, patch_size = patches.shape[1:3]
    grid = patches.reshape(-1, row_count, column_count, channels, patch_size, patch_size)
    return grid.permute(0, 3, 1, 4, 2, 5).reshape(-1, channels, row_count * patch_size, column_count * patch_size)


def convolve_pointwise(patches: Tensor, weights: Tensor) -> Tensor:
    """Apply a 1x1 convolution, as one matrix product per patch."""
    return (weights.unflatten(1, (-1, patches.shape[1])) @ patches.flatten(2)).unflatten(2, patches.shape[2:])


def convolve_depthwise(patches: Tensor, weights: Tensor) -> Tensor:
    """Apply an unpadded depthwise 3x3 convolution, as one grouped convolution over all patches."""
    if torch.compiler.is_exporting():  # ONNX requires a group count that is independent of the image size.
        return convolve_depthwise_by_shifts(patches, weights)
    patch_count, channels, height, width = patches.shape
    grouped = patches.reshape(1, patch_count * channels, height, width)
    result = F.conv2d(grouped, weights.reshape(-1, 1, 3, 3), groups=patch_count * channels)
    return result.reshape(patch_count, channels, height - 2, width - 2)


def convolve_depthwise_by_shifts(patches: Tensor, weights: Tensor) -> Tensor:
    """Compute `convolve_depthwise` as a sum of shifted patches. This is also its reference implementation."""
    height, width = patches.shape[2] - 2, patches.shape[3] - 2
    kernels = weights.unflatten(1, (-1, 3, 3))
    shifted = [
        patches[..., y : y + height, x : x + width] * kernels[..., y : y + 1, x : x + 1]
        for y in range(3)
        for x in range(3)
    ]
    return sum(shifted[1:], shifted[0])
