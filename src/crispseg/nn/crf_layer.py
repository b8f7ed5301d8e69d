"""The CRF as a trainable layer: its parameters and its forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from math import log, prod
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from crispseg.backends.tensor import factory
from crispseg.backends.tensor.autograd import disable_autocast
from crispseg.backends.tensor.torch_ops import MIN_UNARY_LOGIT
from crispseg.backends.tensor.unary import resize_planes
from crispseg.backends.tensor.uploads import upload_array
from crispseg.core.arrays import check_integer, to_numeric_array
from crispseg.core.auxiliary_inputs import attach_auxiliary_inputs, flatten_guide
from crispseg.core.detections import Detections
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.core.limits import MAX_LABELS, MAX_SCORES, check_limit
from crispseg.core.value_range import ValueRange
from crispseg.crf.auxiliary_inputs import check_auxiliary_inputs_used
from crispseg.crf.mean_field import compute_mean_field_logits
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_fixed_crf
from crispseg.crf.terms.base import TermContext
from crispseg.nn.crf_parameters import TermParameters, broadcast_to_labels, compute_shortest_exp, to_float_lists
from crispseg.nn.layer_images import ImageGroup, prepare_host_images, prepare_image_groups
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape

_MAX_GROUP_PIXELS = 1 << 25
"""A larger batch is solved in parts, so that the lattice's indices fit 32 bits."""


