"""`refine` beside pydensecrf, from logits to labels, each in a fresh process. Needs CRISPSEG_DATA."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

import crispseg
from benchmarks.suite import inputs
from benchmarks.suite.case import Case
from crispseg.crf.terms.pairwise import spatial_lattice_cache
from crispseg.refinement import upsample_scores

SampleLoader = Callable[[], list[inputs.Sample]]
PRESETS = {"psa": "PSA", "deeplab": "DeepLab"}


class Row(NamedTuple):
    name: str
    load_samples: SampleLoader
    mode: Literal["loop", "cold_cache", "batch"] = "loop"
    repeat: bool = True
    """Whether a run is short enough to repeat."""


ROWS = [
    Row("6 CrackForest photos, 2 labels", partial(inputs.load_samples, "CrackForest")),
    Row("6 ECSSD photos, 2 labels", partial(inputs.load_samples, "ECSSD")),
    Row("The ECSSD photos, each the first of its size", partial(inputs.load_samples, "ECSSD"), "cold_cache"),
    Row("4 CamVid photos, 5 labels", partial(inputs.create_label_subsets, 5)),
    Row("4 CamVid photos, 8 labels", partial(inputs.create_label_subsets, 8)),
    Row("6 CamVid photos, 11 labels", partial(inputs.load_samples, "CamVid")),
    Row("4 Clothing photos, 12 labels", partial(inputs.load_samples, "Clothing", 4)),
    Row("6 VOC photos, 21 labels", partial(inputs.load_samples, "VOC")),
    Row("2 CamVid photos, 150 coarse planes", inputs.create_150_label_samples),
    Row("20 crops of 32x128, 2 labels, `refine_batch`", inputs.create_crops, "batch"),
    Row("120x150x100 volume, 2 labels", inputs.create_volume),
    Row("A photo of 8 channels, 11 labels", inputs.create_eight_channel_samples),
    Row("2 CamVid photos, flat scores", partial(inputs.create_uncertain_samples, "CamVid", 0.02, 0)),
    Row("2 CamVid photos, noisy scores", partial(inputs.create_uncertain_samples, "CamVid", 1, 3)),
    Row("3 megapixels, 11 labels", partial(inputs.create_enlarged_sample, "CamVid", 1500, 2000), repeat=False),
    Row("12 megapixels, 2 labels", partial(inputs.create_enlarged_sample, "ECSSD", 3000, 4000), repeat=False),
]


def refine_with_pydensecrf(image: np.ndarray, logits: np.ndarray, crf: crispseg.CRF) -> np.ndarray:
    from pydensecrf import densecrf, utils

    (smoothness, appearance), shape = crf.terms, image.shape[: logits.ndim - 1]
    logits = logits if logits.shape[1:] == shape else upsample_scores(logits, shape)
    if image.shape[2:] == (3,):
        dense_crf = densecrf.DenseCRF2D(shape[1], shape[0], len(logits))
        dense_crf.addPairwiseGaussian(smoothness.sigma, smoothness.weight)
        dense_crf.addPairwiseBilateral(appearance.sigma, appearance.color_sigma, image, appearance.weight)
    else:
        # The lattice depends on the order of the features: the last axis comes first, as in DenseCRF2D.
        dense_crf, rank = densecrf.DenseCRF(logits[0].size, len(logits)), len(shape)
        positions = utils.create_pairwise_gaussian((1,) * rank, shape)[::-1]
        colors = image.reshape(logits[0].size, -1).T / np.float32(appearance.color_sigma)
        dense_crf.addPairwiseEnergy(np.ascontiguousarray(positions / np.float32(smoothness.sigma)), smoothness.weight)
        features = np.ascontiguousarray(np.vstack([positions / np.float32(appearance.sigma), colors]))
        dense_crf.addPairwiseEnergy(features, appearance.weight)
    dense_crf.setUnaryEnergy(-logits.reshape(len(logits), -1))
    return np.argmax(dense_crf.inference(crf.iterations), axis=0).reshape(shape)


def refine_with_crispseg(image: np.ndarray, logits: np.ndarray, crf: crispseg.CRF, thread_count: int = 1) -> np.ndarray:
    return crispseg.refine(image, logits=logits, crf=crf, threads=thread_count).labels


def refine_with_cold_cache(image: np.ndarray, logits: np.ndarray, crf: crispseg.CRF) -> np.ndarray:
    spatial_lattice_cache.clear()
    return refine_with_crispseg(image, logits, crf)


def create_job(method: Any, load_samples: SampleLoader, preset: str) -> Callable[[], list[np.ndarray]]:
    samples, crf = load_samples(), crispseg.CRF.preset(preset)
    image, logits = samples[0]
    if len(image) > 1000:  # It may be timed only once, so load the kernels beforehand.
        method(image[::6, ::6].copy(), logits[:, ::6, ::6].copy(), crf)
    return lambda: [method(image, logits, crf) for image, logits in samples]


def create_batch_job(load_samples: SampleLoader, preset: str) -> Callable[[], list[np.ndarray]]:
    images, logits = map(np.stack, zip(*load_samples(), strict=True))
    crf = crispseg.CRF.preset(preset)
    return lambda: list(crispseg.refine_batch(images, logits=logits, crf=crf, threads=1).labels)


def compute_min_agreement(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return min((labels == expected_labels).mean() for labels, expected_labels in zip(actual, expected, strict=True))


def generate_cases() -> Iterator[Case]:
    job_factories = {
        "loop": partial(create_job, refine_with_crispseg),
        "cold_cache": partial(create_job, refine_with_cold_cache),
        "batch": create_batch_job,
    }
    for name, load_samples, mode, repeat in ROWS:
        for preset, title in PRESETS.items():
            run = partial(job_factories[mode], load_samples, preset)
            run_baseline = partial(create_job, refine_with_pydensecrf, load_samples, preset)
            yield Case(title, name, run, "pydensecrf", run_baseline, compute_min_agreement, repeat, isolated=True)
