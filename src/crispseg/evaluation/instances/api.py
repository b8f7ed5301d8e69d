"""`evaluate_instances`: mask AP and boundary AP before and after refinement."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks, convert_region_to_runs
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec
from crispseg.data import Dataset, Sample
from crispseg.data.dataset import Entry
from crispseg.data.mask_alignment import read_annotated_image
from crispseg.evaluation.api import BASELINE_ROW, parse_settings
from crispseg.evaluation.examples import TopKExamples
from crispseg.evaluation.grouping.api import Groups, detect_groups, resolve_groups
from crispseg.evaluation.grouping.content import ImageSignature, compute_signature
from crispseg.evaluation.instances.result import InstanceEvaluation, InstanceRow, assign_folds, get_ap_metric
from crispseg.evaluation.instances.sources import InstancePredictions, open_instance_source, read_entry_instances
from crispseg.evaluation.scoring import name_sample_in_errors, resolve_thread_count
from crispseg.metrics.mask_average_precision import ImageMatches, MatchTable, match_image
from crispseg.refinement.instances import refine_instances
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import map_parallel
from crispseg.utils.types import ProgressCallback


class _ScoredImage(NamedTuple):
    matches: dict[str, ImageMatches]
    prediction_count: int
    signature: ImageSignature | None


def evaluate_instances(
    dataset: Dataset,
    predictions: InstancePredictions,
    *,
    crf: CRFSpec | Mapping[str, CRFSpec] = None,
    metric: str = "mask_ap",
    groups: Groups = "auto",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> InstanceEvaluation:
    """Score instance masks by COCO's mask AP and by boundary AP, before and after `refine_instances`.

    Parameters
    ----------
    dataset : Dataset
        COCO, YOLO or labelme annotations with their images.
    predictions : path, CocoDetections, Dataset or function
        A COCO JSON file, usually a list of results for `dataset`; another data set of shapes, whose scores are 1; or
        a function that takes an image's path and shape and returns `Detections` with masks and the label ids of
        `dataset`.
    crf, groups, threads, progress
        As for `evaluate`. With `crf="none"`, no image is read.
    metric : str
        The metric of the verdict: `mask_ap` or `boundary_ap`, optionally followed by `50`, `75`, `_small`, `_medium`
        or `_large`.
    """
    verdict_metric, settings, thread_count = get_ap_metric(metric), parse_settings(crf), resolve_thread_count(threads)
    if not len(dataset):
        raise InputError(f"There is no image to evaluate in {dataset.description}.")
    read_entry_instances(dataset, dataset.entries[0])  # A data set without instances fails before the predictions do.
    source, group_names = open_instance_source(dataset, predictions), resolve_groups(dataset, groups)
    examples, lock, completed_count = {name: TopKExamples() for name in settings}, threading.Lock(), 0

    def score_image(index: int) -> _ScoredImage:
        nonlocal completed_count
        entry, signature = dataset.entries[index], None
        with name_sample_in_errors(entry.name):
            truth = _select_objects(read_entry_instances(dataset, entry), dataset)
            prediction = source.read_masks(entry, truth.shape)
            masks = {BASELINE_ROW: _select_objects(prediction, dataset)}
            if settings:
                image, refined = _refine_masks(dataset, entry, truth, masks[BASELINE_ROW], settings)
                masks |= refined
                signature = None if group_names else compute_signature(image, truth.shape)
        matches = {name: match_image(truth, each) for name, each in masks.items()}
        with lock:
            for name, top_examples in examples.items():
                gains = matches[name].best_ious - matches[BASELINE_ROW].best_ious
                if len(gains) and top_examples.accepts_gain(gain := float(gains.mean())):
                    before, after = (
                        _paint_instances(masks[row].select_instances(matches[row].best_predictions), dataset.labels)
                        for row in (BASELINE_ROW, name)
                    )
                    sample = Sample(entry.name, image, _paint_instances(truth, dataset.labels))
                    top_examples.add_sample(sample, before, after, gain)
            completed_count += 1
            if progress:
                progress(completed_count, len(dataset))
        return _ScoredImage(matches, len(prediction.labels), signature)

    # Without refinement, the work holds the GIL.
    scored = map_parallel(score_image, len(dataset), thread_count if settings else 1)
    if settings and group_names is None:
        group_names = detect_groups(dataset, [image.signature for image in scored if image.signature])
    folds = assign_folds(group_names or dataset.names)[source.order]
    rows = {}
    for name in (BASELINE_ROW, *settings):
        table = MatchTable([scored[index].matches[name] for index in source.order], len(dataset.labels))
        top_examples = examples.get(name, TopKExamples())
        rows[name] = InstanceRow(name, table, folds, tuple(top_examples.helped), tuple(top_examples.harmed))
    if not rows[BASELINE_ROW].matches.count_objects().any():
        raise InputError(
            f"{dataset.description} has no objects other than crowd regions, so there is nothing to score."
        )
    notes = _check_prediction_count(dataset, source.record_count, sum(image.prediction_count for image in scored))
    return InstanceEvaluation(dataset.description, dataset.labels, rows, verdict_metric, notes)


def _select_objects(masks: InstanceMasks, dataset: Dataset) -> InstanceMasks:
    """Apply the data set's `regroup`, and drop the instances of ignored classes."""
    labels = dataset.original_labels or dataset.labels
    is_labeled = masks.labels != labels.ignore
    if (is_invalid := is_labeled & (masks.labels >= len(labels))).any():
        raise InputError(
            f"A prediction has the class id {masks.labels[is_invalid][0]}, but the ids are 0 to {len(labels) - 1}."
        )
    if dataset.label_lookup is not None:
        masks = replace(masks, labels=dataset.label_lookup[masks.labels].astype(np.int64))
        is_labeled = masks.labels != dataset.labels.ignore
    is_labeled &= masks.labels != dataset.labels.background[0] if dataset.labels.background else True
    return masks if is_labeled.all() else masks.select_instances(np.flatnonzero(is_labeled))


