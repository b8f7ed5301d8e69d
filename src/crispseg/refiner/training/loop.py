"""The seeded, resumable training loop."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from crispseg.refiner.cpu_ops import CpuOps
from crispseg.refiner.guide import Guide
from crispseg.refiner.network import run_stages
from crispseg.refiner.tensor_ops import MaskedTensor, TensorOps
from crispseg.refiner.training import losses
from crispseg.refiner.training.degradation import Samples, generate_samples
from crispseg.refiner.training.optimizer import Optimizer, create_initial_weights
from crispseg.refiner.training.photos import PhotoBank
from crispseg.refiner.training.random_fields import RandomFields
from crispseg.refiner.weights import load_weights, save_weights
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.types import ProgressCallback


@dataclass(frozen=True)
class Recipe:
    """The defaults train the shipped weights."""

    step_count: int = 13_000
    batch_size: int = 8
    crop_size: int = 128
    learning_rate: float = 0.007
    sample_reuse: int = 12
    """How often a sample is trained on, on average, before the pool is generated anew."""
    photo_fraction: float = 0.2
    """The fraction of samples that are crops of the photos with their own segments, and not composed scenes."""
    checkpoint_interval: int = 500
    seed: int = 0
    initial_weights: str | None = None


FINE_TUNING_RECIPE = Recipe(step_count=1500, learning_rate=0.002, photo_fraction=0.75, initial_weights="v1")


class Score(NamedTuple):
    """The mean IoU of degraded masks in percent, before and after refinement."""

    before: float
    after: float


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """The tails of wide Gaussians are denormal, and denormal arithmetic is slow on the CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def train_refiner(
    photos: PhotoBank,
    output_path: Path,
    recipe: Recipe,
    data_record: Mapping[str, object],
    device: torch.device,
    report_progress: ProgressCallback = lambda completed, total: None,
) -> Score:
    """Train, write the weights to `output_path` with a record of their data, recipe and score, and return the score.

    A checkpoint beside `output_path` lets the same call continue after an interruption. Every random value depends
    only on the seed and the step, so the run continues as if it had not been interrupted.
    """
    initial = load_weights(recipe.initial_weights) if recipe.initial_weights else create_initial_weights(recipe.seed)
    optimizer = Optimizer(initial, device)
    ops = (
        _CpuTrainingOps(device)
        if device.type == "cpu"
        else TensorOps(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    )
    record: dict[str, object] = {"data": dict(data_record), "recipe": asdict(recipe)}
    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    first_step = _restore_checkpoint(checkpoint_path, json.dumps(record), optimizer)

    batch = _generate_pool(photos, recipe, recipe.batch_size, device, 0)
    noise = torch.zeros(recipe.batch_size, losses.NOISE_COUNT, device=device)
    learning_rate = torch.zeros((), device=device)

    def run_step() -> None:
        samples = Samples(*(part.float() for part in batch))
        loss = losses.compute_refiner_loss(ops, optimizer.weights, samples, noise)
        estimator_loss = losses.compute_estimator_loss(ops, optimizer.weights, samples, noise)
        optimizer.minimize(loss + 0.2 * estimator_loss, learning_rate)

    step_function = _record_graph(run_step, optimizer.state) if device.type == "cuda" else run_step
    for start in range(first_step, recipe.step_count, recipe.checkpoint_interval):
        stop = min(start + recipe.checkpoint_interval, recipe.step_count)
        pool = _generate_pool(photos, recipe, (stop - start) * recipe.batch_size // recipe.sample_reuse, device, stop)
        generator = torch.Generator(device).manual_seed(_derive_seed(recipe.seed, stop, 1))
        for step in range(start, stop):
            indices = torch.randint(len(pool.images), (recipe.batch_size,), generator=generator, device=device)
            for source, target in zip(pool, batch, strict=True):
                target.copy_(_reorient(source[indices], step))
            noise.uniform_(generator=generator)
            # A linear warm-up, a constant phase and a linear decay.
            progress = (step + 1) / (recipe.step_count + 1)
            learning_rate.fill_(recipe.learning_rate * min(50 * progress, 1, (1 - progress) / 0.7))
            step_function()
            report_progress(step + 1, recipe.step_count)
        with write_atomically(checkpoint_path) as temporary_path:
            torch.save({"record": json.dumps(record), "step": stop, "state": optimizer.state}, temporary_path)

    score = _score_weights(ops, optimizer, photos, recipe, device)
    record["mean_iou"] = score._asdict()
    save_weights(output_path, {name: layer.numpy(force=True) for name, layer in optimizer.weights.items()}, record)
    checkpoint_path.unlink(missing_ok=True)
    return score


class _CpuTrainingOps(TensorOps):
    """Features need no gradient, and the CPU kernels compute them about ten times faster than torch does."""

    @override
    def compute_features(
        self, guide: Guide, margins: Tensor, inputs: Tensor, log_errors: Tensor, sites: Tensor
    ) -> MaskedTensor:
        ops = CpuOps(torch.get_num_threads())
        arrays = Guide(guide.colors.numpy(), guide.color_count, guide.coverage.numpy(), guide.gradients.numpy())
        blocks = ops.find_sites(margins.numpy(force=True), arrays.coverage, float("inf"), 0)
        table = ops.compute_features(arrays, margins.numpy(force=True), inputs.numpy(), log_errors.numpy(), blocks)
        values = torch.zeros(*margins.shape, table.values.shape[1])
        planes, rows, columns = torch.from_numpy(blocks.blocks).T
        by_block = values.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).transpose(2, 3)
        by_block[planes, rows, columns] = torch.from_numpy(table.values[:-1]).unflatten(0, (len(planes), 4, 4))
        return MaskedTensor(values.permute(0, 3, 1, 2).mul_(sites), sites)


def _reorient(images: Tensor, step: int) -> Tensor:
    """Apply one of the 8 symmetries of a square."""
    return (images.mT if step & 4 else images).rot90(step % 4, (2, 3))


def _derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def _generate_pool(photos: PhotoBank, recipe: Recipe, count: int, device: torch.device, key: int) -> Samples:
    """Generate `count` samples, and at least one batch, in half precision."""
    count, batch_size = max(count, recipe.batch_size), 512 if device.type == "cuda" else 8
    batches = []
    for start in range(0, count, batch_size):
        seed = _derive_seed(recipe.seed, key, 2 + start)
        random = RandomFields(min(batch_size, count - start), recipe.crop_size, device, seed)
        batches.append([part.half() for part in generate_samples(random, photos, recipe.photo_fraction)])
    return Samples(*map(torch.cat, zip(*batches, strict=True)))


def _restore_checkpoint(path: Path, record: str, optimizer: Optimizer) -> int:
    """Load the checkpoint at `path`, if there is one, and return its step."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if checkpoint["record"] != record:
        raise InputError(
            f"{path} is the checkpoint of a run with other data or settings: {checkpoint['record']}. "
            "Repeat that run's settings to resume it, or choose another output path."
        )
    optimizer.state.copy_(checkpoint["state"])
    return checkpoint["step"]


def _record_graph(run_step: Callable[[], None], state: Tensor) -> Callable[[], None]:
    """Record a step as a CUDA graph, because launching its small kernels takes longer than running them."""
    initial_state, graph, stream = state.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    state.copy_(initial_state)
    return graph.replay


@torch.no_grad()
def _score_weights(
    ops: TensorOps, optimizer: Optimizer, photos: PhotoBank, recipe: Recipe, device: torch.device
) -> Score:
    """Measure the mean IoU before and after refinement, on new samples from the same photos."""
    pool = _generate_pool(photos, recipe, 8 * recipe.batch_size, device, recipe.step_count + 1)
    samples = Samples(*(part.float() for part in pool))
    noise = torch.zeros(len(samples.images), losses.NOISE_COUNT, device=device)
    refined = run_stages(ops, optimizer.weights, *losses.prepare_samples(samples, noise))[-1][:, None]

    def compute_mean_iou(margins: Tensor) -> float:
        predicted, expected = (torch.cat([mask, ~mask], 1) for mask in (margins > 0, samples.masks > 0))
        overlap, union = (
            (mask * samples.coverage).sum((2, 3)) for mask in (predicted & expected, predicted | expected)
        )
        return round(100 * float(((overlap + 1) / (union + 1)).mean()), 2)

    return Score(compute_mean_iou(samples.margins), compute_mean_iou(refined))
