"""`refine_batch`: several images in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cached_property
from typing import Any, override

import numpy as np

from crispseg.core.arrays import DeviceArray, check_integer, get_namespace, is_accelerator_tensor, is_tensor
from crispseg.core.batch_screening import find_aligned_images
from crispseg.core.detections import Detections
from crispseg.core.device_batching import describe_array, stack_tensors
from crispseg.core.scores import select_score_argument
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.refinement.api import refine
from crispseg.refinement.result import Refinement
from crispseg.utils.errors import InputError
from crispseg.utils.lockstep import map_lockstep
from crispseg.utils.parallel import get_default_thread_count, map_parallel
from crispseg.utils.types import ArrayInput

type BatchInput = ArrayInput | Sequence[ArrayInput]
"""An array or tensor whose first axis is the batch, or a list with one entry per image."""


class BatchRefinement:
    """One `Refinement` per image, by index or iteration, and their arrays stacked along a batch axis."""

    def __init__(self, results: Sequence[Refinement]) -> None:
        self._results = results

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> Refinement:
        return self._results[index]

    def __iter__(self) -> Iterator[Refinement]:
        return iter(self._results)

    @cached_property
    def labels(self) -> DeviceArray:
        """The (B, H, W) refined labels, or a list of (H, W) arrays if the images differ in size."""
        return _stack_arrays([result.labels for result in self])

    @cached_property
    def before(self) -> DeviceArray:
        """The labels without refinement, in the form of `labels`."""
        return _stack_arrays([result.before for result in self])

    @cached_property
    def probs(self) -> DeviceArray:
        """The (B, L, H, W) float32 marginals, or a list if the images differ in size or in their `label_ids`."""
        probs = [result.probs for result in self]
        return _stack_arrays(probs) if len({tuple(result.label_ids.tolist()) for result in self}) == 1 else probs

    @override
    def __repr__(self) -> str:
        return f"BatchRefinement(image_count={len(self)})"


def refine_batch(
    images: BatchInput,
    *,
    probs: BatchInput | None = None,
    logits: BatchInput | None = None,
    labels: BatchInput | None = None,
    crf: CRFSpec = None,
    detections: Sequence[Detections | None] | None = None,
    segments: BatchInput | None = None,
    guide: BatchInput | None = None,
    threads: int | None = None,
    **options: Any,
) -> BatchRefinement:
    """Refine several images, each exactly as `refine` would refine it alone.

    Parameters
    ----------
    images : (B, ...) array or tensor, or a list of images of any sizes
    probs, logits, labels : (B, ...) array or tensor, or a list
        Exactly one, with one entry per image.
    detections, segments, guide : optional
        One entry per image.
    threads : int, optional
        How many images are refined at once on the CPU. The default is one per core. On an accelerator, the images
        share their transfers and kernel launches instead.
    crf, **options
        As for `refine`, and the same for every image. Axis numbers do not count the batch axis.

    Examples
    --------
    >>> images = np.tile(np.repeat([0, 255], 4).astype(np.uint8), (3, 8, 1))
    >>> masks = np.tile(np.arange(8) > 4, (3, 8, 1))
    >>> refine_batch(images, labels=masks, crf="psa").labels.shape
    (3, 8, 8)
    """
    kind, scores = select_score_argument(probs, logits, labels)
    arguments = {"images": images, kind: scores, "detections": detections, "segments": segments, "guide": guide}
    entries = {name: _split_batch(value, name) for name, value in arguments.items() if value is not None}
    image_list = entries.pop("images", [])
    for name, values in entries.items():
        if len(values) != len(image_list):
            raise InputError(
                f"{name}= has {len(values)} entries along its first axis, but there are {len(image_list)} images. "
                "Pass one entry per image, or call refine for a single image.",
                parameter=name,
            )
    settings = parse_crf(crf)
    aligned_indices = find_aligned_images(image_list, entries[kind], kind, options)

    def refine_entry(index: int, thread_count: int) -> Refinement:
        inputs = {name: values[index] for name, values in entries.items()}
        inputs |= {"check_alignment": False} if index in aligned_indices else {}
        try:
            return refine(image_list[index], **inputs, crf=settings, threads=thread_count, **options)
        except InputError as error:
            raise InputError(f"Image {index} of the batch: {error}", parameter=error.parameter) from error

    # Pool threads do not have the caller's CUDA stream, so any input on an accelerator selects lockstep threads.
    first_inputs = (values[0] for values in (entries[kind], image_list) if values)
    device_input = next(filter(is_accelerator_tensor, first_inputs), None)
    return BatchRefinement(map_images(refine_entry, len(image_list), like=device_input, threads=threads))


def map_images[T](
    function: Callable[[int, int], T], image_count: int, *, like: DeviceArray, threads: int | None = None
) -> list[T]:
    """Call `function(index, thread_count)`, which refines one image, for each index below `image_count`.

    If `like` is a tensor on an accelerator, the calls share their transfers and kernel launches. Otherwise they run on
    `threads` cores.
    """
    thread_count = get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
    if image_count == 1:
        return [function(0, thread_count)]
    if not is_accelerator_tensor(like):
        return map_parallel(lambda index: function(index, 1), image_count, thread_count) if image_count else []
    from crispseg.backends.tensor import streams
    from crispseg.backends.tensor.autograd import disable_gradients

    with disable_gradients(like.device):
        return map_lockstep(streams.bind_current_stream(lambda index: function(index, 1), like), image_count)


def _split_batch(batch: Any, name: str) -> list[Any]:
    if not isinstance(batch, Sized) or isinstance(batch, str | Detections) or getattr(batch, "ndim", 3) < 3:
        description = (
            f"has the shape {tuple(batch.shape)}" if hasattr(batch, "ndim") else f"is a {type(batch).__name__}"
        )
        raise InputError(
            f"{name}= must be a list with one entry per image, or a (B, H, W, ...) array, but it {description}. "
            "Call refine for a single image.",
            parameter=name,
        )
    entries: list[Any] = list(batch.detach() if is_tensor(batch) else batch)  # type: ignore[attr-defined, arg-type]
    is_tensor_list = isinstance(batch, list | tuple) and entries and all(map(is_accelerator_tensor, entries))
    if is_tensor_list and len(set(map(describe_array, entries))) == 1:
        # Views of one storage can be sampled with one launch.
        return list(stack_tensors([entry.detach() for entry in entries]))
    return entries


def _stack_arrays(arrays: list[DeviceArray]) -> DeviceArray:
    if not arrays:
        return np.empty((0, 0, 0), np.uint8)
    is_uniform = len({(array.shape, array.device) for array in arrays}) == 1
    return get_namespace(arrays[0]).stack(arrays) if is_uniform else arrays
