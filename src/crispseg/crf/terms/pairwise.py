"""The base of Gaussian pairwise potentials: feature vectors, normalization and the compatibility transform."""

from dataclasses import KW_ONLY, replace
from functools import partial
from math import inf, prod
from typing import Any, ClassVar, Literal, override

import numpy as np

from crispseg.backends.base import (
    Array,
    Backend,
    Features,
    Lattice,
    LinearOperator,
    Message,
    SparseOperator,
    SplatTarget,
)
from crispseg.core.guide_image import GuideImage
from crispseg.core.limits import MAX_FEATURE
from crispseg.crf.factor import Factor
from crispseg.crf.settings import Matrix, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext, broadcast_sigmas
from crispseg.utils.cache import LRUCache
from crispseg.utils.errors import InputError

Normalization = Literal["symmetric", "before", "after", "none"]

spatial_lattice_cache: LRUCache[tuple[Lattice, SparseOperator]] = LRUCache(max_items=16, max_size=1 << 22)
"""Lattices on positions alone, which all images of one shape share. An entry's size is its pixel count."""


@define_settings
class GaussianPairwiseTerm(Term):
    learned: ClassVar[LearnableFields] = {"weight": "number", "compatibility": "matrix"}
    has_data_dependent_table: ClassVar[bool] = True

    _: KW_ONLY
    compatibility: Matrix | None = None
    normalization: Normalization = "symmetric"

    def __post_init__(self) -> None:
        check_square_matrix(self.compatibility)

    @property
    @override
    def halo(self) -> float:
        return 3 * float(np.max(self.sigma))  # type: ignore[attr-defined]

    @property
    @override
    def max_message_gain(self) -> float:
        weight: float = self.weight  # type: ignore[attr-defined]
        return weight if weight >= 0 and self.compatibility is None and self.normalization != "none" else inf


def check_square_matrix(rows: Matrix | None) -> None:
    if rows is not None and (not rows or any(len(row) != len(rows) for row in rows)):
        raise InputError(f"compatibility must be a square matrix, but its rows have {[*map(len, rows)]} entries.")


def create_compatibility(context: TermContext, weight: float, compatibility: Matrix | None) -> Array:
    """Return the negated, weighted label compatibility: a vector for the Potts model, or a symmetric matrix."""
    if compatibility is None and "compatibility" not in context.learned:
        return context.get_gain("weight", weight)[: len(context.active_labels)]
    cost = context.select_active_labels(context.get_parameter("compatibility", compatibility), "compatibility")
    return symmetrize_compatibility(context.get_parameter("weight", weight) * cost)


def symmetrize_compatibility(cost: Array) -> Array:
    """Return the negated symmetric part of the matrix `cost`."""
    return -(cost + cost.T) / 2


def compute_normalization_factors(mass: Array, normalization: Normalization) -> tuple[Array, Array]:
    """Return the factors to apply before and after a filter whose response to ones is `mass`. None means 1."""
    if normalization == "symmetric":
        root = 1 / (mass + 1e-20) ** 0.5
        return root, root
    return (1 / (mass + 1e-20), None) if normalization == "before" else (None, 1 / (mass + 1e-20))


def create_features(guide_image: GuideImage, sigma: Any, color_sigma: Any = None) -> Features:
    """Return positions over `sigma` (last axis first, as in pydensecrf), then colors over `color_sigma` if provided."""
    positions, columns, feature_sigmas = [], [], list[float]()
    if guide_image.points is None:
        sigmas = broadcast_sigmas(sigma, len(guide_image.shape), "sigma", "spatial axes")
        for axis in reversed(range(len(guide_image.shape))):
            axis_positions = (np.arange(guide_image.shape[axis]) + guide_image.origin[axis]) * guide_image.spacing[axis]
            check_feature_range(max(abs(axis_positions[0]), abs(axis_positions[-1])) / sigmas[axis], "sigma")
            positions.append((axis, axis_positions.astype(np.float32) / np.float32(sigmas[axis])))
    else:
        columns.append(guide_image.points)
        feature_sigmas += broadcast_sigmas(sigma, guide_image.points.shape[1], "sigma", "coordinates")
        check_feature_range((np.abs(guide_image.points).max(axis=0) / feature_sigmas).max(), "sigma")
    if color_sigma is not None:
        columns.append(guide_image.colors)
        feature_sigmas += (color_sigma := get_color_sigmas(guide_image, color_sigma))
        check_feature_range(guide_image.find_max_level() / np.min(color_sigma), "color_sigma")
    values = np.hstack(columns, dtype=np.float32) if len(columns) > 1 else columns[0] if columns else None
    return Features(guide_image.shape, positions, values, np.array(feature_sigmas, np.float32))


