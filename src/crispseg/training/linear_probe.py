"""Training of dinov2-linear: the backbone runs once per image, and the steps sample its cached features."""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.nn.devices import create_autocast, resolve_training_dtype
from crispseg.nn.networks.linear_probe import CELLS_PER_SIDE, LinearProbe
from crispseg.segmenter import Segmenter
from crispseg.training.config import TrainConfig
from crispseg.training.crops import PADDING, CropBatch, prepare_mask
from crispseg.training.job import SegmenterJob
from crispseg.training.losses import LOSSES
from crispseg.training.objectives import apply_bokeh
from crispseg.training.preparation import read_sample
from crispseg.training.session import TrainingSession

MAX_FEATURE_VALUES = 400_000_000
"""The number of float16 feature values that each process caches. Above it, each image's patches are subsampled."""

PATCHES_PER_IMAGE = 512
"""A batch has `batch_size` times this many patches."""

_LABELS_PER_SIDE = 2 * CELLS_PER_SIDE


def create_linear_probe_job(session: TrainingSession, segmenter: Segmenter) -> SegmenterJob:
    objective, loader = PatchObjective(segmenter, session.config), PatchLoader(session, segmenter)
    # A validation runs the backbone, which costs more than all the steps.
    return SegmenterJob(session, segmenter, objective, loader.load_batch, validation_count=1, uses_workers=False)


class PatchLoader:
    """Samples the (N, D) features of random patches, with a square grid of `_LABELS_PER_SIDE` labels for each."""

    def __init__(self, session: TrainingSession, segmenter: Segmenter) -> None:
        dataset, config, listener = session.data.training, session.config, session.listener
        rank, process_count = session.accelerator.process_index, session.accelerator.num_processes
        self.config, self.rank = config, rank
        self.size = config.batch_size * PATCHES_PER_IMAGE // process_count
        indices = range(rank % len(dataset), len(dataset), process_count)
        flips = (False, True) if config.flip else (False,)
        all_features, all_labels = [], []
        for done_count, index in enumerate(indices, 1):
            sample = read_sample(dataset, index)
            pixels = segmenter.preprocessing.to_tensor(sample.image, segmenter.channels)
            mask = torch.from_numpy(prepare_mask(sample.mask, dataset.labels.ignore, pixels.shape[1:]))
            views = [(pixels.flip(-1), mask.flip(-1)) if flip else (pixels, mask) for flip in flips]
            window_patches = [patches for view in views for patches in _extract_patches(*view, segmenter, config)]
            features, labels = (torch.cat(tensors) for tensors in zip(*window_patches, strict=True))
            order = np.random.default_rng([config.seed, 4, index]).permutation(len(features))
            selected = order[: max(1, MAX_FEATURE_VALUES // (features.shape[1] * len(indices)))]
            all_features.append(features[selected])
            all_labels.append(labels[selected])
            listener.advance("Computing features", done_count, len(indices))
        self.features, self.labels = torch.cat(all_features), torch.cat(all_labels)

    def load_batch(self, step: int) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng([self.config.seed, 5, step, self.rank])
        indices = torch.from_numpy(rng.integers(max(1, len(self.features)), size=self.size))
        return self.features.index_select(0, indices), self.labels.index_select(0, indices).long()


@torch.no_grad()
def _extract_patches(
    pixels: Tensor, mask: Tensor, segmenter: Segmenter, config: TrainConfig
) -> list[tuple[Tensor, Tensor]]:
    """Extract the features and labels of the labeled patches in each window of an image."""
    network = segmenter.network
    assert isinstance(network, LinearProbe)
    patch_size, window = network.size_multiple, segmenter.preprocessing.window
    offsets = ((torch.arange(_LABELS_PER_SIDE) + 0.5) * patch_size / _LABELS_PER_SIDE).long()
    batch = CropBatch(pixels[None], mask[None].long(), torch.tensor([math.hypot(*mask.shape)]), torch.empty(0))
    autocast = create_autocast(segmenter.device, resolve_training_dtype(segmenter.precision, segmenter.device))
    with autocast:
        images = apply_bokeh(CropBatch(*(tensor.to(segmenter.device) for tensor in batch)), segmenter, config)
    row_count, column_count = (math.ceil(length / window) for length in mask.shape)
    window_patches = []
    for strip, mask_strip in zip(images.tensor_split(row_count, 2), mask.tensor_split(row_count, 0), strict=True):
        for tile, labels in zip(
            strip.tensor_split(column_count, 3), mask_strip.tensor_split(column_count, 1), strict=True
        ):
            with autocast:
                features = network.extract_features(network.normalize_and_pad(tile))
            features = features.flatten(0, 2).to("cpu", torch.float16)
            labels = F.pad(labels, (0, -labels.shape[1] % patch_size, 0, -labels.shape[0] % patch_size), value=PADDING)
            labels = labels.unfold(0, patch_size, patch_size).unfold(1, patch_size, patch_size).flatten(0, 1)
            labels = labels[:, offsets][:, :, offsets]
            is_labeled = (labels >= 0).flatten(1).any(1)
            window_patches.append((features[is_labeled], labels[is_labeled]))
    return window_patches


class PatchObjective(nn.Module):
    """The loss of the linear head on cached features."""

    def __init__(self, segmenter: Segmenter, config: TrainConfig) -> None:
        super().__init__()
        assert isinstance(segmenter.network, LinearProbe)
        self.head, self.compute_cell_logits = segmenter.network.head, segmenter.network.compute_cell_logits
        self.device, self.loss = segmenter.device, LOSSES[config.loss]
        self.dtype = resolve_training_dtype(segmenter.precision, segmenter.device)

    @override
    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        features, labels = batch
        with create_autocast(self.device, self.dtype):
            cells = self.compute_cell_logits(features)
        logits = F.interpolate(cells, size=(_LABELS_PER_SIDE, _LABELS_PER_SIDE), mode="nearest")
        # The patches are stacked into one image, since the losses are fastest on long rows of pixels.
        return self.loss(logits.transpose(0, 1).flatten(1, 2)[None], labels.flatten(0, 1)[None])
