"""Higher-order potentials that encourage one label within each superpixel."""

from dataclasses import KW_ONLY
from functools import partial
from math import inf, log
from typing import Annotated, Any, ClassVar, Literal, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from crispseg.backends.base import Array, Backend, LinearOperator, Message, SparseOperator
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.guide_image import GuideImage
from crispseg.crf.factor import Factor
from crispseg.crf.settings import BoundedFloat, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext, check_grid_input
from crispseg.kernels.slic import compute_region_moments, compute_slic

Form = Literal["robust", "potts", "mean"]

_MIN_PROBABILITY, _MAX_SMALL_REGION_FRACTION = 1e-20, 1e-3
_SEGMENTATION_BYTES = 64
"""Per pixel: SLIC's labels, runs and borders, and the per-pixel copies of the regions' statistics."""
_TEMPORARY_TABLE_COUNT = 5
_MIN_LARGE_REGION_SIZE = 20
"""The region size from which one pixel's marginals are negligible, and a product of values below 1/2 is below 1e-5."""


@define_settings
class Superpixels(Term):
    """A higher-order potential: the pixels of a superpixel prefer one label, more strongly if its color is uniform.

    A region's strength is `weight * (floor + (1 - floor) * exp(-strictness * G))`, where G is the norm of its
    per-channel variances, with colors in 0..1. The regions come from SLIC, or from `segments=`.

    Parameters
    ----------
    size : float
        The mean number of pixels or voxels in a superpixel.
    weight : float
        The maximum that the term adds to a logit. With "potts" it is multiplied by the region's `size ** exponent`.
    form : "robust", "potts" or "mean"
        "robust" (the robust Pn model of Kohli et al.) rewards a label that covers all but a fraction `tolerance` of
        the region. "potts" (eqs. 8 and 9 of CRF-FCN) rewards it only if it covers the whole region, so it rarely has
        an effect. "mean" rewards each label in proportion to its mean marginal.
    floor : float
        The fraction of `weight` that a region of any variance has. 1 gives eq. 8, and smaller values eq. 9.
    tolerance, exponent, strictness : float
        As described above.
    compactness : float
        The color difference, in 8-bit levels, that SLIC weighs like one superpixel width. Larger values give more
        regular shapes.
    """

    learned: ClassVar[LearnableFields] = {"weight": "number"}
    has_data_dependent_table: ClassVar[bool] = True
    auxiliary_input: ClassVar[str] = "segments"
    can_batch: ClassVar[bool] = False

    size: Annotated[float, Field(ge=1, le=1e9)] = 200.0
    weight: BoundedFloat = 1.0
    form: Form = "robust"
    _: KW_ONLY
    floor: Annotated[float, Field(ge=0, le=1)] = 2 / 7
    tolerance: Annotated[float, Field(ge=0, le=0.5)] = 0.3
    exponent: Annotated[float, Field(ge=0, le=1)] = 0.8
    strictness: Annotated[float, Field(ge=0, le=1e6)] = 12.0
    compactness: Annotated[float, Field(ge=1e-3, le=1e6)] = 30.0

    @property
    @override
    def halo(self) -> float:
        return 3 * self.size**0.5

    @override
    def compute_halo_pixels(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        """Return the width of three regions, in pixels along each axis."""
        return 3 * (self.size * np.prod(spacing)) ** (1 / len(spacing)) / np.array(spacing)

    @property
    @override
    def max_message_gain(self) -> float:
        # A product of small probabilities is largest in a region of two pixels.
        return inf if self.weight < 0 else self.weight * (2**self.exponent if self.form == "potts" else 1)

    def compute_segments(self, guide_image: GuideImage, thread_count: int = 1) -> NDArray[np.int32]:
        """Return each pixel's region index, numbered from 0, or -1 for a pixel in no region."""
        segments = guide_image.segments
        if segments is None:
            check_grid_input(guide_image, "Superpixels")
            segments = compute_slic(
                guide_image.colors,
                guide_image.shape,
                guide_image.spacing,
                guide_image.origin,
                self.size,
                self.compactness,
                thread_count,
            )
        return segments if guide_image.valid is None else np.where(guide_image.valid > 0, segments, np.int32(-1))

    @override
    def create_factor(self, context: TermContext) -> Factor:
        backend = context.backend
        # Row 0 collects the pixels that are in no region.
        index = self.compute_segments(context.guide_image, backend.thread_count) + 1
        sizes, variances = compute_region_moments(context.guide_image.colors, index)
        homogeneity = np.exp(-self.strictness * np.linalg.norm(variances, axis=1) / 255**2)
        strength = (self.floor + (1 - self.floor) * homogeneity) * (sizes > 1)
        strength[0] = 0
        if self.form == "potts":
            strength *= sizes**self.exponent
        gain = context.get_gain("weight", self.weight)
        # The approximations need large regions, but tolerate a few fragments at image borders or nodata.
        small_region_pixel_count = sizes[(strength > 0) & (sizes < _MIN_LARGE_REGION_SIZE)].sum()
        approximate_factor = DominantLabelFactor if self.form == "potts" else RegionFactor
        factor_type = (
            PixelFactor
            if context.exact or small_region_pixel_count > _MAX_SMALL_REGION_FRACTION * len(index)
            else approximate_factor
        )
        return factor_type(backend, self, index, sizes, strength, gain)

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        # Without a measured table of regions, assume `PixelFactor`, whose tables have one row per pixel.
        rows_per_pixel = sizes.vertex_density or 1
        table_bytes = (
            sizes.estimate_computed_table(rows_per_pixel) + _TEMPORARY_TABLE_COUNT * rows_per_pixel * sizes.row_bytes
        )
        return 2 * sizes.estimate_sparse_operator(1) + _SEGMENTATION_BYTES + table_bytes


class _SuperpixelFactor(Factor):
    def __init__(self, backend: Backend, term: Superpixels, sizes: NDArray[Any], gain: Array) -> None:
        self._backend, self._form, self._gain = backend, term.form, gain
        self._other_pixel_counts = backend.asarray(np.maximum(sizes[:, None] - 1, 1))
        self._max_disagreement_counts = backend.asarray(
            np.maximum(1, np.floor(term.tolerance * sizes[:, None] + 1e-9)) - 0.5
        )

    def _compute_agreement_probability(self, disagreement_count: Array, variance: Array) -> Array:
        """Return the probability that few enough of the other pixels disagree, by the normal approximation."""
        variance = self._backend.xp.clip(variance, 0.0, None) + 1e-6
        return self._backend.compute_normal_cdf((self._max_disagreement_counts - disagreement_count) / variance**0.5)


class RegionFactor(_SuperpixelFactor):
    """Computes one message per region, as if each of its pixels had the region's mean marginals."""

    splat_target: LinearOperator

    def __init__(self, backend: Backend, term: Superpixels, index: Any, sizes: Any, strength: Any, gain: Array) -> None:
        super().__init__(backend, term, sizes, gain)
        self._strength = backend.asarray(strength[:, None])
        self.splat_target = backend.create_lookup_operator(index, len(sizes))

    @override
    def compute_message(self, marginals: Array, state: Any) -> tuple[Message, Any]:
        reward = mean_marginals = marginals / (self._other_pixel_counts + 1)
        if self._form == "robust":
            disagreement_count = self._other_pixel_counts * (1 - mean_marginals)
            reward = self._compute_agreement_probability(disagreement_count, disagreement_count * mean_marginals)
        return Message(self.splat_target, reward * self._strength, self._gain), None


class PixelFactor(_SuperpixelFactor):
    """Computes each pixel's exact message from the other pixels of its region."""

    def __init__(self, backend: Backend, term: Superpixels, index: Any, sizes: Any, strength: Any, gain: Array) -> None:
        super().__init__(backend, term, sizes[index], gain)
        self._regions = backend.create_lookup_operator(index, len(sizes))
        self._identity = backend.create_sparse_operator(
            np.arange(len(index))[:, None], strength[index, None], len(index)
        )

    @override
    def compute_message(self, marginals: Array, state: Any) -> tuple[Message, Any]:
        sum_others = partial(_sum_other_pixels, self._backend, self._regions)
        if self._form == "potts":
            reward = _multiply_other_pixels(self._backend, self._regions, marginals)
        elif self._form == "robust":
            reward = self._compute_agreement_probability(
                sum_others(1 - marginals), sum_others(marginals * (1 - marginals))
            )
        else:
            reward = sum_others(marginals) / self._other_pixel_counts
        return Message(self._identity, reward, self._gain), None


class DominantLabelFactor(Factor):
    """Computes the "potts" message only for each region's most probable label on a sample of its pixels.

    Every other label has less than half of the sample's probability mass, so its product is negligible.
    """

    def __init__(self, backend: Backend, term: Superpixels, index: Any, sizes: Any, strength: Any, gain: Array) -> None:
        self._backend, self._regions = backend, backend.create_lookup_operator(index, len(sizes))
        self._strength = backend.asarray(strength[index, None]) * gain[0]
        self._one_hot_rows = backend.asarray(np.eye(backend.label_count, backend.row_width))
        by_region = np.argsort(index.astype(np.min_scalar_type(len(sizes))), kind="stable")
        sample_offsets = np.arange(_MIN_LARGE_REGION_SIZE) * sizes[:, None] // _MIN_LARGE_REGION_SIZE
        positions = (np.cumsum(sizes) - sizes)[:, None] + sample_offsets
        sample = by_region.take(positions.astype(np.intp), mode="clip")
        self._region_index, self._sample_pixels = (
            backend.xp.asarray(array, device=backend.device) for array in (index, sample)
        )

    @override
    def compute_message(self, marginals: Array, state: Any) -> tuple[Message, Any]:
        backend, xp = self._backend, self._backend.xp
        sample_sums = xp.sum(marginals[self._sample_pixels], axis=1)[:, : backend.label_count]
        dominant_labels = xp.take(xp.argmax(sample_sums, axis=1), self._region_index)[:, None]
        reward = (
            _multiply_other_pixels(backend, self._regions, backend.gather_channel(marginals, dominant_labels))
            * self._strength
        )
        return Message(
            backend.create_sparse_operator(dominant_labels, reward, backend.label_count), self._one_hot_rows
        ), None


def _sum_other_pixels(backend: Backend, regions: SparseOperator, values: Array) -> Array:
    return backend.slice_values(regions, backend.splat_values(regions, values)) - values


def _multiply_other_pixels(backend: Backend, regions: SparseOperator, probabilities: Array) -> Array:
    xp = backend.xp
    log_products = _sum_other_pixels(backend, regions, xp.log(xp.clip(probabilities, _MIN_PROBABILITY, None)))
    return xp.exp(xp.clip(log_products, log(_MIN_PROBABILITY), None))
