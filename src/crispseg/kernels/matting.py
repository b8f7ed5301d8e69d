"""Kernels for alpha matting: the matting Laplacian, its conjugate gradient solver, and foreground estimation."""

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.jit import kernel

type Floats = NDArray[np.float32]

STENCIL_SIZE = 25
"""The matting Laplacian of 3x3 windows couples each pixel to its 5x5 neighborhood."""


@kernel
def propagate_distances(distances: Floats) -> None:
    """Replace each value of the (H, W) array with min(value + chamfer distance) over all pixels, in place."""
    height, width = distances.shape
    axial, diagonal = np.float32(1), np.float32(2**0.5)
    for step in (1, -1):
        for row in range(height):
            y = row if step > 0 else height - 1 - row
            line = distances[y]
            if row:
                previous = distances[y - step]
                for x in range(width):
                    corner = min(previous[max(x - 1, 0)], previous[min(x + 1, width - 1)])
                    line[x] = min(line[x], previous[x] + axial, corner + diagonal)
            for column in range(1, width):
                x = column if step > 0 else width - 1 - column
                line[x] = min(line[x], line[x - step] + axial)


@kernel
def assemble_laplacian(image: NDArray[np.uint8], row_indices: NDArray[np.int32], epsilon: float, out: Floats) -> None:
    """Accumulate rows of the matting Laplacian (Levin, Lischinski and Weiss, 2008, eq. 12) for 3x3 windows.

    `row_indices` (H, W) is each pixel's row of `out` (N, `STENCIL_SIZE`), or -1 if its alpha is known.
    `epsilon` is in squared units of `image` (H, W, 3).
    """
    height, width = row_indices.shape
    centered = np.empty((3, 9))
    for top in range(height - 2):
        for left in range(width - 2):
            max_row = -1
            for i in range(9):
                max_row = max(max_row, row_indices[top + i // 3, left + i % 3])
            if max_row < 0:
                continue
            for channel in range(3):
                total = 0.0
                for i in range(9):
                    centered[channel, i] = image[top + i // 3, left + i % 3, channel]
                    total += centered[channel, i]
                for i in range(9):
                    centered[channel, i] -= total / 9
            rr = gg = bb = epsilon
            rg = rb = gb = 0.0
            for i in range(9):
                r, g, b = centered[0, i], centered[1, i], centered[2, i]
                rr, gg, bb, rg, rb, gb = rr + r * r, gg + g * g, bb + b * b, rg + r * g, rb + r * b, gb + g * b
            # Whiten the colors with the Cholesky factor of the scatter matrix, so that eq. 12 becomes a dot product.
            inverse_r = 1 / np.sqrt(rr)
            g_on_r, b_on_r = rg * inverse_r, rb * inverse_r
            inverse_g = 1 / np.sqrt(gg - g_on_r * g_on_r)
            b_on_g = (gb - b_on_r * g_on_r) * inverse_g
            inverse_b = 1 / np.sqrt(bb - b_on_r * b_on_r - b_on_g * b_on_g)
            for i in range(9):
                centered[0, i] *= inverse_r
                centered[1, i] = (centered[1, i] - g_on_r * centered[0, i]) * inverse_g
                centered[2, i] = (centered[2, i] - b_on_r * centered[0, i] - b_on_g * centered[1, i]) * inverse_b
            for i in range(9):
                row = row_indices[top + i // 3, left + i % 3]
                if row >= 0:
                    first = (2 - i // 3) * 5 + 2 - i % 3
                    r, g, b = centered[0, i], centered[1, i], centered[2, i]
                    for y in range(3):
                        for x in range(3):
                            j = 3 * y + x
                            affinity = 1 / 9 + r * centered[0, j] + g * centered[1, j] + b * centered[2, j]
                            out[row, first + 5 * y + x] -= affinity
                    out[row, STENCIL_SIZE // 2] += 1


@kernel
def apply_laplacian(laplacian: Floats, pixels: NDArray[np.intp], width: int, plane: Floats, out: Floats) -> None:
    """Multiply the Laplacian's rows by a flat `plane` that has `2 * width + 2` zeros before and after the image.

    `pixels` holds each row's flat index in the unpadded image, which is where its stencil starts in `plane`.
    """
    for row in range(len(pixels)):
        total = np.float32(0)
        for y in range(5):
            # Unsigned indices spare Numba's check for negative ones.
            start, line_total = np.uintp(pixels[row] + y * width), np.float32(0)
            for x in range(5):
                line_total += laplacian[row, 5 * y + x] * plane[start + np.uintp(x)]
            total += line_total
        out[row] = total


@kernel
def update_layers(image: NDArray[np.uint8], alpha: Floats, coarse: Floats, sweep_count: int, layers: Floats) -> None:
    """Estimate foreground and background colors at one pyramid level (Germer et al., 2020).

    `layers` (H, W, 2, 3) starts from `coarse`, the level above. Each Gauss-Seidel sweep solves a 2x2 system for every
    pixel, which balances the compositing equation against smoothness where alpha changes.
    """
    height, width = alpha.shape
    for y in range(height):
        coarse_line = coarse[min(y // 2, len(coarse) - 1)]
        for x in range(width):
            for channel in range(3):
                for layer in range(2):
                    value = coarse_line[min(x // 2, len(coarse_line) - 1), layer, channel]
                    layers[y, x, layer, channel] = image[y, x, channel] if alpha[y, x] == 1 - layer else value
    for _ in range(sweep_count):
        for y in range(height):
            for x in range(width):
                a = np.float64(alpha[y, x])
                if a == 0 or a == 1:
                    continue
                up, down, left, right = max(y - 1, 0), min(y + 1, height - 1), max(x - 1, 0), min(x + 1, width - 1)
                neighbors = ((up, x), (down, x), (y, left), (y, right))
                for channel in range(3):
                    weight_sum = 0.0
                    foreground, background = a * image[y, x, channel], (1 - a) * image[y, x, channel]
                    for neighbor_y, neighbor_x in neighbors:
                        weight = 5e-3 + 0.1 * abs(a - alpha[neighbor_y, neighbor_x])
                        weight_sum += weight
                        foreground += weight * layers[neighbor_y, neighbor_x, 0, channel]
                        background += weight * layers[neighbor_y, neighbor_x, 1, channel]
                    ff, fb, bb = a * a + weight_sum, a * (1 - a), (1 - a) * (1 - a) + weight_sum
                    scale = 1 / (ff * bb - fb * fb)
                    layers[y, x, 0, channel] = min(max(scale * (bb * foreground - fb * background), 0), 255)
                    layers[y, x, 1, channel] = min(max(scale * (ff * background - fb * foreground), 0), 255)
