"""Opening, splitting and checking the training data before the first step."""

import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np

from crispseg.core.class_matching import format_class_names
from crispseg.data import Dataset, Sample, Survey, open_dataset, survey
from crispseg.evaluation.grouping import ImageSignature
from crispseg.training.config import TrainConfig
from crispseg.training.copies import compute_copy_signature, find_copies
from crispseg.training.listener import Listener
from crispseg.utils.errors import InputError


@dataclass(frozen=True)
class TrainingData:
    training: Dataset
    validation: Dataset | None
    survey: Survey
    """The statistics of `training`."""
    validation_survey: Survey | None = None

    def compute_digests(self) -> dict[str, str]:
        """Hash the sample names, the classes and the pixels of every image and mask. Checkpoints store the result."""
        validation_names = None if self.validation is None else self.validation.names
        summary = [self.training.names, validation_names, self.training.labels.names, self.survey.pixel_counts.tolist()]
        surveys = [self.survey] if self.validation_survey is None else [self.survey, self.validation_survey]
        contents = {
            "data_digest": json.dumps(summary).encode(),
            "images_digest": b"".join(digest or b"" for result in surveys for digest in result.digests),
            "masks_digest": b"".join(digest for result in surveys for digest in result.mask_digests),
        }
        return {key: hashlib.sha256(data).hexdigest() for key, data in contents.items()}


def read_sample(dataset: Dataset, index: int) -> Sample:
    """Read a sample with its nodata pixels unlabeled, and filled with each channel's minimum, as in prediction."""
    sample = dataset[index]
    if (nodata_mask := sample.nodata_mask) is None or not nodata_mask.any():
        return sample
    image, mask = sample.image.copy(), sample.mask.copy()
    image[nodata_mask] = 0 if nodata_mask.all() else image[~nodata_mask].min(axis=0)
    mask[nodata_mask] = dataset.labels.ignore
    return Sample(sample.name, image, mask)


def open_training_dataset(config: TrainConfig, listener: Listener) -> Dataset:
    if config.data is None:
        raise InputError("There is no training data. Set data= to a directory of labeled images.", parameter="data")
    dataset = open_dataset(config.data, **config.data_options, progress=listener.counter("Opening the data"))
    for note in dataset.notes:
        listener.note(note)
    return dataset


def prepare_data(
    config: TrainConfig,
    dataset: Dataset,
    validation: Dataset | None,
    listener: Listener,
    *,
    resumed_digest: str | None = None,
) -> TrainingData:
    """Split the data, and read every file once, so that an invalid file fails before training starts.

    `resumed_digest` is the "data_digest" of the checkpoint that the run resumes from, if any.
    """
    training, validation = _select_splits(dataset, validation, config)
    if is_holdout := validation is None:
        training, validation = _hold_out_samples(training, config, listener)
    training_survey, signatures = _survey_split(training, "training", listener)
    data = TrainingData(training, None, training_survey)
    if validation is not None:
        validation_survey, validation_signatures = _survey_validation_split(validation, training, listener)
        data = TrainingData(training, validation, training_survey, validation_survey)
        copies = find_copies(signatures, validation_signatures)
        data = _exclude_copies(data, copies, listener, is_holdout=is_holdout, resumed_digest=resumed_digest)
    surveys = [data.survey] if data.validation_survey is None else [data.survey, data.validation_survey]
    for problem in dict.fromkeys(str(problem) for result in surveys for problem in result.problems):
        listener.note(problem)
    _check_image_formats(surveys)
    _check_classes(data.survey, listener)
    return data


def _exclude_copies(
    data: TrainingData,
    copies: tuple[set[int], set[int]],
    listener: Listener,
    *,
    is_holdout: bool,
    resumed_digest: str | None,
) -> TrainingData:
    """Exclude the images that both splits have. `copies` is the result of `find_copies`."""
    validation, validation_survey = data.validation, data.validation_survey
    assert validation is not None
    assert validation_survey is not None
    distinct_indices = _find_unique_samples(validation_survey, data.survey)
    unique_indices = [index for index in distinct_indices if index not in copies[1]]
    if not (copy_count := len(validation) - len(unique_indices)):
        return data
    # A checkpoint may have been validated on all but the identical images, and its best score is tied to that split.
    stored = replace(data, validation=validation.subset(distinct_indices) if distinct_indices else validation)
    if stored.compute_digests()["data_digest"] == resumed_digest and (
        unique_indices != distinct_indices or not unique_indices
    ):
        listener.note("The checkpoint's validation split has copies of training images. Restart to exclude them.")
        return stored
    if unique_indices:
        listener.note(f"Excluding {copy_count} validation images that are copies of training images.")
        return replace(data, validation=validation.subset(unique_indices))
    kept_indices = [index for index in _find_unique_samples(data.survey, validation_survey) if index not in copies[0]]
    if not (is_holdout and kept_indices):
        fix = "Set val_share=0 to train without validation" if is_holdout else "Choose another val_split="
        raise InputError(
            f"All {len(validation)} validation images are copies of training images, so their score would not "
            f"measure generalization. {fix}, or add images that are not in the training split.",
            parameter="val_share" if is_holdout else "val_split",
        )
    copy_count = len(data.training) - len(kept_indices)
    listener.note(f"Excluding {copy_count} training images that are copies of held-out images.")
    training = data.training.subset(kept_indices)
    return replace(data, training=training, survey=_survey_split(training, "training", listener)[0])


