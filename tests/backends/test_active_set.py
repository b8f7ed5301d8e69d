"""The active-set backend against full steps on the same messages."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from crispseg import CRF, Appearance, Balance, Contrast, KeepArea, LookAlikes, Smoothness, Superpixels
from crispseg.backends.base import Message, get_operator
from crispseg.backends.cpu.active_set import ActiveSetBackend, UpdateMode, select_update_mode
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.core.guide_image import prepare_image
from crispseg.crf.mean_field import run_mean_field
from crispseg.crf.terms.base import TermContext, compute_active_set_tolerance


class CheckedBackend(ActiveSetBackend):
    """Repeats each step in full, and records the largest errors."""

    max_marginal_error = max_splat_error = computed_pixel_count = 0

    def run_iteration(self, messages, targets, **options):
        reference, expected = self._run_full_step(messages)
        step = super().run_iteration(messages, targets, **options)
        marginals = self._record_error(expected)
        for target, actual in zip(targets, step.splatted_marginals, strict=True):
            splatted = reference.blur_splatted(target, reference.splat_values(get_operator(target), marginals))
            self.max_splat_error = max(self.max_splat_error, np.abs(actual - splatted).max() / splatted.max())
        return step

    def run_final_step(self, messages, **options):
        _, expected = self._run_full_step(messages)
        step = super().run_final_step(messages, **options)
        self._record_error(expected)
        return step

    def _run_full_step(self, messages):
        reference = CpuBackend(self.shape, self.label_count)
        copies = [Message(operator, table.copy(), gain) for operator, table, gain in messages]
        return reference, reference.run_step(copies, [], keep_marginals=True).marginals

    def _record_error(self, expected):
        marginals = expected if self._mode is UpdateMode.STREAMING else self._marginals
        self.max_marginal_error = max(self.max_marginal_error, np.abs(marginals - expected).max())
        self.computed_pixel_count += (
            sum(map(len, self._active_pixels)) if self._mode is UpdateMode.ACTIVE_SET else len(marginals)
        )
        return marginals


def run_checked(image, logits, crf, nodata=None):
    shape, labels = logits.shape[1:], np.arange(len(logits))
    guide_image = prepare_image(image, shape, -1 if image.ndim > len(shape) else None, nodata=nodata)
    tolerance = compute_active_set_tolerance(crf.terms)
    backend = CheckedBackend(shape, len(labels), tolerance=tolerance, iterations=crf.iterations)
    unary = Message(None, backend.pack_logits(logits.reshape(len(labels), -1), labels))
    factors = [term.create_factor(TermContext(guide_image, backend, labels, labels)) for term in crf.terms]
    run_mean_field(unary, factors, crf.iterations, backend)
    return backend


def create_random_inputs(rng, shape, label_count):
    """Return an image of colored blobs, and logits that approximately match them."""
    fields = gaussian_filter(rng.normal(size=(2, label_count, *shape)), (0, 0, *[rng.uniform(3, 9)] * len(shape)))
    fields /= fields.std()
    image = rng.uniform(0, 255, (label_count, 3))[fields[0].argmax(0)] + rng.normal(0, rng.uniform(1, 12), (*shape, 3))
    noise = rng.choice([0, 0, 1]) * rng.normal(size=fields[0].shape)
    logits = rng.choice([0.1, 1, 4, 20]) * (fields[0] + 0.5 * fields[1]) + noise
    return image.clip(0, 255).astype(np.uint8), logits.astype(np.float32)


def create_random_crf(rng, label_count):
    if rng.random() < 0.2:
        sigma, weight = rng.uniform(4, 20), rng.uniform(0.5, 2)
        return CRF([LookAlikes(sigma, rng.uniform(5, 20), weight), Balance(1.5 * sigma, weight), Smoothness(1, 1)], 8)
    mode = rng.choice(["symmetric", "before", "after", "none"], p=[0.55, 0.15, 0.15, 0.15]).item()
    matrix = 1 - np.eye(label_count) + rng.uniform(0, 0.3, (label_count, label_count)) if rng.random() < 0.2 else None
    terms = [
        Smoothness(rng.choice([0.7, 1, 3, 8]), rng.uniform(1, 12), normalization=mode),
        Appearance(*rng.uniform((3, 3, 1), (80, 30, 12)), normalization=mode, compatibility=matrix),
        Contrast(rng.uniform(0.2, 1.5)),
        Superpixels(60, rng.uniform(1, 4), rng.choice(["robust", "mean", "potts"]).item()),
        KeepArea(rng.uniform(5, 20)),
    ]
    is_selected = rng.random(len(terms)) < (0.8, 0.8, 0.2, 0.2, 0.2)
    return CRF([terms[index] for index in np.flatnonzero(is_selected)] or terms[:1], 8)


@settings(max_examples=60)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([(40, 75), (61, 16), (20, 25, 33), (165, 170), (9, 1100)]),
    st.sampled_from([2, 3, 11, 35]),
)
def test_active_set_marginals_are_within_tolerance(seed, shape, label_count):
    rng = np.random.default_rng(seed)
    inputs, crf = create_random_inputs(rng, shape, label_count), create_random_crf(rng, label_count)
    backend = run_checked(*inputs, crf, nodata=rng.random(shape) < 0.05 if rng.random() < 0.2 else None)
    assert backend.max_marginal_error <= compute_active_set_tolerance(crf.terms) + 1e-5
    assert backend.max_splat_error < 1e-5


@pytest.mark.parametrize("sigma", [1, 3])
def test_moving_boundary_reactivates_pixels(sigma):
    logits = np.zeros((2, 96, 200), np.float32)
    logits[1], logits[1, :, 60:170] = 9, -0.5
    logits[1, :, 90:140] = 9 - 9.5 * (np.arange(96)[:, None] % 24 < 12)
    image, crf = np.zeros((96, 200), np.uint8), CRF([Smoothness(sigma, 15)], 40)
    assert run_checked(image, logits, crf).max_marginal_error <= compute_active_set_tolerance(crf.terms)


def test_active_set_skips_confident_pixels():
    image, logits = np.zeros((128, 256), np.uint8), np.zeros((2, 128, 256), np.float32)
    logits[1] = np.linspace(-40, 40, 256)
    assert 2 < run_checked(image, logits, CRF.preset("psa")).computed_pixel_count / image.size < 4


@pytest.mark.parametrize(
    ("inactive_fractions", "keep_marginals", "expected"),
    [
        ([0.9, 0.9, 0.9], False, "DELTA ACTIVE_SET ACTIVE_SET"),
        ([0.0, 0.0, 0.9, 0.9], False, "FULL STREAMING FULL ACTIVE_SET"),
        ([0.0, 0.0, 0.9], True, "FULL FULL ACTIVE_SET"),
        ([0.9, 0.9, 0.2, 0.0], False, "DELTA ACTIVE_SET FULL STREAMING"),
    ],
)
def test_select_update_mode_follows_inactive_fraction(inactive_fractions, keep_marginals, expected):
    mode = select_update_mode(None, 0.0, keep_marginals)
    assert mode is UpdateMode.INITIAL
    modes = [mode := select_update_mode(mode, fraction, keep_marginals) for fraction in inactive_fractions]
    assert [mode.name for mode in modes] == expected.split()