def _refine_masks(
    dataset: Dataset, entry: Entry, truth: InstanceMasks, masks: InstanceMasks, settings: Mapping[str, CRF | None]
) -> tuple[np.ndarray, dict[str, InstanceMasks]]:
    """Return the image in the orientation of its annotations, and `masks` refined with each of `settings`."""
    raster, regions = entry.open_image(), masks.to_regions()
    image, nodata_mask = read_annotated_image(
        raster,
        truth.to_regions() if raster.orientation != 1 else [],
        truth.shape,
        entry.mask_path,
        dataset.mask_orientation,
        is_displayed=dataset.format != "COCO",
    )
    channel_axis, refined = -1 if image.ndim > 2 else None, {}
    for name, crf in settings.items():
        result = refine_instances(
            image, masks=regions, crf=crf, channel_axis=channel_axis, nodata=nodata_mask, threads=1
        )
        refined[name] = replace(masks, runs=[convert_region_to_runs(region, masks.shape) for region in result.regions])
    return image, refined


def _paint_instances(masks: InstanceMasks, labels: LabelSet) -> np.ndarray:
    """Draw the classes of `masks`, large instances first. Crowd regions are unlabeled."""
    ids = masks.labels if masks.is_crowd is None else np.where(masks.is_crowd, labels.ignore, masks.labels)
    image = np.full(masks.shape, labels.background[0], labels.dtype)
    for region, label in sorted(zip(masks.to_regions(), ids, strict=True), key=lambda item: -item[0].mask.sum()):
        image[region.window][region.mask] = label
    return image


def _check_prediction_count(dataset: Dataset, record_count: int | None, used_count: int) -> tuple[str, ...]:
    """Return a note on the predictions for other images, or raise an error if there are only such predictions."""
    if record_count is None or record_count <= used_count:
        return ()
    if not used_count:
        raise InputError(
            f"None of the {record_count:,} predictions has the image_id of an image of {dataset.description}."
        )
    return (f"{record_count - used_count:,} of the {record_count:,} predictions are for other images.",)
