"""The model directory: an index, `segmenter.json`, and one safetensors file for each network that it lists.

Weight files are named by their content hash and the index is replaced last, so a save is atomic.
"""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from crispseg.nn.factory import rebuild_network
from crispseg.nn.networks.base import Network, NetworkSpec
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import CrispsegError, InputError

INDEX_FILENAME = "segmenter.json"
FORMAT = "crispseg-segmenter"
FORMAT_VERSION = 1
ROLES = ("network", "coarse", "detector")
"""The networks that a directory may contain, by their parameter name in `Segmenter`."""


def find_model_directory(directory: Path) -> Path | None:
    """Return `directory` if it is a model, else its best or last model if it is a training run, else None."""
    directory = directory.parent if directory.name == INDEX_FILENAME else directory
    return next(
        (path for path in (directory, directory / "best", directory / "last") if (path / INDEX_FILENAME).is_file()),
        None,
    )


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies that share no memory, as safetensors requires."""
    return {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }


def compute_digest(networks: Iterable[Network], settings: Mapping[str, Any]) -> str:
    hasher = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for network in networks:
        hasher.update(json.dumps([network.spec.name, network.spec.num_labels]).encode())
        for tensor in network.state_dict().values():
            hasher.update(tensor.contiguous().numpy(force=True).tobytes())
    return hasher.hexdigest()


def write_model(directory: Path, networks: Mapping[str, Network], settings: Mapping[str, Any]) -> None:
    """Write a model, replacing one of the same kind. If writing fails, the directory's files are unchanged."""
    _check_replaceable(directory, networks)
    entries, new_paths = {}, []
    try:
        for role, network in networks.items():
            data = safetensors.torch.save(copy_to_cpu(network.get_stored_weights()))
            path = directory / f"{role}-{hashlib.sha256(data).hexdigest()[:12]}.safetensors"
            new_paths += [] if path.exists() else [path]
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
            entries[role] = {"spec": network.spec.model_dump(mode="json"), "weights": path.name}
        index = {"format": FORMAT, "version": FORMAT_VERSION, "networks": entries, **settings}
        with write_atomically(directory / INDEX_FILENAME) as temporary_path:
            temporary_path.write_text(json.dumps(index, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    except Exception:
        for path in new_paths:
            path.unlink(missing_ok=True)
        raise
    _delete_weights(directory, retained_names={entry["weights"] for entry in entries.values()})


def _check_replaceable(directory: Path, networks: Mapping[str, Network]) -> None:
    if directory.is_file():
        raise InputError(f"A model is saved as a directory, but {directory} is a file. Choose another path.")
    if not (directory / INDEX_FILENAME).exists():
        return
    try:
        stored_roles = read_index(directory).get("networks", ())
    except InputError as error:
        raise InputError(f"{error} Saving would replace it, so choose another directory.") from error
    stored_kind, new_kind = ("segmenter" if "network" in roles else "detector" for roles in (stored_roles, networks))
    if stored_kind != new_kind:
        raise InputError(
            f"{directory} contains a {stored_kind}, which the {new_kind} would replace. Choose another directory."
        )


def delete_model(directory: Path) -> None:
    """Delete only the files that `write_model` wrote."""
    (directory / INDEX_FILENAME).unlink(missing_ok=True)
    _delete_weights(directory, retained_names=())


def _delete_weights(directory: Path, retained_names: Container[object]) -> None:
    for role in ROLES:
        for path in directory.glob(f"{role}-{'[0-9a-f]' * 12}.safetensors"):
            if path.name not in retained_names:
                path.unlink()


def read_index(directory: Path) -> dict[str, Any]:
    path = directory / INDEX_FILENAME
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(index, dict) or index.get("format") != FORMAT or not isinstance(index.get("version"), int):
        raise InputError(f'{path} does not describe a crispseg model: it needs "format": "{FORMAT}" and a version.')
    if index["version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {index['version']}, but this crispseg reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return index


@contextmanager
def wrap_index_errors(directory: Path) -> Iterator[None]:
    """Convert the errors that a malformed index causes to an `InputError` that names the file."""
    try:
        yield
    except CrispsegError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{directory / INDEX_FILENAME} has a missing or invalid entry ({error!r}). "
            "Revert any manual edits, or upgrade crispseg if a newer version wrote it."
        ) from error


def read_network(directory: Path, entry: Mapping[str, Any]) -> Network:
    network = rebuild_network(NetworkSpec(**entry["spec"]))
    path = directory / Path(entry["weights"]).name
    if not path.is_file():
        raise InputError(f"The weights {path} are missing. Copy the entire model directory.")
    try:
        network.load_stored_weights(safetensors.torch.load_file(path))
    except SafetensorError as error:
        raise InputError(f"The weights {path} are corrupt ({error}). Copy the model directory again.") from error
    except RuntimeError as error:
        raise InputError(
            f"The weights {path} do not fit the network in {INDEX_FILENAME}: {str(error)[:400]}"
        ) from error
    return network
