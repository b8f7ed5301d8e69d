"""Training of a `Segmenter`, from its settings to the saved model."""

from functools import partial

import torch

from crispseg.data import Dataset
from crispseg.nn import Network
from crispseg.segmenter import Segmenter
from crispseg.segmenter.model_crf import parse_model_crf
from crispseg.training.config import DETECTOR, LINEAR_PROBE
from crispseg.training.data_settings import create_bokeh, resolve_flip
from crispseg.training.fcn_settings import limit_backbone_lr, resolve_fcn_architecture, serialize_fcn_architecture
from crispseg.training.job import SegmenterJob
from crispseg.training.listener import Listener
from crispseg.training.loop import start_or_resume_run
from crispseg.training.objectives import CropObjective
from crispseg.training.run_directory import FIRST_PASS_DIRECTORY, check_source_models
from crispseg.training.session import ConfigSource, TrainingSession, load_config, open_session
from crispseg.training.transfer import inherit_network, transfer_weights
from crispseg.utils.errors import InputError

_NO_BOKEH = {"bokeh": None, "coarse": None, "shrink": False, "fusion": False, "background_rate": None}


def train(
    config: ConfigSource,
    *,
    dataset: Dataset | None = None,
    validation: Dataset | None = None,
    restart: bool = False,
    listener: Listener | None = None,
) -> Segmenter:
    """Train a segmentation model, or resume the run in `config.out`.

    Parameters
    ----------
    config : TrainConfig, or the path of a TOML file
    dataset : Dataset, optional
        The training data, instead of `config.data`.
    validation : Dataset, optional
        The validation data, instead of a split of the training data.
    restart : bool
        Delete the run in `config.out`, and start from step 0.
    listener : Listener, optional
        Receives progress updates and messages.

    Returns
    -------
    Segmenter
        The model with the highest validation mean IoU or, without validation images, that of the last step.
    """
    config = load_config(config)
    return run_segmenter_training(
        open_session(config, dataset=dataset, validation=validation, restart=restart, listener=listener)
    )


@torch.random.fork_rng(devices=[])
def run_segmenter_training(session: TrainingSession) -> Segmenter:
    config = session.config
    if config.network == DETECTOR:
        raise InputError(f"{DETECTOR} is a detector, which predicts no masks. Train it with crispseg.train_detector.")
    check_source_models(config.out, config.init, config.coarse, config.detector)
    init = Segmenter.load(config.init, device="cpu") if config.init else None
    config = inherit_network(config, init.network.spec) if init else config
    config = resolve_flip(session.data, config, session.listener)
    session = session.replace(config=config)
    segmenter = _create_segmenter(session, init)
    session = session.replace(config=limit_backbone_lr(config, segmenter.network))
    segmenter.info = session.get_model_options()["info"]
    resume_signature = session.create_resume_signature(segmenter) | {"init_digest": init and init.digest}
    resume_signature |= serialize_fcn_architecture(segmenter.network)

    with session.lock_directory():
        if bokeh := create_bokeh(session.data, config, session.listener):
            first_pass = _load_or_train_first_pass(session)
            resume_signature["coarse_digest"] = first_pass.digest
            segmenter = segmenter.replace(
                bokeh=bokeh, coarse=first_pass.network, preprocessing=first_pass.preprocessing
            )
        if config.joint or config.detector or segmenter.crf not in (None, "auto"):
            # These modules import Numba, which a run without a CRF does not need.
            from crispseg.training.joint import attach_detector
            from crispseg.training.layer_settings import serialize_layer

            resume_signature |= serialize_layer(segmenter) if config.joint else {}
            segmenter = attach_detector(session, segmenter, init)
            resume_signature["detector_digest"] = segmenter.detector and segmenter.detector.digest
        start_or_resume_run(session, partial(_create_job, session, segmenter), resume_signature)
    return Segmenter.load(config.out, device=session.accelerator.device)


def _load_or_train_first_pass(session: TrainingSession) -> Segmenter:
    config, names = session.config, session.data.training.labels.names
    if config.coarse is None:
        directory = config.out / FIRST_PASS_DIRECTORY
        session.listener.note(f"Training bokeh's first pass in {directory}.")
        return run_segmenter_training(session.replace(config=config.replace(**_NO_BOKEH, out=directory)))
    first_pass = Segmenter.load(config.coarse, device=session.accelerator.device)
    if first_pass.bokeh is not None:
        raise InputError(
            f"coarse={config.coarse} uses bokeh itself. Use a model that was trained on undimmed images.",
            parameter="coarse",
        )
    if first_pass.labels.names != names:
        raise InputError(
            f"coarse={config.coarse} has the classes {first_pass.labels.names}, but the data has {names}. "
            "Train it on the same classes, or omit it.",
            parameter="coarse",
        )
    return first_pass


def _create_segmenter(session: TrainingSession, init: Segmenter | None) -> Segmenter:
    config, labels = session.config, session.data.training.labels
    crf = parse_model_crf(config.crf)
    channels, preprocessing = session.infer_preprocessing()
    if init is not None and init.preprocessing.size and config.network == init.network.spec.name:
        resize_settings = init.preprocessing.model_dump(include={"size", "resample", "max_side"})
        preprocessing = preprocessing.model_copy(update=resize_settings)
    options = resolve_fcn_architecture(session, init)
    if config.joint:
        from crispseg.training.layer_settings import get_guide_options, get_initial_crf

        crf = crf or get_initial_crf(session, init, channels)
        options |= get_guide_options(config, init, crf)
    network = session.create_network(channels, **options)
    _check_batch_size(session, network)
    if init is not None:
        copied_fraction = transfer_weights(init, network, labels)
        session.listener.note(f"{copied_fraction:.1%} of the weights are initialized from {config.init}.")
    return Segmenter(network, labels, crf=crf, preprocessing=preprocessing, **session.get_model_options())


def _check_batch_size(session: TrainingSession, network: Network) -> None:
    config, process_count = session.config, session.accelerator.num_processes
    # Batch normalization needs two values per channel, and a 32-pixel crop has one at stride 32.
    min_batch_size = max(network.min_batch_size, 2 if max(config.crop) <= 32 else 1) * process_count
    if config.batch_size % process_count or config.batch_size < min_batch_size:
        divisibility = f", and a multiple of the {process_count} processes" if process_count > 1 else ""
        raise InputError(
            f"batch_size={config.batch_size} must be at least {min_batch_size} for {config.network}{divisibility}.",
            parameter="batch_size",
        )


def _create_job(session: TrainingSession, segmenter: Segmenter) -> SegmenterJob:
    if session.config.network == LINEAR_PROBE:
        from crispseg.training.linear_probe import create_linear_probe_job

        return create_linear_probe_job(session, segmenter)
    if session.config.joint:
        from crispseg.training.joint import create_joint_job

        return create_joint_job(session, segmenter)
    objective = CropObjective(segmenter, session.config)
    return SegmenterJob(session, segmenter, objective, session.create_crop_loader(segmenter).load_batch)
