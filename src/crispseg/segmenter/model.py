"""`Segmenter`: preprocessing, networks and CRF, from an image to its label map."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crispseg.bokeh import Bokeh
from crispseg.core.arrays import is_accelerator_tensor
from crispseg.core.class_matching import match_classes
from crispseg.core.labels import LabelSet
from crispseg.core.nodata import compute_nodata_mask
from crispseg.nn.devices import Precision, create_autocast, resolve_device, resolve_dtype
from crispseg.nn.networks.base import Network, NetworkSpec
from crispseg.segmenter import storage
from crispseg.segmenter.detector import Detector
from crispseg.segmenter.external import DEFAULT_MODEL, load_external_model
from crispseg.segmenter.inputs import Preprocessing, as_channels_last, create_guide_range
from crispseg.segmenter.label_matching import match_model_labels
from crispseg.segmenter.masks import (
    check_mask_shape,
    compute_argmax_labels,
    compute_resized_labels,
    resize_in_strips,
    resize_labels,
)
from crispseg.segmenter.model_crf import ModelCRF, is_fitted_with_detections, parse_model_crf
from crispseg.segmenter.windows import compute_logit_strips
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, FilePath

if TYPE_CHECKING:  # These modules import Numba, which a model without a CRF does not need.
    from crispseg.crf.parsing import CRFSpec
    from crispseg.refinement import Refinement


class Segmenter:
    """A network with its labels, its preprocessing, and optionally bokeh and a CRF.

    Parameters
    ----------
    network : Network
        From `crispseg.nn.create_network`. It is moved to `device`.
    labels : LabelSet or sequence of str
    bokeh : Bokeh, optional
        Predict in two passes: `coarse` segments the background, and `network` gets the image with it dimmed.
    coarse : Network, optional
        The network of bokeh's first pass.
    detector : Detector, optional
        Detects the objects for the CRF's `ObjectCues` term. Its classes are matched to `labels` by name.
    crf : CRF, a preset name, a settings file or "auto", optional
        Refines the result of `predict`, guided by the undimmed image. None and "none" mean no CRF.
    preprocessing : Preprocessing, optional
    device : str, optional
        By default the GPU, if there is one.
    precision : "auto", "fp32", "bf16" or "fp16"
        "auto" is float32. The half-precision types are faster on hardware that supports them, and change some labels.
    info : dict, optional
        JSON metadata that is saved with the model. Training records its settings and its score here.

    Examples
    --------
    >>> from crispseg.nn import create_network
    >>> segmenter = Segmenter(create_network("fcn8s", 2, backbone="resnet18"), ["road", "crack"])
    >>> segmenter.predict(np.zeros((37, 53, 3), np.uint8)).shape
    (37, 53)
    """

    def __init__(
        self,
        network: Network,
        labels: LabelSet | Iterable[str],
        *,
        bokeh: Bokeh | None = None,
        coarse: Network | None = None,
        detector: Detector | None = None,
        crf: CRFSpec = None,
        preprocessing: Preprocessing | None = None,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        info: Mapping[str, Any] | None = None,
    ) -> None:
        self.network, self.coarse, self.bokeh = network, coarse, bokeh
        self.labels = labels if isinstance(labels, LabelSet) else LabelSet(labels)
        self.crf: ModelCRF = parse_model_crf(crf)
        self.preprocessing = preprocessing or Preprocessing()
        self.device, self.precision = resolve_device(device), precision
        self.dtype = resolve_dtype(precision)
        self.info = dict(info or {})
        self.detector = detector and detector.replace(device=self.device, precision=precision)
        self._check_components()
        for component in self._get_networks().values():
            component.to(self.device).to(memory_format=torch.channels_last)

    def _get_networks(self) -> dict[str, Network]:
        detector = None if self.detector is None else self.detector.network
        components = {"network": self.network, "coarse": self.coarse, "detector": detector}
        return {role: component for role, component in components.items() if component is not None}

    def _check_components(self) -> None:
        for role, component in self._get_networks().items():
            if role == "detector" and self.detector is not None:
                match_classes(self.detector.classes, self.labels, self.detector.aliases)
                continue
            if not isinstance(getattr(component, "spec", None), NetworkSpec):
                raise InputError(
                    f"{role} must come from crispseg.nn.create_network, but is a {type(component).__name__}."
                )
            if component.spec.num_labels != len(self.labels):
                raise InputError(
                    f"{role} has {component.spec.num_labels} outputs, but there are {len(self.labels)} labels."
                )
            if component.spec.channels != self.channels:
                raise InputError(f"{role} takes {component.spec.channels} channels, but network takes {self.channels}.")
        if (self.bokeh is None) != (self.coarse is None):
            raise InputError("bokeh and coarse must be set together: coarse segments the background that bokeh dims.")
        if self.bokeh and not any(0 <= label < len(self.labels) for label in self.bokeh.background_ids):
            raise InputError(f"bokeh's background_ids are {self.bokeh.background_ids}, but none of them is a class.")

    @override
    def __repr__(self) -> str:
        spec = self.network.spec
        components = {"bokeh": self.bokeh, "detector": self.detector, "CRF": self.crf}
        suffix = "".join(f", {name}" for name, component in components.items() if component is not None)
        return f"<Segmenter: {spec.name} on {spec.backbone}, {len(self.labels)} classes{suffix}>"

    @property
    def channels(self) -> int:
        """The number of image channels that the network takes."""
        return self.network.spec.channels

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some constructor arguments changed. The networks are shared.

        A CRF whose class biases were fitted with a detector suppresses the objects that are not detected. If a new
        `detector` is None or covers fewer labels, such a CRF is replaced by "auto", unless `changes` sets `crf`.
        """
        if "detector" in changes and self._requires_other_crf(changes["detector"]):
            changes = {"crf": "auto"} | changes
        names = ("network", "labels", "bokeh", "coarse", "crf", "preprocessing", "device", "precision", "info")
        return type(self)(**{name: getattr(self, name) for name in (*names, "detector")} | changes)

    def _requires_other_crf(self, detector: Detector | None) -> bool:
        if self.detector is None or not is_fitted_with_detections(self.crf):
            return False
        return not self._get_detected_labels(self.detector) <= self._get_detected_labels(detector)

    def _get_detected_labels(self, detector: Detector | None) -> set[int]:
        return set(match_classes(detector.classes, self.labels, detector.aliases).values()) if detector else set()

    def with_detector(self, detector: Detector) -> Self:
        """Return a copy that uses `detector`. An `ObjectCues` term is added to its CRF, unless it has one."""
        from crispseg.crf.auxiliary_inputs import add_object_cues

        segmenter = self.replace(detector=detector)
        crf = segmenter.crf
        return segmenter.replace(crf="auto" if crf is None or isinstance(crf, str) else add_object_cues(crf))

    def predict(self, image: ArrayInput) -> NDArray[np.integer]:
        """Predict the (H, W) class ids of an (H, W[, C]) image, refined by the CRF if there is one.

        Without a CRF, only one row of windows of a large image's logits is in memory at a time.
        """
        if self.crf is not None:
            return self.refine(image).labels.astype(self.labels.dtype, copy=False)
        pixels = as_channels_last(image, self.channels)
        return self._compute_labels(self._compute_strips(pixels), pixels.shape[:2])

    def logits(self, image: ArrayInput, *, coarse: bool = False) -> NDArray[np.float32]:
        """Compute the (L, H, W) logits before the CRF. With `coarse`, they keep the network's input size."""
        pixels = as_channels_last(image, self.channels)
        strips = self._compute_strips(pixels)
        return self._to_array(strips, None if coarse else pixels.shape[:2])

    def oracle_logits(self, image: ArrayInput, truth: NDArray[np.integer]) -> NDArray[np.float32]:
        """Compute bokeh's logits with the background of the ground truth. This leaks it, and is only an upper bound."""
        if self.bokeh is None:
            raise InputError("oracle_logits needs a model with bokeh, but this one has bokeh=None.")
        pixels = as_channels_last(image, self.channels)
        check_mask_shape(truth, pixels.shape[:2])
        return self._to_array(self._compute_strips(pixels, truth), pixels.shape[:2])

    def refine(self, image: ArrayInput, **options: Any) -> Refinement:
        """Run the network, and refine its logits with this model's CRF, or with the automatic one if it has none.

        `options` are passed to `crispseg.refine`.
        """
        return self.apply_crf(self.refine_arguments(image, on_device=True), **options)

    def apply_crf(self, arguments: Mapping[str, Any], **options: Any) -> Refinement:
        """Run the CRF step of `refine` on the result of `refine_arguments`."""
        from crispseg.crf.auxiliary_inputs import filter_model_arguments
        from crispseg.refinement import refine
        from crispseg.refinement.solve import convert_to_arrays

        arguments = {"crf": self.crf, **arguments}
        if self.detector or self.network.has_guide:
            arguments = filter_model_arguments(options.get("crf", arguments["crf"]), arguments)
        result = refine(**{**arguments, **options})
        return convert_to_arrays(result, np.min_scalar_type(len(self.labels) - 1))

    def refine_arguments(self, image: ArrayInput, *, on_device: bool = False) -> dict[str, Any]:
        """Run the networks, and return all arguments for `crispseg.refine` except `crf`.

        With `on_device`, logits that were computed on an accelerator stay there, as a tensor.
        """
        arguments = self.image_arguments(image)
        arguments.update(letterbox="stretch", check_alignment=False)  # The logits are known to span the image.
        pixels, label_count, has_guide = arguments["image"], len(self.labels), self.network.has_guide
        shape = pixels.shape[:2]
        if self.detector is not None:
            arguments["detections"] = self.detector.detect(pixels, self.labels)
        planes = _concatenate_strips(self._compute_strips(pixels, with_guide=has_guide))
        # refine upsamples smaller logits itself, which is faster.
        is_downscaled = self.preprocessing.zoom <= 1 and self.preprocessing.size is None
        logits = _resize_strips(iter([planes[:label_count]]), None if is_downscaled else shape)
        arguments["logits"] = logits if on_device and is_accelerator_tensor(logits) else logits.numpy(force=True)
        if has_guide:
            arguments["guide"] = self._to_array(iter([planes[label_count:]]), shape)
        if has_guide or self._is_jointly_trained():
            # The CRF was trained at the network's input size, so its distances are in those pixels.
            arguments["spacing"] = tuple(np.divide(planes.shape[1:], shape).tolist())
        return arguments

    def _is_jointly_trained(self) -> bool:
        training_settings = self.info.get("training")
        return isinstance(training_settings, dict) and bool(training_settings.get("joint"))

    def image_arguments(self, image: ArrayInput) -> dict[str, Any]:
        """Return the arguments of `crispseg.refine` that describe the image."""
        pixels = as_channels_last(image, self.channels)
        if any(getattr(term, "guide", None) for term in getattr(self.crf, "terms", ())):
            # A learned color projection expects the channels of training, also for a grayscale image.
            pixels = np.broadcast_to(pixels, (*pixels.shape[:2], self.channels))
        arguments: dict[str, Any] = {"image": pixels, "channel_axis": -1, "label_axis": 0}
        if pixels.dtype != np.uint8:
            arguments["value_range"] = create_guide_range(*self.preprocessing.get_value_range(pixels))
            if (nodata_mask := compute_nodata_mask(pixels, np.nan)).any():
                arguments["nodata"] = nodata_mask
        return arguments

    def _compute_strips(
        self, image: np.ndarray, truth: np.ndarray | None = None, *, with_guide: bool = False
    ) -> Iterator[Tensor]:
        """Yield strips of logits at the input size, from top to bottom. `with_guide` appends the guide's planes."""
        pixels = self.preprocessing.to_tensor(image, self.channels)
        if self.bokeh is None or self.coarse is None:
            return self._run_windows(self.network, pixels, with_guide)
        first: Iterable[Tensor] = self._run_windows(self.coarse, pixels)
        first = list(first) if self.bokeh.fusion else first
        if truth is None:
            mask = np.concatenate([compute_argmax_labels(strip, self.labels.dtype) for strip in first])
        else:
            mask = resize_labels(truth, pixels.shape[1:])
        second = self._run_windows(self.network, pixels * torch.from_numpy(self.bokeh.factors(mask)), with_guide)
        return map(_fuse_logits, first, second) if self.bokeh.fusion else second

    def _run_windows(self, network: Network, pixels: Tensor, with_guide: bool = False) -> Iterator[Tensor]:
        return compute_logit_strips(partial(self._run_network, network, with_guide), pixels, self.preprocessing.window)

    def _run_network(self, network: Network, with_guide: bool, pixels: Tensor) -> Tensor:
        if network.training:
            network.eval()
        batch = pixels[None].to(self.device, memory_format=torch.channels_last)
        with torch.no_grad(), create_autocast(self.device, self.dtype):
            return torch.cat(network.guided(batch), 1)[0] if with_guide else network(batch)[0]

    def _to_array(self, strips: Iterator[Tensor], shape: tuple[int, ...] | None) -> NDArray[np.float32]:
        return _resize_strips(strips, shape).numpy(force=True)

    def _compute_labels(self, strips: Iterator[Tensor], shape: tuple[int, ...]) -> np.ndarray:
        if self.preprocessing.compute_input_shape(shape) != shape:
            return compute_resized_labels(_concatenate_strips(strips), shape, self.labels.dtype)
        return np.concatenate([compute_argmax_labels(strip, self.labels.dtype) for strip in strips])

    def match_labels(self, labels: LabelSet) -> NDArray[np.integer]:
        """Return the id in `labels` of each of this model's classes, or `labels.ignore` for a class without a match.

        Names match regardless of case, spaces and punctuation, and through common synonyms such as person and
        pedestrian. If the classes of one side have only numbers, ids are matched.
        """
        return match_model_labels(self.labels, labels)

    def _get_settings(self) -> dict[str, Any]:
        return {
            "labels": self.labels.to_dict(),
            "preprocessing": self.preprocessing.model_dump(mode="json"),
            "bokeh": self.bokeh and self.bokeh.to_dict(),
            **({"detector": self.detector.get_settings()} if self.detector else {}),
            "crf": self.crf if self.crf is None or isinstance(self.crf, str) else self.crf.to_dict(),
        }

    @property
    def digest(self) -> str:
        """A SHA-256 hash of the weights and the settings, for cache keys. It is computed on each access."""
        return storage.compute_digest(self._get_networks().values(), self._get_settings())

    def save(self, folder: FilePath) -> None:
        """Write a model directory of JSON and safetensors files, which `load` opens without a download.

        A segmenter that is already in the directory is replaced atomically. No other file is changed.
        """
        storage.write_model(Path(folder), self._get_networks(), self._get_settings() | {"info": self.info})

    @classmethod
    def load(
        cls,
        source: FilePath | None = None,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> Self:
        """Load a model.

        Parameters
        ----------
        source : path or str, optional
            The directory of a saved `Segmenter`, of a training run, or of a transformers or torchvision model;
            "torchvision/NAME"; or "OWNER/NAME" on the Hugging Face hub. By default DeepLabV3 with VOC's classes.
        """
        source = DEFAULT_MODEL if source is None else os.fspath(Path(source).expanduser())
        directory = storage.find_model_directory(Path(source))
        if directory is None:
            network, labels, preprocessing = load_external_model(source)
            return cls(network, labels, preprocessing=preprocessing, device=device, precision=precision)
        index = storage.read_index(directory)
        if index.get("detector") and "labels" not in index:
            raise InputError(f"{directory} contains only a detector. Use it as the detector of a segmentation model.")
        with storage.wrap_index_errors(directory):
            components = {
                "labels": LabelSet.from_dict(index["labels"]),
                "preprocessing": Preprocessing(**index["preprocessing"]),
                "bokeh": index["bokeh"] and Bokeh.from_dict(index["bokeh"]),
                "crf": index["crf"],
                "info": index["info"],
            }
            for role, entry in index["networks"].items():
                is_detector = role == "detector"
                components[role] = (
                    Detector.load(directory, device=device) if is_detector else storage.read_network(directory, entry)
                )
            return cls(**components, device=device, precision=precision)

    def export_onnx(self, path: FilePath, *, force: bool = False) -> float:
        """Export the network to ONNX, verify it with onnxruntime, and return the maximum error of its logits.

        Without `force`, an existing file is replaced only if crispseg wrote it and it is unchanged.
        """
        from crispseg.segmenter.export import export_network

        if self.bokeh is not None:
            raise InputError(
                "This model predicts in two passes with bokeh, and its network alone would give wrong masks on "
                "undimmed images. Export a model without bokeh, such as `plain` in the run's directory."
            )
        return export_network(self.network, self.labels, self.preprocessing, Path(path), force=force)


def _concatenate_strips(strips: Iterator[Tensor]) -> Tensor:
    first, *others = strips
    return torch.cat([first, *others], 1) if others else first.contiguous()


def _resize_strips(strips: Iterator[Tensor], shape: tuple[int, ...] | None) -> Tensor:
    """Concatenate `strips`, and resize them to `shape` unless that is None."""
    planes = _concatenate_strips(strips)
    return (
        planes if shape is None or planes.shape[1:] == shape else _concatenate_strips(resize_in_strips(planes, shape))
    )


def _fuse_logits(first: Tensor, second: Tensor) -> Tensor:
    """Replace the logits in `second` with the logarithm of the mean probabilities of both passes, in place."""
    logits = second[: len(first)]
    torch.logaddexp(first.log_softmax(0), logits.log_softmax(0), out=logits).sub_(float(np.log(2)))
    return second
