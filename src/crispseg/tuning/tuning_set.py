"""The images that a search runs on, held in memory with their inputs and ground truth prepared."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from math import ceil

import numpy as np

from crispseg.core.arrays import DeviceArray, is_tensor
from crispseg.core.detections import Detections
from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF
from crispseg.evaluation.class_mapping import check_label_offset
from crispseg.evaluation.options import ScoringOptions, is_large
from crispseg.evaluation.predicted_sample import PredictedSample
from crispseg.evaluation.scoring import name_sample_in_errors
from crispseg.evaluation.sources import PredictionSource
from crispseg.metrics import ConfusionMatrix
from crispseg.metrics.functional import compute_mean_dice
from crispseg.tuning.biases import fit_biases
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import map_parallel
from crispseg.utils.types import ProgressCallback

MAX_IMAGE_COUNT = 200
_MAX_PIXEL_COUNT = 1 << 25
"""More pixels would leave time for only a few trials."""
_MAX_BYTE_COUNT = 1 << 31
_SAMPLED_PIXEL_COUNT = 1 << 18
_SAMPLED_SCORE_COUNT = 1 << 22


class TuningSet:
    """The leading images of `source`, up to the limits on their count, pixels and bytes."""

    def __init__(
        self, source: PredictionSource, scoring: ScoringOptions, thread_count: int, progress: ProgressCallback | None
    ) -> None:
        self.metric, self._thread_count, self._labels = scoring.metric, thread_count, source.dataset.labels
        self.samples: list[PredictedSample] = []
        digest, pixel_count, byte_count = hashlib.sha256(), 0, 0
        for predicted in source:
            self.samples.append(predicted)
            pixel_count += predicted.sample.mask.size
            byte_count += sum(getattr(value, "nbytes", 0) for value in predicted.arguments.values())
            for name, value in sorted({"truth": predicted.sample.mask, **predicted.arguments}.items()):
                for part in () if value is None else _serialize_value((name, value)):
                    digest.update(part)
            with name_sample_in_errors(predicted.sample.name):
                predicted.get_inputs(None)
            if progress:
                progress(len(self), min(len(source.dataset), MAX_IMAGE_COUNT))
            if len(self) == MAX_IMAGE_COUNT or pixel_count > _MAX_PIXEL_COUNT or byte_count > _MAX_BYTE_COUNT:
                break
        self.digest = digest.hexdigest()
        """Identifies the images, the predictions and the ground truth."""
        self.stage_sizes = sorted({min(len(self), max(4, ceil(len(self) / divisor))) for divisor in (6, 2.5, 1)})
        """The growing image counts after which a trial may be pruned."""
        self._truths = [scoring.create_ground_truth(predicted.sample, self._labels) for predicted in self.samples]
        self._statistics_cache: dict[CRF, dict[int, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def compute_statistics(self, crf: CRF, indices: Sequence[int]) -> np.ndarray:
        """Return the metric's statistic under `crf` for each of the images at `indices`. Results are cached."""
        cache = self._statistics_cache.setdefault(crf, {})
        pending = [index for index in indices if index not in cache]
        is_parallel = len(pending) >= self._thread_count and not any(is_large(self.samples[i].sample) for i in pending)

        def compute_statistic(position: int) -> np.ndarray:
            predicted, truth = self.samples[pending[position]], self._truths[pending[position]]
            mask = predicted.get_refined_mask(predicted.refine(crf, 1 if is_parallel else self._thread_count))
            return truth.compute_statistics(mask, [self.metric.statistic])[self.metric.statistic]

        if pending:
            statistics = map_parallel(compute_statistic, len(pending), self._thread_count if is_parallel else 1)
            cache.update(zip(pending, statistics, strict=True))
        return np.stack([cache[index] for index in indices])

    def retain_statistics(self, crfs: Collection[CRF]) -> None:
        """Drop the cached statistics of all settings but `crfs` and the baseline."""
        retained = {NO_CRF, *crfs}
        self._statistics_cache = {crf: cache for crf, cache in self._statistics_cache.items() if crf in retained}

    def iterate_objectives(self, crf: CRF) -> Iterator[float]:
        """Yield the objective of `crf` after each stage. A stage is computed only when its value is requested."""
        for size in self.stage_sizes:
            yield float(np.nan_to_num(self.metric.compute_objective(self.compute_statistics(crf, range(size)).sum(0))))

    def fit_class_biases(self, unary_crf: CRF) -> tuple[float, ...]:
        """Return what to add to the biases of `unary_crf`, which has no terms, from a sample of the pixels."""
        generator, logits, true_ids, class_count = np.random.default_rng(0), [], [], len(self._labels)
        sample_size = min(_SAMPLED_PIXEL_COUNT, _SAMPLED_SCORE_COUNT // class_count)
        sampling_rate = sample_size / sum(truth.ids.size for truth in self._truths)
        confusion = ConfusionMatrix(class_count, self._labels.ignore)
        for index, (predicted, truth) in enumerate(zip(self.samples, self._truths, strict=True)):
            with name_sample_in_errors(predicted.sample.name):
                refinement = predicted.refine(unary_crf, self._thread_count)
                mask = predicted.get_unrefined_mask(refinement)
            # The refinement also yields the baseline, which saves a pass over the images.
            confusion.update(truth.ids, mask)
            statistic = truth.compute_statistics(mask, [self.metric.statistic])[self.metric.statistic]
            self._statistics_cache.setdefault(NO_CRF, {})[index] = statistic
            is_scored = truth.ids != self._labels.ignore
            for region_mask in truth.compute_region_masks(truth.ids, self.metric.statistic):
                is_scored &= region_mask
            pixel_indices = np.flatnonzero(is_scored & (generator.random(is_scored.shape, np.float32) < sampling_rate))
            probs = _convert_to_array(refinement.probs.reshape(len(refinement.label_ids), -1)[:, pixel_indices])
            logits.append(np.log(np.maximum(probs.T, 1e-30)))
            true_ids.append(truth.ids.ravel()[pixel_indices].astype(np.intp))
        if len(label_counts := {part.shape[1] for part in logits}) > 1:
            raise InputError(f"All images must have scores for the same classes, but they have {sorted(label_counts)}.")
        check_label_offset(confusion)
        (label_count,) = label_counts
        if not sum(map(len, true_ids)):
            return (0.0,) * label_count
        class_ids = np.minimum(self.samples[0].map_class_ids(label_count), class_count).astype(np.intp)
        formula = compute_mean_dice if self.metric.is_per_case else self.metric.formula
        biases = fit_biases(np.concatenate(logits), np.concatenate(true_ids), class_ids, class_count, formula)
        return tuple(biases.tolist())


def _convert_to_array(values: DeviceArray) -> np.ndarray:
    return np.asarray(values.detach().cpu().float() if is_tensor(values) else values)


def _serialize_value(value: object) -> Iterator[bytes | memoryview]:
    """Yield bytes that identify `value`, and that do not depend on the version of Python or NumPy, as a pickle does."""
    if isinstance(value, Detections):
        value = value.boxes, value.class_ids, value.scores, value.regions
    if isinstance(value, tuple | list):
        for item in value:
            yield from _serialize_value(item)
    elif isinstance(value, np.ndarray) or is_tensor(value):
        yield np.ascontiguousarray(_convert_to_array(value)).data
    elif hasattr(value, "tobytes"):  # A Pillow image or a NumPy scalar
        yield value.tobytes()
    else:
        yield repr(value).encode()
