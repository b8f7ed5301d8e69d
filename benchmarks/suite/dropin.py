"""The pydensecrf drop-in beside the original: the same script on one thread, from the constructor to the labels.

Needs CRISPSEG_DATA.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pydensecrf.densecrf
import pydensecrf.utils
from scipy.special import softmax

from benchmarks.suite import inputs
from benchmarks.suite.case import Case, compute_agreement
from crispseg.compat import pydensecrf as dropin
from crispseg.crf.terms.pairwise import spatial_lattice_cache
from crispseg.refinement import upsample_scores

# Gaussian (sxy, compat), bilateral (sxy, srgb, compat), normalization.
README = (3, 3), (80, 13, 10), 3
DEEPLAB = (1, 3), (67, 3, 4), 3
MANGA = (1, 3), (23, 7, 20), 0


def convert_first_sample(samples: list[inputs.Sample]) -> inputs.Sample:
    """Return the first image, and its probabilities at full size."""
    image, logits = samples[0]
    return image, softmax(upsample_scores(logits, image.shape[: logits.ndim - 1]), axis=0)


def get_thread_options(package: ModuleType) -> dict[str, int]:
    return {"threads": 1} if package is dropin else {}


def refine_photo(
    package: ModuleType, image: np.ndarray, probs: np.ndarray, setting: Any, iterations: int, stepwise: bool = False
) -> np.ndarray:
    gaussian, (sxy, srgb, compat), normalization = setting
    label_count, height, width = probs.shape
    crf = package.densecrf.DenseCRF2D(width, height, label_count, **get_thread_options(package))
    crf.setUnaryEnergy(package.utils.unary_from_softmax(probs))
    crf.addPairwiseGaussian(*gaussian, normalization=normalization)
    crf.addPairwiseBilateral(sxy, srgb, image, compat, normalization=normalization)
    if stepwise:
        marginals, *scratch = crf.startInference()
        for _ in range(iterations):
            crf.stepInference(marginals, *scratch)
    else:
        marginals = crf.inference(iterations)
    return np.argmax(marginals, axis=0).reshape(height, width)


def refine_volume(package: ModuleType, volume: np.ndarray, probs: np.ndarray, iterations: int) -> np.ndarray:
    utils = package.utils
    crf = package.densecrf.DenseCRF(volume.size, len(probs), **get_thread_options(package))
    crf.setUnaryEnergy(utils.unary_from_softmax(probs))
    crf.addPairwiseEnergy(utils.create_pairwise_gaussian((5, 5, 5), volume.shape), 2)
    crf.addPairwiseEnergy(utils.create_pairwise_bilateral((5, 5, 5), 5, volume), 3)
    return np.argmax(crf.inference(iterations), axis=0).reshape(volume.shape)


def create_case(
    description: str, job: Callable[..., np.ndarray], *arguments: Any, large: bool = False, reuse: bool = False
) -> Case:
    def run() -> np.ndarray:
        if not reuse:
            spatial_lattice_cache.clear()
        return job(dropin, *arguments)

    if large:
        run()  # Timed once, so its kernels must be loaded beforehand.
    run_baseline = partial(job, pydensecrf, *arguments)
    return Case(
        "pydensecrf drop-in", description, run, "pydensecrf", run_baseline, compute_agreement, warm_up=not large
    )


def generate_cases() -> Iterator[Case]:
    crop = convert_first_sample(inputs.create_crops())
    yield create_case("A 32x128 crop, 2 labels, manga settings, 5 iterations", refine_photo, *crop, MANGA, 5)

    ecssd, camvid, voc = (convert_first_sample(inputs.load_samples(name, 1)) for name in ("ECSSD", "CamVid", "VOC"))
    for name, sample in (("ECSSD, 2 labels", ecssd), ("CamVid, 11 labels", camvid), ("VOC, 21 labels", voc)):
        yield create_case(f"{name}, README settings, 5 iterations", refine_photo, *sample, README, 5)
    yield create_case("CamVid, 11 labels, README settings, 5 single steps", refine_photo, *camvid, README, 5, True)
    deeplab = refine_photo, *voc, DEEPLAB, 10
    yield create_case("VOC, 21 labels, DeepLab settings, 10 iterations", *deeplab)
    yield create_case("The same, after another image of that size", *deeplab, reuse=True)

    many_labels = *convert_first_sample(inputs.create_150_label_samples()), DEEPLAB, 3
    yield create_case(
        "CamVid, 150 labels, DeepLab settings, cut to 3 iterations", refine_photo, *many_labels, large=True
    )

    large = *convert_first_sample(inputs.create_enlarged_sample("CamVid", 1200, 1700)), README, 5
    yield create_case("1200x1700, 11 labels, README settings, 5 iterations", refine_photo, *large, large=True)

    volume = *convert_first_sample(inputs.create_volume()), 5
    yield create_case("120x150x100, 2 labels, SimpleCRF settings, 5 iterations", refine_volume, *volume, large=True)