def _select_splits(dataset: Dataset, validation: Dataset | None, config: TrainConfig) -> tuple[Dataset, Dataset | None]:
    def get_split(requested: str | None, default: str) -> Dataset | None:
        return dataset.split(requested or default) if requested or default in dataset.splits else None

    if validation is None:
        validation = get_split(config.val_split, "val")
    training = get_split(config.train_split, "train")
    if training is None:
        reserved = {"test", *(validation.split_name or "" if validation else "").split("+")}
        training = dataset.subset(i for i, entry in enumerate(dataset.entries) if reserved.isdisjoint(entry.splits))
    if validation is not None:
        training_ids = {id(entry) for entry in training.entries}
        if shared_count := sum(id(entry) in training_ids for entry in validation.entries):
            if config.val_split or not config.train_split:
                raise InputError(
                    f"{shared_count} of the {len(validation)} validation images are also training images. "
                    "Choose a train_split= and a val_split= that do not overlap.",
                    parameter=("train_split", "val_split"),
                )
            validation = None  # train_split explicitly includes the default validation split.
    if not len(training):
        raise InputError(
            f"{dataset.description} has no images left for training. Set train_split=.", parameter="train_split"
        )
    return training, validation


def _hold_out_samples(dataset: Dataset, config: TrainConfig, listener: Listener) -> tuple[Dataset, Dataset | None]:
    holdout_count = min(round(config.val_share * len(dataset)), len(dataset) - 1)
    if not holdout_count:
        return dataset, None
    listener.note(f"Holding out {holdout_count} of {len(dataset)} images for validation. val_share=0 trains on all.")
    order = np.random.default_rng([config.seed, 3]).permutation(len(dataset)).tolist()
    return dataset.subset(sorted(order[holdout_count:])), dataset.subset(sorted(order[:holdout_count]))


def _survey_split(dataset: Dataset, name: str, listener: Listener) -> tuple[Survey, list[ImageSignature]]:
    signatures: dict[int, ImageSignature] = {}

    def record_signature(index: int, sample: Sample) -> None:
        signatures[index] = compute_copy_signature(sample.image, sample.mask.shape)

    result = survey(dataset, progress=listener.counter(f"Checking the {name} images"), on_sample=record_signature)
    result.check_usable()
    return result, [signatures[index] for index in result.usable_indices]


def _survey_validation_split(
    validation: Dataset, training: Dataset, listener: Listener
) -> tuple[Survey, list[ImageSignature]]:
    if validation.labels.names != training.labels.names:
        raise InputError(
            f"The validation images have the classes {validation.labels.names}, but the training images have "
            f"{training.labels.names}. Open both with the same options."
        )
    result, signatures = _survey_split(validation, "validation", listener)
    if not result.pixel_counts.any():
        raise InputError(
            "The validation images have no labeled pixels. Label them, or choose another val_split=.",
            parameter="val_split",
        )
    return result, signatures


def _find_unique_samples(candidates: Survey, reference: Survey) -> list[int]:
    """Return the indices of the images of `candidates` whose pixels equal those of no image of `reference`."""
    reference_digests = set(reference.digests)
    return [index for index, digest in enumerate(candidates.digests) if digest not in reference_digests]


def _check_image_formats(surveys: list[Survey]) -> None:
    if any(len(shape) != 2 for result in surveys for shape in result.shape_counts):
        raise InputError("The data contains volumes, but the networks are two-dimensional. Save the slices as images.")
    channel_counts = {count for result in surveys for count, _ in result.pixel_format_counts}
    if len(channel_counts) > 1 and max(channel_counts) > 4:
        raise InputError(f"The images have {sorted(channel_counts)} channels. All must have the same channels.")


def _check_classes(training_survey: Survey, listener: Listener) -> None:
    names = training_survey.labels.names
    present = [name for name, count in zip(names, training_survey.pixel_counts, strict=True) if count]
    if len(present) < 2:
        contents = f"only {present[0]!r}" if present else "none"
        raise InputError(
            f"Training needs at least two classes, but the training masks contain {contents}. "
            "`crispseg inspect` shows how the masks were read."
        )
    if absent := [name for name in names if name not in present]:
        listener.note(
            f"No training image contains these classes, so they cannot be learned: {format_class_names(absent)}"
        )
