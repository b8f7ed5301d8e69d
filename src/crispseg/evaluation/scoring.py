"""Scoring several methods' masks, one image at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from crispseg.core.labels import LabelSet
from crispseg.data import Dataset, Sample
from crispseg.evaluation.examples import TopKExamples
from crispseg.evaluation.grouping import Groups, ImageSignature, compute_signature, detect_groups, resolve_groups
from crispseg.evaluation.options import ScoringOptions, is_large
from crispseg.evaluation.result import Evaluation, Row
from crispseg.metrics import ConfusionMatrix
from crispseg.metrics.boundary import TRIMAP_WIDTH
from crispseg.metrics.counting import convert_to_ids
from crispseg.metrics.registry import Metric, Statistic, get_metric
from crispseg.metrics.surface_distance import SURFACE_TOLERANCE
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ProgressCallback


class ScoringJob(NamedTuple):
    sample: Sample
    create_masks: Callable[[int], Mapping[str, np.ndarray]]
    """Takes a thread count, and returns each method's mask."""


class _ScoredSample(NamedTuple):
    sample: Sample
    masks: Mapping[str, np.ndarray]
    statistics: dict[str, dict[Statistic, np.ndarray]]
    signature: ImageSignature | None
    has_spacing: bool


class _RowAccumulator:
    """One method's results on the samples added so far."""

    def __init__(self, labels: LabelSet, metric: Metric) -> None:
        self._metric = metric
        self._confusion = ConfusionMatrix(len(labels), labels.ignore)
        self._statistics: dict[Statistic, list[np.ndarray]] = defaultdict(list)
        self._examples = TopKExamples()
        self._changed_count = self._pixel_count = 0

    def add_sample(self, scored: _ScoredSample, name: str, baseline_name: str) -> None:
        mask, baseline_mask, metric = scored.masks[name], scored.masks[baseline_name], self._metric
        self._confusion.update(scored.sample.mask, mask)
        self._changed_count += int(np.count_nonzero(mask != baseline_mask))
        self._pixel_count += mask.size
        for statistic, values in scored.statistics[name].items():
            self._statistics[statistic].append(values)
        old, new = (
            metric.compute_image_values(scored.statistics[row][metric.statistic]) for row in (baseline_name, name)
        )
        self._examples.add_sample(
            scored.sample, baseline_mask, mask, float(old - new if metric.is_distance else new - old)
        )

    def create_row(self, name: str) -> Row:
        statistics = {statistic: np.stack(values) for statistic, values in self._statistics.items()}
        examples = tuple(self._examples.helped), tuple(self._examples.harmed)
        return Row(name, self._confusion, statistics, self._changed_count / self._pixel_count, *examples)


