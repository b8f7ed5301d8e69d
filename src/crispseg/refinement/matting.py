"""Closed-form matting in a band around a mask's boundary, from coarse to fine."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crispseg.kernels import matting as kernels

type Plane = NDArray[np.float32]

_BAND_PIXELS = 10
"""The maximum half-width of the unknown band at the coarsest level, in that level's pixels."""
_EPSILON = 1e-6 * 255**2
_COARSE_ITERATIONS = (20, 12, 10)
_FINE_ITERATIONS = (10, 8)
"""Conjugate gradient iterations of each round. Every round after the first adds the sparsity prior."""
_FINE_PRIOR_WEIGHT = 0.05
_CELL_SIZE = 16
_TRANSPARENT, _OPAQUE = 0.02, 0.98


class MattingSystem:
    """The matting Laplacian's rows for the `unknown` pixels of an (H, W, 3) uint8 image.

    `alpha` (H, W) holds the known values and the initial estimate. The system updates a copy of it.
    """

    def __init__(self, image: NDArray[np.uint8], unknown: NDArray[np.bool_], alpha: Plane) -> None:
        self.pixels, self._width = np.flatnonzero(unknown), unknown.shape[1]
        row_indices = np.full(unknown.shape, -1, np.int32)
        row_indices.ravel()[self.pixels] = np.arange(len(self.pixels), dtype=np.int32)
        self._laplacian = np.zeros((len(self.pixels), kernels.STENCIL_SIZE), np.float32)
        kernels.assemble_laplacian(image, row_indices, _EPSILON, self._laplacian)
        padding = 2 * self._width + 2
        self._padded_alpha, self._padded_pixels = np.pad(alpha.ravel(), padding), self.pixels + padding
        self._padded_direction = np.zeros(len(self._padded_alpha), np.float32)
        self.alpha: Plane = self._padded_alpha[padding:-padding].reshape(alpha.shape)

    @property
    def values(self) -> Plane:
        return self._padded_alpha[self._padded_pixels]

    def _multiply(self, padded_plane: Plane) -> Plane:
        product = np.empty(len(self.pixels), np.float32)
        kernels.apply_laplacian(self._laplacian, self.pixels, self._width, padded_plane, product)
        return product

    def solve(self, weights: Plane, weighted_targets: Plane, iteration_count: int) -> None:
        """Run Jacobi-preconditioned conjugate gradients on (L + diag(weights)) alpha = weighted_targets."""
        values = self.values
        residual = weighted_targets - weights * values - self._multiply(self._padded_alpha)
        preconditioner = 1 / (self._laplacian[:, kernels.STENCIL_SIZE // 2] + weights)
        direction = preconditioner * residual
        norm = residual @ direction
        for _ in range(iteration_count):
            if norm < 1e-12:
                break
            self._padded_direction[self._padded_pixels] = direction
            product = self._multiply(self._padded_direction) + weights * direction
            step = norm / (direction @ product)
            values += step * direction
            residual -= step * product
            preconditioned = preconditioner * residual
            previous_norm, norm = norm, residual @ preconditioned
            direction *= norm / previous_norm
            direction += preconditioned
        self._padded_alpha[self._padded_pixels] = values.clip(0, 1)

    def estimate_edge_widths(self) -> Plane:
        """Estimate the local scale s of a logistic edge profile, whose slope is alpha (1 - alpha) / s, in pixels."""
        values, height, width = self.values, len(self.alpha), self._width
        y, x = np.divmod(self.pixels, width)
        slope_x = self.alpha[y, np.minimum(x + 1, width - 1)] - self.alpha[y, np.maximum(x - 1, 0)]
        slope_y = self.alpha[np.minimum(y + 1, height - 1), x] - self.alpha[np.maximum(y - 1, 0), x]
        mixing = values * (1 - values)
        grid_width = width // _CELL_SIZE + 2
        cells = (y + _CELL_SIZE // 2) // _CELL_SIZE * grid_width + (x + _CELL_SIZE // 2) // _CELL_SIZE
        cell_count = (height // _CELL_SIZE + 2) * grid_width
        first_cells = y // _CELL_SIZE * grid_width + x // _CELL_SIZE

        def sum_nearby_cells(samples: Plane) -> NDArray[np.floating]:
            """Sum `samples` over the 2x2 cells nearest to each pixel."""
            sums = np.bincount(cells, samples, cell_count)
            sums = sums[:-1] + sums[1:]
            return (sums[:-grid_width] + sums[grid_width:])[first_cells] + 1e-3

        slopes = np.sqrt(slope_x * slope_x + slope_y * slope_y) / 2
        return (sum_nearby_cells(mixing * mixing) / sum_nearby_cells(mixing * slopes)).astype(np.float32)

    def solve_with_sparsity(self, prior_weights: Plane, iteration_counts: tuple[int, ...]) -> Plane:
        """Solve with the initial estimate as a prior, then reweight to suppress low-amplitude noise near sharp edges.

        Closed-form matting leaks texture into alpha. The reweighting approximates an L1 penalty on the distance of
        alpha from 0 or 1, and is weaker where the edge is wide, so that blur and hair stay soft.
        """
        weighted_prior = prior_weights * self.values
        self.solve(prior_weights, weighted_prior, iteration_counts[0])
        for iteration_count in iteration_counts[1:]:
            values = self.values
            rounded = values.round()
            distances = np.abs(values - rounded)
            strength = 1.5 / np.maximum(self.estimate_edge_widths(), 0.7) ** 6
            weights = strength * (1 - 2 * distances) * 0.02 / (distances + 0.02)
            self.solve(prior_weights + weights, weighted_prior + weights * rounded, iteration_count)
        return self.alpha


def compute_distances(sources: NDArray[np.bool_]) -> Plane:
    """Return each pixel's chamfer distance to the nearest source, which is infinite if there is none."""
    distances = np.where(sources, np.float32(0), np.float32(np.inf))
    kernels.propagate_distances(distances)
    return distances


def find_boundary(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Find the pixels on both sides of the mask's boundary."""
    boundary = np.zeros(mask.shape, bool)
    for values, marks in ((mask, boundary), (mask.T, boundary.T)):
        differs = values[1:] != values[:-1]
        marks[1:] |= differs
        marks[:-1] |= differs
    return boundary


def halve_resolution[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    return np.array(Image.fromarray(array).reduce(2))


def resize_plane(plane: Plane, shape: tuple[int, ...]) -> Plane:
    return np.array(Image.fromarray(plane).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _solve_coarsest_level(image: NDArray[np.uint8], mask: Plane, unknown_hint: Plane, band_width: float) -> Plane:
    is_foreground = mask > 0.5
    distances = compute_distances(find_boundary(is_foreground)) + np.float32(0.5)
    # Structures that are thinner than this level's pixels have no boundary here, but they have fractional values.
    is_fractional = (mask > _TRANSPARENT) & (mask < _OPAQUE)
    unknown = (distances <= band_width) | is_fractional | (unknown_hint > 0)
    alpha = is_foreground.astype(np.float32)
    relative_distances = np.minimum(distances[unknown] / np.float32(band_width), 1)
    signs = 2 * alpha[unknown] - 1
    alpha[unknown] = np.where(relative_distances < 1, 1 / (1 + np.exp(-10 * signs * relative_distances)), mask[unknown])
    prior_weights = np.where(unknown_hint[unknown] > 0.5, np.float32(1e-4), 0.2 * (0.05 + relative_distances**2))
    return MattingSystem(image, unknown, alpha).solve_with_sparsity(prior_weights, _COARSE_ITERATIONS)


def _solve_finer_level(image: NDArray[np.uint8], coarse_alpha: Plane) -> Plane:
    is_mixed = ((coarse_alpha > _TRANSPARENT) & (coarse_alpha < _OPAQUE)) | find_boundary(coarse_alpha > 0.5)
    is_near = compute_distances(is_mixed) < 2.5
    unknown = is_near.repeat(2, axis=0).repeat(2, axis=1)[: image.shape[0], : image.shape[1]]
    doubled_shape = 2 * coarse_alpha.shape[0], 2 * coarse_alpha.shape[1]
    alpha = resize_plane(coarse_alpha, doubled_shape)[: image.shape[0], : image.shape[1]]
    system = MattingSystem(image, unknown, np.where(unknown, alpha, alpha.round()))
    return system.solve_with_sparsity(np.full(len(system.pixels), _FINE_PRIOR_WEIGHT, np.float32), _FINE_ITERATIONS)


def solve_alpha(image: NDArray[np.uint8], mask: Plane, unknown: NDArray[np.bool_], band_width: float) -> Plane:
    """Estimate alpha within `band_width` pixels of the boundary of `mask` (values in 0..1), and in `unknown`."""
    images, unknown_hint = [image], unknown.astype(np.float32)
    while band_width > 1.4 * _BAND_PIXELS and min(mask.shape) >= 16:
        images.append(halve_resolution(images[-1]))
        mask, unknown_hint, band_width = halve_resolution(mask), halve_resolution(unknown_hint), band_width / 2
    alpha = _solve_coarsest_level(images[-1], mask, unknown_hint, band_width)
    for finer_image in reversed(images[:-1]):
        alpha = _solve_finer_level(finer_image, alpha)
    return alpha


def estimate_layers(image: NDArray[np.uint8], alpha: Plane) -> Plane:
    """Estimate the (H, W, 2, 3) foreground and background colors whose blend by `alpha` is `image`."""
    if alpha.size == 1:
        return np.stack([image, image], axis=2).astype(np.float32)
    coarse_layers = estimate_layers(halve_resolution(image), halve_resolution(alpha))
    layers = np.empty((*alpha.shape, 2, 3), np.float32)
    kernels.update_layers(image, alpha, coarse_layers, 10 if max(alpha.shape) <= 32 else 3, layers)
    return layers
