"""A run's checkpoint: weights, optimizer state and progress in one safetensors file, which is replaced atomically."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from crispseg.segmenter.storage import copy_to_cpu
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError

CHECKPOINT_FILENAME = "checkpoint.safetensors"
FORMAT_VERSION = 1


@dataclass
class RunState:
    """The progress of a run. The field names are the keys of the checkpoint's JSON metadata."""

    identity: dict[str, Any]
    """The resume signature: the settings and input digests that must be unchanged for the run to resume."""
    steps: int
    step: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    history: list[tuple[int, float]] = field(default_factory=list)
    """The step and the score of each validation."""
    scaler: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.step >= self.steps


def write_run_state(directory: Path, state: RunState, tensors: dict[str, torch.Tensor] | None = None) -> None:
    metadata = {"format": "crispseg-checkpoint", "version": str(FORMAT_VERSION), "state": json.dumps(asdict(state))}
    with write_atomically(directory / CHECKPOINT_FILENAME) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copy_to_cpu(tensors or {}), metadata))


def write_checkpoint(directory: Path, state: RunState, objective: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Write the checkpoint. That of a finished run contains no tensors, since the last model has the weights."""
    tensors = {}
    if not state.finished:
        tensors = {f"weights/{key}": tensor for key, tensor in objective.state_dict().items()}
        names = {id(parameter): name for name, parameter in objective.named_parameters()}
        for parameter, parameter_state in optimizer.state.items():
            tensors |= {
                f"optimizer/{names[id(parameter)]}/{state_name}": tensor
                for state_name, tensor in parameter_state.items()
            }
    write_run_state(directory, state, tensors)


def read_run_state(directory: Path) -> RunState | None:
    path = directory / CHECKPOINT_FILENAME
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        version, state = int(metadata["version"]), json.loads(metadata["state"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is corrupt, or is not a crispseg checkpoint. Delete it, or choose another out=.", parameter="out"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this crispseg reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return RunState(**state)


def restore_checkpoint(directory: Path, objective: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = safetensors.torch.load_file(directory / CHECKPOINT_FILENAME)
    weights = {key.removeprefix("weights/"): tensor for key, tensor in tensors.items() if key.startswith("weights/")}
    objective.load_state_dict(weights)
    parameters = dict(objective.named_parameters())
    for key in tensors.keys() - {f"weights/{name}" for name in weights}:
        _, name, state_name = key.split("/")
        parameter, saved = parameters[name], tensors[key]
        # Fused optimizers iterate in memory order, so each moment must have its parameter's memory format.
        restored = (
            saved.to(parameter.device, copy=True) if state_name == "step" else torch.empty_like(parameter).copy_(saved)
        )
        optimizer.state[parameter][state_name] = restored
