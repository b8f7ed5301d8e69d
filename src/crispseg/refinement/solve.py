"""`run_inference`: mean-field inference on prepared inputs, on the CPU or on the device of the scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, check_integer, get_namespace, is_tensor, to_numeric_array
from crispseg.core.device_batching import convert_tensor, look_up_values, read_tensor, upload_batched
from crispseg.core.guide_image import GuideImage
from crispseg.core.hard_labels import HardLabels
from crispseg.core.inputs import PreparedInputs, TensorFormat
from crispseg.core.scores import Scores, SoftScores
from crispseg.crf.auto import ArraySampler
from crispseg.crf.auto.default import find_refiner, resolve_refiner
from crispseg.crf.mean_field import run_mean_field
from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF
from crispseg.crf.terms import Refiner
from crispseg.crf.terms.base import TermContext
from crispseg.refinement.device_scores import get_score_array, is_on_device
from crispseg.refinement.device_terms import run_device_terms
from crispseg.refinement.learned_unary import compute_learned_unary
from crispseg.refinement.result import Refinement
from crispseg.refinement.unary import create_unary
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import Shape

_CACHE_BLOCK_SIZE = 1 << 16


def run_inference(inputs: PreparedInputs, crf: CRF, *, exact: bool = False, threads: int | None = None) -> Refinement:
    """Refine `inputs` with the settings from `resolve_crf`. `exact` and `threads` are those of `refine`."""
    thread_count = get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
    if is_on_device(inputs.scores):
        from crispseg.backends.tensor.autograd import disable_gradients

        with disable_gradients(get_score_array(inputs.scores).device):
            result = _solve(inputs, crf, exact, thread_count)
    else:
        is_host_image = not is_tensor(inputs.guide_image.colors)
        inputs = inputs if is_host_image else replace(inputs, guide_image=inputs.guide_image.copy_to_host())
        result = _solve(inputs, crf, exact, thread_count)
    if inputs.tensor_format is None:
        return convert_to_arrays(result, inputs.scores.ids.dtype)
    return _convert_to_tensors(result, inputs.tensor_format)


def convert_to_arrays(result: Refinement, id_dtype: np.dtype[Any]) -> Refinement:
    """Return `result` with NumPy arrays, and with labels of `id_dtype`."""
    if not is_tensor(result.labels):
        return result
    pair = get_namespace(result.labels).stack([result.labels, result.before])
    labels, before = read_tensor(pair.byte() if id_dtype == np.uint8 else pair).astype(id_dtype, copy=False)
    ids = to_numeric_array(result.label_ids, "label_ids").astype(id_dtype)
    validity = read_tensor(result.validity) if is_tensor(result.validity) else result.validity
    return Refinement(labels, before, ids, result.crf, partial(_copy_probs_to_host, result), validity)


def _copy_probs_to_host(result: Refinement) -> NDArray[np.float32]:
    return read_tensor(result.probs)


class _Solution(NamedTuple):
    labels: DeviceArray
    initial_labels: DeviceArray
    """The labels of the unary after temperature and bias, or None if they were not requested."""
    compute_probs: Callable[[], DeviceArray]
    validity: DeviceArray = None


def _solve(inputs: PreparedInputs, crf: CRF, exact: bool, thread_count: int) -> Refinement:
    guide_image, scores, shape = inputs.guide_image, inputs.scores, inputs.guide_image.shape
    is_label_map = isinstance(scores, HardLabels) and scores.cell_shape == shape
    crf = resolve_refiner(crf, ArraySampler(guide_image, scores))
    if (refiner := find_refiner(crf)) is None:
        solution = _run_terms(guide_image, scores, crf, exact, thread_count, not is_label_map and crf.bias is None)
    else:
        solution = _run_refiner(inputs, crf, refiner, exact, thread_count)
    labels, before = solution.labels, solution.initial_labels
    if is_label_map:
        assert isinstance(scores, HardLabels)
        before = scores.decode_ids()
        if guide_image.valid is not None:
            xp = get_namespace(labels)
            labels = xp.where(xp.asarray(guide_image.valid.reshape(shape) > 0, device=labels.device), labels, before)
    elif crf.bias is not None:
        before = _solve(inputs, NO_CRF, exact, thread_count).labels
    if inputs.masked_pixels is not None:
        labels[inputs.masked_pixels] = before[inputs.masked_pixels] = 0
    return Refinement(labels, before, scores.ids, crf, solution.compute_probs, solution.validity)


def _run_terms(
    guide_image: GuideImage, scores: Scores, crf: CRF, exact: bool, thread_count: int, find_initial_labels: bool
) -> _Solution:
    """Run mean-field inference for a `crf` without a `Refiner`."""
    shape = guide_image.shape
    if is_on_device(scores):
        solution, active_labels, residual_channel = run_device_terms(
            guide_image, scores, crf, exact, find_initial_labels
        )
    else:
        unary = create_unary(scores, shape, crf, exact=exact, thread_count=thread_count)
        active_labels, residual_channel = unary.active_labels, len(unary.active_labels)
        context = TermContext(guide_image, unary.backend, scores.ids, active_labels, exact)
        # One active label needs no iteration, but the terms still check that they fit the input.
        factors = [term.create_factor(context) for term in crf.terms]
        iterations = crf.iterations if len(active_labels) > 1 else 0
        solution = run_mean_field(
            unary.message, factors, iterations, unary.backend, find_initial_argmax=find_initial_labels
        )
    active_ids = scores.ids[active_labels]
    return _Solution(
        _map_to_ids(solution.argmax_labels, active_ids).reshape(shape),
        _map_to_ids(solution.initial_argmax_labels, active_ids).reshape(shape) if find_initial_labels else None,
        partial(_expand_marginals, solution.marginals, active_labels, residual_channel, len(scores.ids), shape),
        solution.reports.get("validity"),
    )


def _run_refiner(inputs: PreparedInputs, crf: CRF, refiner: Refiner, exact: bool, thread_count: int) -> _Solution:
    """Apply `refiner`, and then the other terms of `crf` to its logits."""
    ids, shape = inputs.scores.ids, inputs.guide_image.shape
    other_terms = [term for term in crf.terms if term is not refiner]
    unary = compute_learned_unary(inputs, crf, refiner, thread_count, prune=not exact)
    labels, initial_labels = (
        _map_to_ids(indices, ids[unary.active_labels]).reshape(shape)
        for indices in (unary.argmax_labels, unary.initial_argmax_labels)
    )
    if not other_terms:
        return _Solution(labels, initial_labels, partial(unary.compute_probs, len(ids)))
    scores = SoftScores(unary.compute_logits(len(ids)), False, ids)
    solution = _run_terms(
        inputs.guide_image, scores, CRF(tuple(other_terms), crf.iterations), exact, thread_count, False
    )
    return solution._replace(initial_labels=initial_labels)


def _map_to_ids(indices: DeviceArray, ids: NDArray[Any]) -> DeviceArray:
    if is_tensor(indices):
        return look_up_values(ids, indices)
    if ids.dtype.itemsize == 1:
        # Several times faster than `take`, which first widens every index.
        return np.frombuffer(bytearray(indices.astype(np.uint8).data).translate(ids.tobytes().ljust(256)), ids.dtype)
    return ids.take(indices)


def _expand_marginals(
    marginals: DeviceArray, active_labels: NDArray[np.int64], residual_channel: int, label_count: int, shape: Shape
) -> DeviceArray:
    """Convert the (N, row_width) marginals of the active labels to (L, *shape) planes."""
    xp, active_count = get_namespace(marginals), len(active_labels)
    planes = xp.empty((label_count, len(marginals)), dtype=marginals.dtype, device=marginals.device)
    # On the CPU, transposing cache-sized blocks is several times faster.
    block_size = len(marginals) if is_tensor(marginals) else max(64, _CACHE_BLOCK_SIZE // marginals.shape[1])
    for start in range(0, len(marginals), block_size):
        planes[active_labels, start : start + block_size] = marginals[start : start + block_size, :active_count].T
    if len(pruned_labels := np.setdiff1d(np.arange(label_count), active_labels)):
        has_residual_channel = marginals.shape[1] > residual_channel
        planes[pruned_labels] = marginals[:, residual_channel] / len(pruned_labels) if has_residual_channel else 0
    return planes.reshape(label_count, *shape)


def _convert_to_tensors(result: Refinement, tensor_format: TensorFormat) -> Refinement:
    device, label_dtype = tensor_format

    def convert_labels(array: DeviceArray) -> DeviceArray:
        tensor = array if is_tensor(array) else upload_batched(array, device)
        return convert_tensor(tensor, label_dtype or tensor.dtype)

    labels, before, ids = map(convert_labels, (result.labels, result.before, result.label_ids))
    validity = None if result.validity is None else upload_batched(result.validity, device)
    return Refinement(labels, before, ids, result.crf, partial(getattr, result, "probs"), validity)
