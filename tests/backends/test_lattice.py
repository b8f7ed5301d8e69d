"""The permutohedral lattice on the CPU backend, against the reference backend and known values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg.backends.base import Backend, Features, Message
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.crf.mean_field import run_mean_field
from crispseg.crf.terms.pairwise import build_masked_lattice, create_lattice_factor
from tests.backends.reference import ReferenceBackend, create_table, find_simplices

POINTS = np.array([(0, 0), (1, 0), (0.5, 1), (2, 1.5)], np.float32)
BACKENDS = pytest.mark.parametrize("backend_type", [ReferenceBackend, CpuBackend])


def create_point_features(points):
    return Features((len(points),), (), np.asarray(points, np.float32), np.ones(np.shape(points)[1], np.float32))


def filter_values(backend, features, values):
    lattice = backend.build_lattice(features)
    return backend.slice_values(
        lattice.operator, backend.blur_lattice(lattice, backend.splat_values(lattice.operator, values))
    )


def test_find_simplices_matches_known_values():
    vertices, weights = find_simplices(create_point_features([(1, 2)]))
    assert vertices[0].tolist() == [[3, 0, -3], [4, 1, -5], [5, -1, -4]]
    assert_allclose(weights[0], [0.422650, 0.422650, 0.154701], atol=1e-6)


@BACKENDS
def test_lattice_filter_matches_known_kernel(backend_type):
    expected = [
        (0.900000, 0.453590, 0.400000, 0.034530),
        (0.538120, 0.716753, 0.465791, 0.205983),
        (0.484530, 0.465791, 0.669658, 0.235406),
        (0.034530, 0.167308, 0.261004, 0.659874),
    ]
    assert_allclose(
        filter_values(backend_type((4,), 4), create_point_features(POINTS), np.eye(4)) / 1.25, expected, atol=2e-6
    )


@BACKENDS
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("none", (0.973845, 0.753926, 0.501437, 0.103366)),
        ("before", (0.951366, 0.671549, 0.432616, 0.110836)),
        ("after", (0.952182, 0.684852, 0.454171, 0.111475)),
        ("symmetric", (0.951810, 0.679514, 0.444877, 0.111112)),
    ],
)
def test_lattice_factor_matches_known_marginals(backend_type, mode, expected):
    backend, first = backend_type((4,), 2), np.array([0.9, 0.6, 0.4, 0.2])
    factor = create_lattice_factor(backend, create_point_features(POINTS), np.full(2, 2.0), mode)
    unary = Message(None, create_table(backend, np.log([first, 1 - first]).T))
    assert_allclose(run_mean_field(unary, [factor], 1, backend).marginals[:, 0], expected, atol=2e-6)


@pytest.mark.parametrize("dimension_count", [1, 2, 3, 5, 10, 40])
@pytest.mark.parametrize("scale", [0.3, 2, 1e5])
def test_lattice_filter_matches_reference(dimension_count, scale):
    rng = np.random.default_rng(dimension_count)
    count = 300 if dimension_count <= 10 else 7
    # Integer features put points on simplex faces, where tie-breaking decides the simplex.
    points = np.concatenate(
        [rng.normal(0, scale, (count, dimension_count)), rng.integers(0, 2, (count // 7, dimension_count))]
    )
    values, features = rng.random((len(points), 2)), create_point_features(points)
    actual, expected = (
        filter_values(backend_type(features.shape, 2), features, values)
        for backend_type in (CpuBackend, ReferenceBackend)
    )
    assert_allclose(actual, expected, rtol=2e-5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_compute_normalization_matches_reference_across_partitions(symmetric):
    rng, shape = np.random.default_rng(0), (170, 163)
    positions = [(axis, np.arange(shape[axis], dtype=np.float32) / 20) for axis in (1, 0)]
    features = Features(shape, positions, rng.integers(0, 256, (170 * 163, 3), np.uint8), np.full(3, 90, np.float32))
    valid = rng.random(170 * 163) > 0.1
    backend = CpuBackend(shape, 1, thread_count=2)
    reference = ReferenceBackend(shape, 1)
    assert len(backend.partition_bounds) > 2
    lattice = build_masked_lattice(backend, features, valid)
    pixel_factors, vertex_factors = backend.compute_normalization(lattice, symmetric=symmetric)
    assert_allclose(
        pixel_factors,
        reference.compute_normalization(build_masked_lattice(reference, features, valid), symmetric=symmetric)[0],
        rtol=1e-4,
    )
    assert_allclose(vertex_factors, Backend.compute_normalization(backend, lattice, symmetric=symmetric)[1], rtol=1e-4)