def compare_masks(
    dataset: Dataset,
    methods: Mapping[str, Callable[[Sample], ArrayLike]] | Callable[[Sample], Mapping[str, ArrayLike]],
    *,
    metric: str = "mean_iou",
    groups: Groups = "auto",
    trimap_width: int = TRIMAP_WIDTH,
    surface_metrics: bool | None = None,
    surface_tolerance: float = SURFACE_TOLERANCE,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Score any methods on the same images. The first is the baseline, and the verdict is on the second.

    Parameters
    ----------
    dataset : Dataset
    methods : {name: function} or function
        Each function takes a `Sample` and returns its class ids. If methods share work, one function may return
        `{name: ids}` for all of them. Functions are called one at a time, on the caller's thread.
    metric, groups, trimap_width, surface_metrics, surface_tolerance, progress
        As for `evaluate`.

    Examples
    --------
    >>> images = np.random.default_rng(0).integers(0, 256, (6, 32, 32), np.uint8)
    >>> samples = [(f"{index}", image, image > 100) for index, image in enumerate(images)]
    >>> dataset = Dataset.from_samples(samples, LabelSet(["dark", "light"]))
    >>> methods = {"Low": lambda sample: sample.image > 50, "High": lambda sample: sample.image > 110}
    >>> compare_masks(dataset, methods).difference().outcome
    'better'
    """

    def create_job(sample: Sample) -> ScoringJob:
        outputs = methods(sample) if callable(methods) else {name: method(sample) for name, method in methods.items()}
        # A method may reuse its output buffer while this image is still being scored.
        masks = {name: convert_to_ids(mask, f"The mask from {name!r}").copy() for name, mask in outputs.items()}
        return ScoringJob(sample, lambda _: masks)

    options = ScoringOptions(get_metric(metric), trimap_width, surface_metrics, surface_tolerance)
    return score_jobs(dataset, map(create_job, dataset), options, groups, progress=progress)


def score_jobs(
    dataset: Dataset,
    jobs: Iterator[ScoringJob],
    options: ScoringOptions,
    groups: Groups,
    *,
    notes: Iterable[str] = (),
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Run one job for each sample of `dataset`, and collect the results."""
    if not len(dataset):
        raise InputError(f"There is no image to evaluate in {dataset.description}.")
    labels, group_names, thread_count = dataset.labels, resolve_groups(dataset, groups), resolve_thread_count(threads)
    first_job = next(jobs)
    statistic_names, jobs = options.list_statistics(first_job.sample, labels), chain([first_job], jobs)
    del first_job

    def score_job(job: ScoringJob, job_thread_count: int) -> _ScoredSample:
        sample, truth = job.sample, options.create_ground_truth(job.sample, labels)
        with name_sample_in_errors(sample.name):
            masks = job.create_masks(job_thread_count)
            statistics = {name: truth.compute_statistics(mask, statistic_names) for name, mask in masks.items()}
        signature = None if group_names else compute_signature(sample.image, sample.mask.shape)
        return _ScoredSample(sample, masks, statistics, signature, truth.spacing is not None)

    accumulators: dict[str, _RowAccumulator] = {}
    signatures, has_spacing = [], False
    for completed_count, scored in enumerate(_map_in_order(score_job, jobs, thread_count), 1):
        accumulators = accumulators or {name: _RowAccumulator(labels, options.metric) for name in scored.masks}
        if not scored.masks or scored.masks.keys() != accumulators.keys():
            raise InputError(
                f"{scored.sample.name}: got masks from {list(scored.masks)}. Each image needs one from every method."
            )
        for name, accumulator in accumulators.items():
            accumulator.add_sample(scored, name, baseline_name=next(iter(accumulators)))
        if scored.signature:
            signatures.append(scored.signature)
        has_spacing |= scored.has_spacing
        if progress:
            progress(completed_count, len(dataset))

    evaluation = Evaluation(
        description=dataset.description,
        labels=labels,
        names=tuple(dataset.names),
        groups=tuple(group_names or detect_groups(dataset, signatures)),
        rows={name: accumulator.create_row(name) for name, accumulator in accumulators.items()},
        metric=options.metric,
        trimap_width=options.trimap_width,
        surface_tolerance=options.surface_tolerance,
        has_spacing=has_spacing,
        notes=tuple(notes),
    )
    if not evaluation.before.confusion.tally.any():
        raise InputError(f"Every pixel of {dataset.description} is unlabeled, so there is nothing to score.")
    return evaluation


@contextmanager
def name_sample_in_errors(name: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with the sample's name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}", parameter=error.parameter) from error


def resolve_thread_count(threads: int | None) -> int:
    if threads is not None and threads < 1:
        raise InputError(
            f"threads= must be at least 1, but is {threads}. Omit it to use every core.", parameter="threads"
        )
    return threads or get_default_thread_count()


def _map_in_order(
    score_job: Callable[[ScoringJob, int], _ScoredSample], jobs: Iterable[ScoringJob], thread_count: int
) -> Iterator[_ScoredSample]:
    """Score jobs on worker threads while the caller's thread reads the next job."""
    pending: deque[Future[_ScoredSample]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for job in jobs:
            is_exclusive = thread_count == 1 or is_large(job.sample)
            while len(pending) > (0 if is_exclusive else thread_count):
                yield pending.popleft().result()
            if is_exclusive:
                yield score_job(job, thread_count)
            else:
                pending.append(executor.submit(score_job, job, 1))
        while pending:
            yield pending.popleft().result()
