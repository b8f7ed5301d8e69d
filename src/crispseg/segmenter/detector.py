"""`Detector`: preprocessing, a detector network and class matching, from an image to its `Detections`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import torch

from crispseg.core.class_matching import ClassAliases, LabelNames
from crispseg.core.detections import Detections
from crispseg.nn import Network, create_network
from crispseg.nn.devices import Precision, create_autocast, resolve_device, resolve_dtype
from crispseg.nn.networks.base import resize_bilinear
from crispseg.nn.networks.detectors.base import DetectorNetwork
from crispseg.segmenter import storage
from crispseg.segmenter.external import is_hub_name
from crispseg.segmenter.inputs import Preprocessing, as_channels_last
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, FilePath

DEFAULT_DETECTOR = "torchvision/fasterrcnn_resnet50_fpn"

_SOURCE_HINT = (
    "Pass a crispseg or transformers model directory, torchvision/NAME, or OWNER/NAME on the Hugging Face hub."
)


class Detector:
    """An object detector with its class names. `Detector.load` and `train_detector` create one.

    Parameters
    ----------
    network : Network
        For example `create_network("fpn", len(classes))`. It is moved to `device`.
    classes : sequence of str
        The name of each class id of the network.
    aliases : {class: label or None}, optional
        Maps a class to a label with a different name, such as `{"truck": "Car"}`. None drops a class.

    The other parameters are those of `Segmenter`.
    """

    def __init__(
        self,
        network: Network,
        classes: Iterable[str],
        *,
        aliases: ClassAliases | None = None,
        preprocessing: Preprocessing | None = None,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        info: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(network, DetectorNetwork):
            raise InputError(f'network must be a detector, as from create_network("fpn", ...), not {type(network)}.')
        self.network, self.classes, self.aliases = network, tuple(classes), dict(aliases or {})
        if len(self.classes) != network.spec.num_labels:
            raise InputError(f"network has {network.spec.num_labels} classes, but classes has {len(self.classes)}.")
        self.preprocessing = preprocessing or Preprocessing()
        self.device, self.precision = resolve_device(device), precision
        self.dtype = resolve_dtype(precision)
        self.info = dict(info or {})
        network.to(self.device).to(memory_format=torch.channels_last)

    @override
    def __repr__(self) -> str:
        return f"<Detector: {self.network.spec.backbone}, {len(self.classes)} classes>"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some constructor arguments changed. The network is shared."""
        names = ("network", "classes", "aliases", "preprocessing", "device", "precision", "info")
        return type(self)(**{name: getattr(self, name) for name in names} | changes)

    def detect(self, image: ArrayInput, labels: LabelNames) -> Detections:
        """Detect the objects in an (H, W[, C]) image whose classes match `labels`, and return them with label ids.

        `labels` are the classes of the segmentation. Pass `detector.classes` to get all objects.
        """
        channels = self.network.spec.channels
        image = as_channels_last(image, channels)
        pixels = self.preprocessing.to_tensor(image, channels).to(self.device)
        if self.network.training:
            self.network.eval()
        with torch.no_grad(), create_autocast(self.device, self.dtype):
            prediction = self.network.detect_objects(pixels)
        scale = np.tile(np.divide(image.shape[:2], pixels.shape[1:])[::-1], 2)
        output: dict[str, Any] = prediction | {"boxes": prediction["boxes"].numpy(force=True) * scale}
        if "masks" in prediction and len(prediction["masks"]) and (scale != 1).any():
            output["masks"] = torch.cat(
                [resize_bilinear(mask[None], image.shape[:2]) > 0.5 for mask in prediction["masks"]]
            )
        return Detections.from_torchvision(output, classes=self.classes, labels=labels, aliases=self.aliases)

    def get_settings(self) -> dict[str, Any]:
        """Return the JSON settings that a model directory stores with the weights."""
        preprocessing = self.preprocessing.model_dump(mode="json")
        return {"classes": self.classes, "aliases": self.aliases, "preprocessing": preprocessing, "info": self.info}

    @property
    def digest(self) -> str:
        """A SHA-256 hash of the weights and the settings. It is computed on each access."""
        return storage.compute_digest([self.network], self.get_settings() | {"info": None})

    def save(self, folder: FilePath) -> None:
        """Write a model directory that `load` opens without a download."""
        storage.write_model(Path(folder), {"detector": self.network}, {"detector": self.get_settings()})

    @classmethod
    def load(
        cls,
        source: FilePath = DEFAULT_DETECTOR,
        *,
        aliases: ClassAliases | None = None,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> Self:
        """Load a detector.

        Parameters
        ----------
        source : path or str
            The directory of a saved `Detector`, of a training run, of a `Segmenter` with a detector, or of a
            transformers model; "torchvision/NAME"; or "OWNER/NAME" on the Hugging Face hub.
        aliases : {class: label or None}, optional
            Added to the stored aliases.
        """
        path = Path(source).expanduser()
        if (directory := storage.find_model_directory(path)) is None:
            return cls(*_load_pretrained(path), aliases=aliases, device=device, precision=precision)
        index = storage.read_index(directory)
        if not index.get("detector"):
            raise InputError(f"{directory} contains a segmenter without a detector. Train one with the recipe fpn.")
        with storage.wrap_index_errors(directory):
            settings = index["detector"]
            return cls(
                storage.read_network(directory, index["networks"]["detector"]),
                settings["classes"],
                aliases=settings["aliases"] | dict(aliases or {}),
                preprocessing=Preprocessing(**settings["preprocessing"]),
                device=device,
                precision=precision,
                info=settings["info"],
            )


def _load_pretrained(path: Path) -> tuple[Network, list[str]]:
    owner, _, name = path.as_posix().partition("/")
    if owner == "torchvision" and not path.exists():
        from crispseg.nn.networks.detectors.torchvision_models import get_pretrained_weights

        classes = get_pretrained_weights(name).meta["categories"]
        return create_network("torchvision-detector", len(classes), backbone=name, pretrained=True), classes
    source = os.fspath(path)
    if not (path / "config.json").is_file():
        source = path.as_posix()
        if not is_hub_name(path):
            raise InputError(f"There is no detector at {path}. {_SOURCE_HINT}")
    from crispseg.nn.networks.huggingface import read_config

    config: Any = read_config(source)
    classes = [config.id2label.get(class_id, "N/A") for class_id in range(config.num_labels)]
    return create_network("transformers-detector", len(classes), backbone=source, pretrained=True), classes
