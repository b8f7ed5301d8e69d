"""The process group of a run that torchrun or accelerate launched."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator

from crispseg.nn.devices import disable_malloc_trimming, resolve_device
from crispseg.training.config import TrainConfig


def create_accelerator(config: TrainConfig) -> Accelerator:
    # Objectives apply autocast themselves, because Accelerate fixes its precision for the lifetime of the process.
    return Accelerator(cpu=resolve_device(config.device).type == "cpu", mixed_precision="no")


@contextmanager
def open_process_group(config: TrainConfig) -> Iterator[bool]:
    """Set up a command-line process for training, and yield whether it is the main process."""
    disable_malloc_trimming()
    accelerator = create_accelerator(config)
    yield accelerator.is_main_process
    accelerator.end_training()
