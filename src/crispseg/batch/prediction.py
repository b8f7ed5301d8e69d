"""Segmenting an image file, or every image of a directory, with a network."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crispseg.batch.discovery import SidecarIndex, find_input_files
from crispseg.batch.output_paths import Task, plan_outputs
from crispseg.batch.runner import Outcome, resolve_worker_count, run_tasks
from crispseg.core.arrays import to_numeric_array
from crispseg.core.limits import MAX_PIXELS, check_limit
from crispseg.core.nodata import compute_nodata_mask
from crispseg.io import Raster, open_raster, write_image, write_mask
from crispseg.io import overlay as draw_overlay
from crispseg.io.filenames import IMAGE_SUFFIXES
from crispseg.io.nodata import open_nodata_mask
from crispseg.io.saved_scores import write_scores
from crispseg.io.writing import check_image_suffix, check_mask_suffix
from crispseg.utils.errors import InputError
from crispseg.utils.output_guard import protect_outputs
from crispseg.utils.parallel import get_cpu_count
from crispseg.utils.types import FilePath, ProgressCallback

if TYPE_CHECKING:
    from crispseg.segmenter import Segmenter


def predict_directory(
    segmenter: "Segmenter",
    images: FilePath,
    out: FilePath,
    *,
    overlay: FilePath | None = None,
    save_logits: FilePath | None = None,
    device: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Outcome[None]:
    """Segment every image below a directory, as `crispseg predict` does. A rerun skips the finished images.

    Parameters
    ----------
    segmenter : Segmenter
    images, out, overlay, save_logits : path
        Directories. The masks, overlays and logits mirror the subdirectories and names of the images.
    device : str, optional
        The device to which each worker on a cluster moves the model. With "cuda", each worker reserves a GPU.
    workers, cluster, force, progress
        As for `run_tasks`.
    """
    named_outputs = {"out": out, "overlay": overlay, "save_logits": save_logits}
    output_directories = {name: Path(path) for name, path in named_outputs.items() if path is not None}
    image_paths = find_input_files(Path(images), IMAGE_SUFFIXES, list(output_directories.values()))
    if not image_paths:
        raise InputError(f"There are no images in {images} or below it. Expected files such as .jpg, .png or .tif.")
    suffixes = {"overlay": ".jpg", "save_logits": ".npy"}
    sidecars = SidecarIndex()
    output_paths = [
        plan_outputs(image_paths, Path(images), directory.resolve(), suffixes.get(name) or sidecars.get_mask_suffix)
        for name, directory in output_directories.items()
    ]
    tasks = [
        Task(sidecars.list_task_inputs(image), tuple(outputs))
        for image, *outputs in zip(image_paths, *output_paths, strict=True)
    ]
    thread_count = None if cluster else max(1, get_cpu_count() // resolve_worker_count(workers, len(tasks)))
    return run_tasks(
        _PredictionWorker(segmenter, tuple(output_directories), device, thread_count),
        tasks,
        Path(out).resolve(),
        {"model": segmenter.digest, "precision": segmenter.precision},
        workers=workers,
        cluster=cluster,
        gpus=float(bool(cluster and device and device.startswith("cuda"))),
        force=force,
        progress=progress,
    )


def predict_file(
    segmenter: "Segmenter",
    image: Path,
    out: Path,
    overlay: Path | None = None,
    save_logits: Path | None = None,
    *,
    force: bool = False,
) -> np.ndarray:
    """Write the mask and optionally the overlay and the logits before the CRF. Return the class ids."""
    raster = _resolve_channel_axis(open_raster(image), segmenter.channels)
    pixels = _read_2d_image(raster)
    check_mask_suffix(out, pixels.shape[:2])
    if overlay:
        check_image_suffix(overlay)
    if save_logits and save_logits.suffix != ".npy":
        raise InputError(f"save_logits= must end in .npy, but is {save_logits}.", parameter="save_logits")

    with protect_outputs([out, overlay, save_logits], [image], force=force):
        labels, nodata_mask = segmenter.labels, _read_nodata_mask(raster, pixels)
        if nodata_mask is not None:
            pixels = np.where(nodata_mask[..., None], 0 if nodata_mask.all() else pixels[~nodata_mask].min(0), pixels)
        try:
            ids, arguments = _run_segmenter(segmenter, pixels, nodata_mask, keep_logits=save_logits is not None)
        except InputError as error:
            raise InputError(f"{image}: {error}", parameter=error.parameter) from error
        if nodata_mask is not None:
            ids[nodata_mask] = labels.ignore

        write_mask(out, ids, labels.colors, like=raster, nodata=None if nodata_mask is None else labels.ignore)
        if overlay:
            write_image(overlay, draw_overlay(pixels, ids, labels.colors, clear=(*labels.background, labels.ignore)))
        if save_logits:
            write_scores(save_logits, arguments)
    return ids


def _run_segmenter(
    segmenter: "Segmenter", pixels: np.ndarray, nodata_mask: np.ndarray | None, *, keep_logits: bool
) -> tuple[np.ndarray, dict[str, Any]]:
    """Run the network once. Return the class ids and, for a CRF or `keep_logits`, the arguments of `refine`."""
    import torch

    from crispseg.segmenter.masks import compute_resized_labels

    if segmenter.crf is None and not keep_logits:
        return segmenter.predict(pixels), {}
    arguments = segmenter.refine_arguments(pixels, on_device=not keep_logits) | {"nodata": nodata_mask}
    dtype = segmenter.labels.dtype
    if segmenter.crf is None:
        return compute_resized_labels(torch.from_numpy(arguments["logits"]), pixels.shape[:2], dtype), arguments
    return to_numeric_array(segmenter.apply_crf(arguments).labels, "labels").astype(dtype), arguments


def _resolve_channel_axis(raster: Raster, channel_count: int) -> Raster:
    """Infer the channel axis from the model's `channel_count`, if the file does not declare one."""
    if raster.channel_axis != "auto":
        return raster
    shape = raster.shape
    is_channels_first = shape[0] in (1, channel_count) and shape[-1] != channel_count
    return replace(raster, channel_axis=None if len(shape) < 3 else 0 if is_channels_first else len(shape) - 1)


