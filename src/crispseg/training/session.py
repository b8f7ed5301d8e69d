"""The setup that segmenter and detector training share."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from accelerate import Accelerator

from crispseg.data import Dataset
from crispseg.nn import Network, create_network
from crispseg.segmenter import Detector, Preprocessing, Segmenter
from crispseg.training.checkpoint import RunState, read_run_state
from crispseg.training.config import MUTABLE_ON_RESUME, TrainConfig
from crispseg.training.crops import CropLoader
from crispseg.training.data_settings import infer_preprocessing, resolve_crop_shape
from crispseg.training.listener import Listener
from crispseg.training.preparation import TrainingData, open_training_dataset, prepare_data
from crispseg.training.processes import create_accelerator
from crispseg.training.run_directory import lock_run_directory
from crispseg.utils.types import FilePath

type ConfigSource = TrainConfig | FilePath
"""A `TrainConfig`, or the path of a TOML file."""


@dataclass(frozen=True)
class TrainingSession:
    """The settings, the checked data and the processes of one run. Nested runs use a copy with another `config`."""

    config: TrainConfig
    data: TrainingData
    restart: bool
    accelerator: Accelerator
    listener: Listener

    @property
    def step_count(self) -> int:
        config = self.config
        return config.steps or math.ceil((config.epochs or 0) * len(self.data.training) / config.batch_size)

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def lock_directory(self) -> AbstractContextManager[None]:
        return lock_run_directory(self.config.out) if self.accelerator.is_main_process else nullcontext()

    def infer_preprocessing(self) -> tuple[int, Preprocessing]:
        """Return the network's channel count and preprocessing."""
        return infer_preprocessing(self.data, self.config, read_resumed_state(self.config, self.restart), self.listener)

    def create_network(self, channels: int, **options: Any) -> Network:
        """Create the seeded network of `config`. `config.network_options` override `options`."""
        config = self.config
        torch.manual_seed(config.seed)
        with self.accelerator.local_main_process_first():  # One process per machine downloads the weights.
            return create_network(
                config.network,
                len(self.data.training.labels),
                pretrained=config.pretrained and config.init is None,
                channels=channels,
                **{"backbone": config.backbone} | options | config.network_options,
            )

    def get_model_options(self) -> dict[str, Any]:
        """Return the constructor arguments that a `Segmenter` and a `Detector` take from the run."""
        # Paths are omitted: they are meaningless on another machine, and may be private.
        settings = self.config.model_dump(mode="json", exclude={*MUTABLE_ON_RESUME, "data_options"})
        info = {"training": settings, "data": self.data.training.description}
        return {"device": self.accelerator.device, "precision": self.config.precision, "info": info}

    def create_crop_loader(self, model: Segmenter | Detector) -> CropLoader:
        crop_shape = resolve_crop_shape(self.data, self.config, model.preprocessing, model.network.size_multiple)
        return CropLoader(
            self.data.training,
            self.config.replace(crop=crop_shape),
            model.preprocessing,
            model.network.spec.channels,
            self.accelerator.process_index,
            self.accelerator.num_processes,
        )

    def create_resume_signature(self, model: Segmenter | Detector) -> dict[str, Any]:
        """Return the settings and the data digests that must be unchanged for the run to resume."""
        settings = self.config.model_dump(mode="json", exclude=set(MUTABLE_ON_RESUME))
        value_range = model.preprocessing.model_dump(mode="json", include={"value_range"})
        return settings | value_range | self.data.compute_digests()


def load_config(source: ConfigSource) -> TrainConfig:
    return source if isinstance(source, TrainConfig) else TrainConfig.load(source)


def read_resumed_state(config: TrainConfig, restart: bool) -> RunState | None:
    """Return the state of the run that `config` resumes, or None if training starts at step 0."""
    state = None if restart else read_run_state(config.out)
    return state if state is not None and state.step else None


def open_session(
    config: TrainConfig,
    *,
    dataset: Dataset | None = None,
    validation: Dataset | None = None,
    restart: bool = False,
    listener: Listener | None = None,
    open_dataset: Callable[[TrainConfig, Listener], Dataset] = open_training_dataset,
) -> TrainingSession:
    """Join the process group, and open and check the data. Only the main process reports to `listener`."""
    accelerator = create_accelerator(config)
    if listener is None or not accelerator.is_main_process:
        listener = Listener()
    dataset = open_dataset(config, listener) if dataset is None else dataset
    state = read_resumed_state(config, restart)
    data = prepare_data(
        config,
        dataset,
        validation,
        listener,
        resumed_digest=None if state is None else state.identity.get("data_digest"),
    )
    return TrainingSession(config, data, restart, accelerator, listener)