def get_color_sigmas(guide_image: GuideImage, color_sigma: Any) -> tuple[float, ...]:
    channel_count = guide_image.colors.shape[1]
    if guide_image.alpha_dropped and np.size(color_sigma) == channel_count + 1 > 1:
        color_sigma = color_sigma[:channel_count]
    return broadcast_sigmas(color_sigma, channel_count, "color_sigma", "channels")


def check_feature_range(magnitude: float, name: str) -> None:
    if not magnitude <= MAX_FEATURE:
        raise InputError(
            f"{name} is too small for this input: its values reach {magnitude:.3g} times {name}, "
            f"and the limit is {MAX_FEATURE:,}. Increase {name}."
        )


class PairwiseFactor(Factor):
    """Applies the compatibility transform to the (splatted) marginals. The backend slices the result."""

    def __init__(
        self, backend: Backend, operator: LinearOperator, compatibility: Array, splat_target: SplatTarget | None = None
    ) -> None:
        self._backend = backend
        self._operator = operator
        self._compatibility = backend.pad_to_row_width(compatibility)
        self.splat_target = splat_target

    @override
    def compute_message(self, marginals: Array, state: Any) -> tuple[Message, Any]:
        if self._compatibility.ndim == 2:
            return Message(self._operator, self._backend.matmul(marginals, self._compatibility)), None
        return Message(self._operator, marginals, self._compatibility), None


def build_masked_lattice(backend: Backend, features: Features, valid: Array = None) -> Lattice:
    """Build a lattice on which pixels with `valid` = 0 neither send nor receive messages."""
    lattice = backend.build_lattice(features)
    return (
        lattice if valid is None else lattice._replace(operator=replace(lattice.operator, scale=backend.asarray(valid)))
    )


def create_lattice_factor(
    backend: Backend, features: Features, compatibility: Array, normalization: Normalization, valid: Array = None
) -> Factor:
    """Return the factor of a Gaussian kernel in any number of dimensions, filtered on the permutohedral lattice."""
    build = partial(_build_normalized_lattice, backend, features, normalization, valid)
    # A tile's lattice depends on its origin, so no other tile could reuse it.
    at_origin = not any(axis_positions[0] for _, axis_positions in features.positions)
    if backend.can_cache_lattices and features.values is None and valid is None and at_origin:
        key = (
            backend.shape,
            normalization,
            *((axis, axis_positions.tobytes()) for axis, axis_positions in features.positions),
        )
        splat_target, slice_operator = spatial_lattice_cache.get(key, prod(backend.shape), build)
    else:
        splat_target, slice_operator = build()
    if normalization == "none":
        # Compensate the lattice filter's own gain, which normalization would cancel.
        compatibility = compatibility / (1 + 2.0**-features.dimension_count)
    return PairwiseFactor(backend, slice_operator, compatibility, splat_target)


def _build_normalized_lattice(
    backend: Backend, features: Features, normalization: Normalization, valid: Array
) -> tuple[Lattice, SparseOperator]:
    lattice = build_masked_lattice(backend, features, valid)
    unscaled = lattice.operator
    if normalization == "none":
        return lattice, unscaled
    pixel_factors, vertex_factors = backend.compute_normalization(lattice, symmetric=normalization == "symmetric")
    # The vertices' factors bound a pixel's, because its mass is a weighted mean of theirs and sqrt is concave.
    scaled = replace(
        unscaled, scale=pixel_factors if valid is None else pixel_factors * unscaled.scale, bound=vertex_factors
    )
    splat_target, slice_operator = (unscaled if normalization == side else scaled for side in ("after", "before"))
    return Lattice(splat_target, lattice.adjacency), slice_operator