class CRFLayer(nn.Module):
    """Mean-field inference with gradients to the logits, the terms' weights and their label compatibilities.

    It runs on the Numba kernels on the CPU, on Triton kernels on CUDA, and on torch operations on other devices.

    Parameters
    ----------
    crf : CRF, the name of a preset, or the path of a settings file
        The terms, and the initial weights, temperature and bias. Sigmas and sizes are not trained.
    num_labels : int
        At least 2.
    learn_compatibility : bool
        Whether pairwise terms learn a cost for each pair of labels. It starts from the term's own, or from `1 - I`.
    spacing, value_range, exact
        As for `refine`.

    Examples
    --------
    >>> layer = CRFLayer("short-range", num_labels=3)
    >>> layer(torch.rand(2, 3, 24, 32), torch.randn(2, 3, 6, 8)).shape
    torch.Size([2, 3, 24, 32])
    >>> layer.to_crf() == CRF.preset("short-range")
    True
    """

    def __init__(
        self,
        crf: CRFSpec,
        num_labels: int,
        *,
        learn_compatibility: bool = True,
        spacing: Sequence[float] | None = None,
        value_range: Sequence[float] | ValueRange | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__()
        self._start = parse_fixed_crf(crf)
        self.num_labels = check_integer(num_labels, "num_labels", 2)
        check_limit(self.num_labels, MAX_LABELS, "labels", "Merge some classes.")
        self.spacing, self.value_range, self.exact = spacing, value_range, exact
        self.iterations, self._ids = self._start.iterations, np.arange(num_labels)
        term_parameters = [TermParameters(term, num_labels, learn_compatibility) for term in self._start.terms]
        self.terms: Any = nn.ModuleList(term_parameters)
        self.log_temperature = nn.Parameter(torch.tensor(log(self._start.temperature)))
        self.bias = nn.Parameter(broadcast_to_labels(self._start.bias or 0.0, self.num_labels, "bias"))

    def to_crf(self) -> CRF:
        """Return the current settings, with which `refine` reproduces this layer's results without torch."""
        terms = [parameters.to_term() for parameters in self.terms]
        bias = to_float_lists(self.bias) if self.bias.any() else None
        return CRF(tuple(terms), self.iterations, compute_shortest_exp(self.log_temperature), bias)

    @override
    def extra_repr(self) -> str:
        return f"num_labels={self.num_labels}, iterations={self.iterations}"

    # The kernels and the lattice's data-dependent size cannot be traced.
    @torch.compiler.disable
    @override
    def forward(
        self,
        image: Tensor,
        logits: Tensor,
        detections: Sequence[Detections | None] | None = None,
        *,
        segments: ArrayInput | None = None,
        nodata: ArrayInput | None = None,
        guide: Tensor | None = None,
    ) -> Tensor:
        """Refine a batch. Each image's result is independent of the other images.

        Parameters
        ----------
        image : (B, C, H, W) or (B, C, D, H, W) tensor
            Scaled as by `refine`: pass it before any normalization, or set `value_range`. It receives no gradient.
        logits : (B, L, h, w) or (B, L, d, h, w) tensor
            They are resized to the image. Their device is the one that the layer runs on.
        detections : one Detections, or None, for each image
        segments : (B, H, W) ints, optional
            Regions for `Superpixels`. Pass them to avoid recomputing SLIC in each epoch.
        nodata : (B, H, W) bools or one value, optional
            Padding and other pixels that must neither send nor receive messages.
        guide : (B, K, H, W) tensor, optional
            Features that `Contrast` and `Affinity` compare instead of colors. They receive a gradient.

        Returns
        -------
        (B, L, H, W) log-probabilities
            In float32, or in float64 if the logits are.
        """
        auxiliary_inputs: dict[str, Any] = {"detections": detections, "segments": segments, "guide": guide}
        if getattr(nodata, "ndim", 0):
            auxiliary_inputs["nodata"] = nodata
        self._check_inputs(image, logits, auxiliary_inputs)
        shape, dtype = tuple(image.shape[2:]), torch.promote_types(logits.dtype, torch.float32)
        if not len(image):
            return logits.new_empty((0, self.num_labels, *shape), dtype=dtype)
        with disable_autocast(logits.device):
            logits = _shrink_logits(logits.to(dtype), shape)
            groups = self._prepare_groups(image, logits, nodata, detections, segments, guide)
            # Unlike indexing, `split` has a backward pass that does not grow with the number of groups.
            order = [index for group in groups for index in group.indices]
            is_ordered = order == sorted(order)
            logits = logits if is_ordered else logits.index_select(0, upload_array(order, logits.device))
            parts = logits.split([len(group.indices) for group in groups]) if len(groups) > 1 else [logits]
            results = self._solve_groups(groups, parts)
            output = results[0] if len(results) == 1 else torch.cat(results)
            return output if is_ordered else output.index_select(0, upload_array(np.argsort(order), logits.device))

    def _prepare_groups(
        self, image: Tensor, logits: Tensor, nodata: Any, detections: Any, segments: Any, guide: Tensor | None
    ) -> list[ImageGroup]:
        """Validate the images, and divide them into the groups that are solved as one problem."""
        shape = tuple(image.shape[2:])
        guides: Any = None if guide is None else [flatten_guide(features, shape) for features in guide]
        is_batched = factory.can_batch(logits.device, logits.dtype) and all(
            term.can_batch for term in self._start.terms
        )
        if is_batched and detections is None and segments is None:
            max_count = max(1, _MAX_GROUP_PIXELS // prod(shape))
            groups = []
            for start in range(0, len(image), max_count):
                window = slice(start, start + max_count)
                part = image[window], nodata[window] if getattr(nodata, "ndim", 0) else nodata
                for indices, guide_image in prepare_image_groups(*part, self.spacing, self.value_range, logits.device):
                    groups.append(ImageGroup([start + index for index in indices], guide_image))
        else:
            groups = []
            segments = to_numeric_array(segments, "segments") if isinstance(segments, Tensor) else segments
            for index, guide_image in enumerate(prepare_host_images(image, nodata, self.spacing, self.value_range)):
                batches = {"detections": detections, "segments": segments}
                entries = {name: batch[index] for name, batch in batches.items() if batch is not None}
                groups.append(ImageGroup([index], attach_auxiliary_inputs(guide_image, **entries)))
        for number, (indices, guide_image) in enumerate(groups):
            if guides is not None:
                guide_image = replace(
                    guide_image, guide=torch.cat([torch.as_tensor(guides[index]) for index in indices])
                )
                groups[number] = ImageGroup(indices, guide_image)
            check_auxiliary_inputs_used(guide_image, self._start)
        return groups

    def _solve_groups(self, groups: Sequence[ImageGroup], group_logits: Sequence[Tensor]) -> list[Tensor]:
        learned = [parameters.get_values() for parameters in self.terms]
        bias: Tensor = self.bias
        if torch.is_grad_enabled():
            # A term may be unused in a batch, but DistributedDataParallel expects a gradient for every parameter.
            bias = bias + 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        results = []
        for (_, guide_image), logits in zip(groups, group_logits, strict=True):
            backend = factory.create_torch_backend(
                guide_image.shape,
                self.num_labels,
                logits.device,
                batch_size=len(logits),
                dtype=logits.dtype,
                thread_count=torch.get_num_threads(),
            )
            unary = backend.create_unary(logits, (-self.log_temperature).exp(), bias)
            context = TermContext(guide_image, backend, self._ids, self._ids, self.exact)
            factors = [
                term.create_factor(context._replace(learned=values))
                for term, values in zip(self._start.terms, learned, strict=True)
            ]
            refined_logits = compute_mean_field_logits(unary, factors, self.iterations, backend)
            results.append(backend.compute_log_probabilities(refined_logits))
        return results

    def _check_inputs(self, image: Tensor, logits: Tensor, auxiliary_inputs: dict[str, Any]) -> None:
        for name, value in (("image", image), ("logits", logits)):
            if not isinstance(value, Tensor):
                raise InputError(
                    f"{name}= must be a tensor, but it is a {type(value).__name__}. For arrays, use refine.",
                    parameter=name,
                )
        shapes = f"image= has shape {tuple(image.shape)} and logits= has shape {tuple(logits.shape)}"
        parameter_names = ("image", "logits")
        if image.ndim not in (4, 5) or logits.ndim != image.ndim or len(image) != len(logits):
            raise InputError(
                f"Expected (B, C, H, W) and (B, L, h, w), or both with a depth axis, but {shapes}.",
                parameter=parameter_names,
            )
        if logits.shape[1] != self.num_labels:
            hint = " For a sigmoid, pass torch.cat([0 * logits, logits], 1)." if logits.shape[1] == 1 else ""
            raise InputError(
                f"Expected {self.num_labels} labels on axis 1, but {shapes}.{hint}", parameter=parameter_names
            )
        if 0 in (*image.shape[1:], *logits.shape[2:]):
            raise InputError(f"Expected no empty axis after the batch axis, but {shapes}.", parameter=parameter_names)
        if logits.shape[-1] > image.shape[-1] and image.shape[-1] <= max(MAX_PHOTO_CHANNELS, image.shape[1]):
            raise InputError(
                f"The image's last axis looks like its channels, but channels belong on axis 1: {shapes}. Permute the "
                "image, or resize the logits to it with torch.nn.functional.interpolate.",
                parameter=parameter_names,
            )
        check_limit(image.shape[2:].numel() * self.num_labels, MAX_SCORES, "pixels times labels", "Train on crops.")
        for name, batch in auxiliary_inputs.items():
            is_batch = isinstance(batch, list | tuple | Tensor | np.ndarray) and len(batch) == len(image)
            if batch is not None and not is_batch:
                raise InputError(
                    f"{name}= must be a list or a tensor with one entry for each of the {len(image)} images.",
                    parameter=name,
                )
        if self.bias.device != logits.device:
            raise InputError(
                f"logits= is on {logits.device}, but the layer is on {self.bias.device}. Call layer.to(logits.device).",
                parameter="logits",
            )


def _shrink_logits(logits: Tensor, shape: Shape) -> Tensor:
    """Resize `logits` linearly along the axes on which they are larger than the image, as `refine` does."""
    size = tuple(map(min, logits.shape[2:], shape))
    return logits if size == logits.shape[2:] else resize_planes(logits, size, MIN_UNARY_LOGIT)
