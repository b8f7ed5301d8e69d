"""Time the dense CRF, `CRFLayer` and the default on a GPU, with the lattice build: `python -m benchmarks.gpu`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from skimage import data, transform
from torch import Tensor
from torch.nn.functional import interpolate, nll_loss
from torch.utils.benchmark import Timer

from crispseg import CRF, Refiner, refine_batch
from crispseg.backends.tensor import factory, triton_ops
from crispseg.nn import CRFLayer

LABEL_COUNT, NETWORK_STRIDE = 21, 14
PRESET = "pydensecrf"
"""Smoothness and appearance kernels, both on the lattice, for 5 iterations."""


class Row(NamedTuple):
    name: str
    image_count: int
    job: Callable[[], Any]
    target_ms: float | None = None
    """The goal per image on an H100, for 512x512 pixels."""


def create_inputs(size: int, image_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return shifted copies of a photo, and blurred logits of color clusters, 7 of which are present in each."""
    photo = torch.tensor(transform.resize(data.astronaut(), (size, size), preserve_range=True)).permute(2, 0, 1).float()
    images = torch.stack([photo.roll((17 * index, 29 * index), (1, 2)) for index in range(image_count)])
    cells = interpolate(images, (-(-size // NETWORK_STRIDE),) * 2, mode="area")
    rng = np.random.default_rng(0)
    centers = torch.tensor(rng.permutation(np.unique(photo.flatten(1).T.numpy(), axis=0))[:LABEL_COUNT])
    is_absent = torch.tensor(np.array([rng.permutation(LABEL_COUNT) >= 7 for _ in images]))
    logits = -(cells[:, None] - centers[..., None, None]).norm(dim=2) / 12 - 30 * is_absent[..., None, None]
    logits -= logits.mean(1, keepdim=True)
    return images.byte().to(device), interpolate(logits, (size, size), mode="bilinear").to(device)


def run_training_step(layer: CRFLayer, images: Tensor, logits: Tensor, truth: Tensor) -> None:
    nll_loss(layer(images, logits.detach().requires_grad_()), truth).backward()


def create_graph_job(job: Callable[[], Any]) -> Callable[[], None]:
    """Return a function that replays `job` as a CUDA graph, which its first call captures."""

    @cache
    def capture_graph() -> torch.cuda.CUDAGraph:
        job()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            job()
        return graph

    return lambda: capture_graph().replay()


def list_rows(images: Tensor, logits: Tensor) -> Iterator[Row]:
    count, potts_layer = len(images), CRFLayer(PRESET, LABEL_COUNT, learn_compatibility=False).to(images.device)
    for image_count, name, target_ms in ((1, "one image", 2.0), (count, f"batch of {count}", 0.7)):
        job = partial(torch.no_grad()(potts_layer), images[:image_count], logits[:image_count])
        yield Row(f"Dense CRF, {name}", image_count, job, target_ms)
        if images.is_cuda:
            yield Row(f"Dense CRF, {name}, CUDA graph", image_count, create_graph_job(job), target_ms)
    layer = CRFLayer(PRESET, LABEL_COUNT).to(images.device)
    job = partial(run_training_step, layer, images, logits, logits.argmax(1))
    yield Row(f"CRFLayer forward and backward, batch of {count}", count, job, 3.0)
    job = partial(refine_batch, images, logits=logits)
    yield Row(f"refine_batch, dense CRF, batch of {count}", count, partial(job, crf=PRESET))
    yield Row(f"refine_batch, the default, batch of {count}", count, job, 2.0)
    pinned = CRF([Refiner(boundary_error=4, margin=3)])
    yield Row(
        f"refine_batch, the default's refiner with fixed settings, batch of {count}", count, partial(job, crf=pinned)
    )
    yield Row(
        f"refine_batch, the default on hard labels, batch of {count}",
        count,
        partial(refine_batch, images, labels=logits.argmax(1)),
    )


def measure_milliseconds(row: Row, min_seconds: float = 0.5) -> float:
    """Return the median wall time per image. `Timer` synchronizes the device."""
    row.job()  # Compiles the kernels.
    return (
        Timer("job()", globals={"job": row.job}).blocked_autorange(min_run_time=min_seconds).median
        * 1e3
        / row.image_count
    )


def print_profile(row: Row) -> None:
    with torch.profiler.profile() as profiler:
        row.job()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    total_us = sum(event.device_time_total for event in kernels) / row.image_count
    print(
        f"    {sum(event.count for event in kernels)} launches and transfers, {total_us:.0f} us per image on the device"
    )
    for event in sorted(kernels, key=lambda event: -event.device_time_total)[:14]:
        print(f"    {event.device_time_total / row.image_count:8.1f} us  {event.count:4d}x  {event.key[:150]}")


def print_block_size_search(row: Row) -> None:
    for warp_count, run_length in product((2, 4, 8), (8, 32, 64)):
        with mock.patch.multiple(triton_ops, STEP_WARP_COUNT=warp_count, RUN_LENGTH=run_length):
            print(f"    STEP_WARP_COUNT={warp_count}, RUN_LENGTH={run_length}: {measure_milliseconds(row, 0.1):.3f} ms")


@torch.no_grad()
def measure_agreement(images: Tensor, logits: Tensor) -> float:
    """Return the fraction of labels that equal those of the torch operations in float64."""
    layer = CRFLayer(PRESET, LABEL_COUNT).to(images.device)
    return (layer(images, logits).argmax(1) == layer(images, logits.double()).argmax(1)).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rows", default="", help="time only the rows whose name contains this text")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of each row")
    parser.add_argument("--search", action="store_true", help="time each row with other block sizes of the fused step")
    options = parser.parse_args()
    device = options.device
    if (device.type == "cuda" or options.profile) and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    images, logits = create_inputs(options.size, options.batch_size, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    ops = factory.create_tensor_ops(images.shape[2:], LABEL_COUNT, device, torch.float32, 1)
    print(f"{name}, torch {torch.__version__}, {type(ops).__name__}, {tuple(logits.shape)} logits")
    print(f"{measure_agreement(images[:2], logits[:2]):.4%} of the labels equal those in float64")
    for row in (row for row in list_rows(images, logits) if options.rows in row.name):
        target = "" if row.target_ms is None else f" (target {row.target_ms} ms)"
        print(f"{row.name}: {measure_milliseconds(row):.3f} ms per image{target}")
        if options.profile:
            print_profile(row)
        if options.search and "graph" not in row.name:
            print_block_size_search(row)


if __name__ == "__main__":
    main()
