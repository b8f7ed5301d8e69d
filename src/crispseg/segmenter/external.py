"""Loading of torchvision and transformers models, with their preprocessing and class names."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from PIL.Image import Resampling
from safetensors import SafetensorError

from crispseg.core.labels import LabelSet
from crispseg.io.text import read_text
from crispseg.nn import Network, create_network
from crispseg.nn.hub import DownloadError, wrap_download_errors
from crispseg.segmenter.inputs import Preprocessing
from crispseg.utils.errors import InputError

DEFAULT_MODEL = "torchvision/deeplabv3_resnet50"

_SOURCE_HINT = (
    "Pass a crispseg model directory, a directory of a transformers or torchvision model, torchvision/NAME, "
    "or OWNER/NAME on the Hugging Face hub."
)


class ExternalModel(NamedTuple):
    network: Network
    labels: LabelSet
    preprocessing: Preprocessing


def load_external_model(source: str) -> ExternalModel:
    path = Path(source)
    if (path / "config.json").is_file():
        return _load_transformers_model(source)
    if path.is_dir():
        return _load_torchvision_directory(path)
    if path.exists():
        raise InputError(f"The model {source} is a file. {_SOURCE_HINT}")
    owner, _, name = path.as_posix().partition("/")
    if owner == "torchvision":
        return _load_torchvision_model(name)
    if not is_hub_name(path):
        raise InputError(f"The model {source} does not exist. {_SOURCE_HINT}")
    try:
        return _load_transformers_model(f"{owner}/{name}")
    except DownloadError as error:
        raise DownloadError(f"There is no directory {source}, so it was looked up on the hub. {error}") from error


def is_hub_name(path: Path) -> bool:
    """Return whether `path` is OWNER/NAME. A mistyped path below a local directory must not be sent to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())) and not Path(path.parts[0]).exists()


def _create_label_set(names: Iterable[str]) -> LabelSet:
    """Create a label set from a published class list, which may have duplicate names and stray whitespace."""
    unique_names, name_counts = [], Counter[str]()
    for name in (str(name).strip().strip("_") for name in names):
        name_counts[name] += 1
        unique_names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return LabelSet(
        unique_names, background=[label for label, name in enumerate(unique_names) if name.casefold() == "background"]
    )


def _load_torchvision_model(name: str) -> ExternalModel:
    from crispseg.nn.networks.torchvision_models import get_pretrained_weights

    weights = get_pretrained_weights(name)
    labels = _create_label_set(weights.meta["categories"])
    network = create_network("torchvision", len(labels), backbone=name, pretrained=True)
    return ExternalModel(network, labels, Preprocessing(size=weights.transforms().resize_size[0]))


def _load_torchvision_directory(directory: Path) -> ExternalModel:
    """Load a state dict from NAME.safetensors, and the class names from the lines of an optional classes.txt."""
    from crispseg.nn.networks.torchvision_models import MODEL_NAMES, TorchvisionNetwork, get_pretrained_weights

    files = [path for path in sorted(directory.glob("*.safetensors")) if path.stem in MODEL_NAMES]
    if len(files) != 1:
        raise InputError(
            f"{directory} contains no model: expected segmenter.json, config.json, or exactly one file named after "
            f"a torchvision model, such as deeplabv3_resnet50.safetensors. {_SOURCE_HINT}"
        )
    path, classes_path = files[0], directory / "classes.txt"
    pretrained_weights = get_pretrained_weights(path.stem)
    names = (
        read_text(classes_path).strip().splitlines()
        if classes_path.is_file()
        else pretrained_weights.meta["categories"]
    )
    network = create_network("torchvision", len(names), backbone=path.stem)
    assert isinstance(network, TorchvisionNetwork)
    try:
        network.load_torchvision_weights(safetensors.torch.load_file(path))
    except (RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{path} is not a {path.stem} with {len(names)} classes. List its classes in {classes_path}, one on "
            f"each line. {' '.join(str(error).split())[:300]}"
        ) from error
    return ExternalModel(
        network, _create_label_set(names), Preprocessing(size=pretrained_weights.transforms().resize_size[0])
    )


def _load_transformers_model(source: str) -> ExternalModel:
    from transformers import AutoImageProcessor

    from crispseg.nn.networks.huggingface import read_config, suppress_transformers_output

    config = read_config(source)
    if Path(source).is_dir() and not any(Path(source).glob("*processor_config.json")):
        raise InputError(
            f"{source} has no preprocessor_config.json, so its image preprocessing is unknown. "
            "Save the image processor beside the model with save_pretrained."
        )
    with wrap_download_errors(source), suppress_transformers_output():
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
    names = [name for _, name in sorted((config.id2label or {}).items())]
    labels = _create_label_set(["background", *names] if len(names) == 1 else names)
    channels = getattr(config, "num_channels", 3)
    size = _get_input_size(processor)
    network = create_network(
        "transformers",
        len(labels),
        backbone=source,
        pretrained=True,
        channels=channels,
        size=list(size) if isinstance(size, tuple) else None,
        bgr=bool(processor.get("do_flip_channel_order")),
        **_get_normalization(processor, channels),
    )
    resample = "bicubic" if processor.get("resample") == Resampling.BICUBIC else "bilinear"
    return ExternalModel(network, labels, Preprocessing.model_validate({"size": size, "resample": resample}))


def _get_input_size(processor: dict[str, Any]) -> int | tuple[int, int] | None:
    """Return the processor's output size. Images are resized to it without a crop, since every pixel needs a label."""
    size = processor.get("size") if processor.get("do_resize") else None
    size = processor.get("crop_size") if processor.get("do_center_crop") else size
    if not size:
        return None
    return (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")


def _get_normalization(processor: dict[str, Any], channels: int) -> dict[str, list[float]]:
    """Return the `mean` and `std` that reproduce the processor's rescaling and normalization for values in 0..1."""
    full_scale = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else (0, 1)
    return {
        key: (np.broadcast_to(value, channels) / full_scale).tolist() for key, value in (("mean", mean), ("std", std))
    }
