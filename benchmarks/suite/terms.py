"""Each term by itself, superpixels, and the whole CRF stage of CRF-FCN, on one thread."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from pydensecrf.densecrf import DenseCRF2D
from scipy import ndimage
from skimage import data, transform
from skimage.segmentation import slic

import crispseg
from benchmarks.crf_fcn.plan import PAPER
from benchmarks.suite.case import Case, compute_agreement
from crispseg import CRF, Affinity, Appearance, Contrast, KeepArea, Smoothness, Superpixels, refine
from crispseg.core.detections import Detections
from crispseg.crf.auxiliary_inputs import filter_model_arguments
from crispseg.crf.terms import Balance, LookAlikes, ObjectCues
from crispseg.nn import create_network
from crispseg.training.layer_settings import create_recipe_crf

LABEL_COUNT, ITERATIONS = 21, 5
BOXES = Detections([[10, 10, 110, 110], [130, 30, 230, 130], [60, 140, 160, 240]], [1, 7, 15], [0.9, 0.8, 0.7])


def create_photo(height: int, width: int) -> np.ndarray:
    """A real photo at any size. Added noise replaces the sensor noise that upsampling removes."""
    source = data.coffee()
    if height <= source.shape[0] and width <= source.shape[1]:
        return np.ascontiguousarray(source[-height:, -width:])
    large = transform.resize(source, (height, width), order=1, preserve_range=True)
    return (large + np.random.default_rng(0).normal(0, 2, large.shape)).clip(0, 255).astype(np.uint8)


def create_smooth_probs(label_count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Smooth random probabilities."""
    coarse = np.random.default_rng(1).normal(0, 3, (label_count, *(max(2, n // 40) for n in shape))).astype(np.float32)
    weights = np.exp([ndimage.zoom(plane, np.divide(shape, plane.shape), order=1) for plane in coarse])
    return weights / weights.sum(axis=0)


def create_inputs(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A photo, and smooth logits in which every label wins somewhere, so that none can be left out."""
    return create_photo(height, width), np.log(create_smooth_probs(LABEL_COUNT, (height, width)))


def create_guide(image: np.ndarray) -> np.ndarray:
    """As many features as the recipe's network gives. Their values do not change the work."""
    return np.tensordot(np.random.default_rng(0).normal(0, 0.02, (7, 3)), image, (1, 2)).astype(np.float32)


def create_trained_recipe_crf() -> CRF:
    """The recipe's settings with a compatibility matrix, which training leaves behind and which costs time."""
    terms = create_recipe_crf().terms
    matrix = 1 - 0.9 * np.eye(LABEL_COUNT)
    return create_recipe_crf().replace(
        terms=[t.replace(compatibility=matrix) if isinstance(t, Contrast) else t for t in terms]
    )


def refine_with_crispseg(image: np.ndarray, logits: np.ndarray, *terms: Any, **options: Any) -> np.ndarray:
    return refine(image, logits=logits, crf=CRF(terms, ITERATIONS), threads=1, **options).labels


def refine_with_pydensecrf(image: np.ndarray, logits: np.ndarray, *terms: Any) -> np.ndarray:
    crf = DenseCRF2D(image.shape[1], image.shape[0], len(logits))
    crf.setUnaryEnergy(-logits.reshape(len(logits), -1))
    for term in terms:
        if isinstance(term, Smoothness):
            crf.addPairwiseGaussian(term.sigma, term.weight)
        else:
            crf.addPairwiseBilateral(term.sigma, term.color_sigma, image, term.weight)
    return np.argmax(crf.inference(ITERATIONS), axis=0).reshape(image.shape[:2])


def apply_contrast_in_torch(image: torch.Tensor, logits: torch.Tensor, weight: Any = 0.6) -> torch.Tensor:
    """Eq. 6 on shifted planes, as a user would write it. The inputs are (C, H, W) and (L, H, W)."""
    height, width = logits.shape[1:]
    windows = [(..., slice(y, y + height), slice(x, x + width)) for y, x in product(range(3), repeat=2)]
    del windows[4]
    padded = torch.nn.functional.pad(image.float(), (1, 1, 1, 1), value=torch.nan)
    squares = torch.stack([(padded[window] - image).square().sum(0) for window in windows])
    edge_weights = (1 / 6 + 5 / 6 * (-squares / (2 * squares.nanmean())).exp()).nan_to_num()
    scores = logits
    for _ in range(ITERATIONS):
        q, total = torch.nn.functional.pad(scores.softmax(0), (1, 1, 1, 1)), torch.zeros_like(logits)
        for edge_weight, window in zip(edge_weights, windows, strict=True):
            total.addcmul_(edge_weight, q[window])
        scores = logits + weight * total
    return scores


def refine_contrast_baseline(image: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return apply_contrast_in_torch(torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(logits)).numpy().argmax(0)


def refine_superpixels_baseline(image: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The simplest of the forms: each label's score grows by its mean marginal over the superpixel."""
    regions = torch.from_numpy(slic(image, logits[0].size // 200, start_label=0).ravel())
    unary = scores = torch.from_numpy(logits).flatten(1).T.contiguous()
    sizes = regions.bincount()[:, None]
    for _ in range(ITERATIONS):
        scores = (
            unary + (torch.zeros(len(sizes), len(logits)).index_add_(0, regions, scores.softmax(1)) / sizes)[regions]
        )
    return scores.argmax(1).numpy().reshape(logits.shape[1:])


def generate_term_cases(height: int, width: int) -> Iterator[Case]:
    inputs, size = create_inputs(height, width), f"{height}x{width}, {LABEL_COUNT} labels"
    run, run_baseline = (
        partial(partial, refine_with_crispseg, *inputs),
        partial(partial, refine_with_pydensecrf, *inputs),
    )
    for term in (Smoothness(3, 3), Appearance(80, 13, 10)):
        yield Case(f"{type(term).__name__} alone", size, run(term), "pydensecrf", run_baseline(term), compute_agreement)
    yield Case(
        "Contrast alone",
        size,
        run(Contrast()),
        "shifted planes in torch",
        partial(refine_contrast_baseline, *inputs),
        compute_agreement,
    )
    for form in ("robust", "potts") if height > 256 else ("robust", "potts", "mean"):
        torch_baseline = partial(refine_superpixels_baseline, *inputs)
        yield Case(
            f"Superpixels alone, {form}", size, run(Superpixels(form=form)), "scikit-image and torch", torch_baseline
        )
    # No other tool has these. They are timed beside the kernel that they go with.
    kernel, baseline = Appearance(30, 13, 5), "pydensecrf's bilateral kernel alone"
    yield Case("Appearance and KeepArea", size, run(kernel, KeepArea(40)), baseline, run_baseline(kernel))
    yield Case(
        "LookAlikes and Balance", size, run(LookAlikes(30, 13, 1), Balance(40, 1)), baseline, run_baseline(kernel)
    )
    yield Case("Affinity and Balance", size, run(Affinity(), Balance(12, 1)), baseline, run_baseline(kernel))
    yield Case("ObjectCues alone, 3 boxes", size, run(ObjectCues(), detections=BOXES), baseline, run_baseline(kernel))


def generate_superpixel_cases() -> Iterator[Case]:
    volume = np.stack([create_photo(160, 160)[..., 0] // 2 + 2 * depth for depth in range(40)])
    for name, image in {
        "375x500": create_photo(375, 500),
        "1080x1920": create_photo(1080, 1920),
        "40x160x160 gray": volume,
    }.items():
        is_gray = image is volume
        options = {"channel_axis": None, "compactness": 0.1} if is_gray else {}
        run_baseline = partial(slic, image, image.size // (200 if is_gray else 600), **options)
        yield Case(
            "SLIC superpixels", name, partial(crispseg.superpixels, image, threads=1), "scikit-image", run_baseline
        )


def generate_cases() -> Iterator[Case]:
    torch.set_num_threads(1)
    yield from generate_superpixel_cases()
    yield from generate_term_cases(256, 256)
    yield from generate_term_cases(400, 600)
    image, logits = create_inputs(256, 256)
    network = torch.inference_mode()(create_network("fcn8s", LABEL_COUNT, backbone="vgg16_bn").eval())
    forward = partial(network, torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    all_terms = (*CRF.preset("pydensecrf").terms, Contrast(), Superpixels(), ObjectCues())
    crfs = {
        "the paper's terms": PAPER,
        "a dense CRF and all three terms": CRF(all_terms),
        "the recipe's mix": create_trained_recipe_crf(),
    }
    for name, crf in crfs.items():
        extras = filter_model_arguments(crf, {"detections": BOXES, "guide": create_guide(image)})
        stage = partial(refine, image, logits=logits, crf=crf, **extras, threads=1)
        size = f"256x256, {LABEL_COUNT} labels, 3 boxes, {name}"
        yield Case("CRF stage of CRF-FCN", size, stage, "VGG16 FCN-8s forward pass", forward)