def _read_2d_image(raster: Raster) -> np.ndarray:
    """Return the pixels as an (H, W, C) array."""
    shape, axis = raster.shape, raster.channel_axis
    if len(shape) != 2:
        raise InputError(
            f"{raster.path} is a volume of shape {shape}, but the networks take 2D images. Save its slices."
        )
    check_limit(shape[0] * shape[1], MAX_PIXELS, f"pixels in {raster.path}", "Split the image into tiles.")
    pixels = np.asarray(raster.pixels)
    return np.moveaxis(pixels, axis, -1) if isinstance(axis, int) else np.atleast_3d(pixels)


def _read_nodata_mask(raster: Raster, pixels: np.ndarray) -> np.ndarray | None:
    """Return the mask of the pixels without data, or None if there are none."""
    declared_mask = open_nodata_mask(raster, raster.channel_axis if isinstance(raster.channel_axis, int) else None)
    nodata_mask = np.False_ if declared_mask is None else np.asarray(declared_mask)
    if pixels.dtype.kind == "f":
        nodata_mask = nodata_mask | compute_nodata_mask(pixels, np.nan)
    return np.asarray(nodata_mask) if nodata_mask.any() else None


@dataclass
class _PredictionWorker:
    """A picklable task function that calls `predict_file`. A worker on a cluster receives the model with it."""

    segmenter: "Segmenter"
    output_names: tuple[str, ...]
    """The parameter of `predict_file` for each output of a task."""
    device: str | None
    thread_count: int | None

    def __call__(self, task: Task) -> None:
        import torch

        if self.thread_count and torch.get_num_threads() > self.thread_count:
            torch.set_num_threads(self.thread_count)
        outputs: dict[str, Any] = dict(zip(self.output_names, task.outputs, strict=True))
        predict_file(self.segmenter, task.inputs[0], **outputs)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.segmenter = self.segmenter.replace(device=self.device)
