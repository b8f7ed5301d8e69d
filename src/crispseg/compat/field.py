"""A dense CRF that is assembled kernel by kernel and then run, as pydensecrf's interface requires."""

from math import inf, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Features, Message, StepResult, get_operator
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.backends.cpu.factory import create_cpu_backend
from crispseg.core.arrays import check_no_invalid_values
from crispseg.crf.factor import Factor
from crispseg.crf.mean_field import compute_final_messages, compute_messages
from crispseg.crf.terms.pairwise import Normalization, create_lattice_factor

_MIN_PROBABILITY = 1e-20
_MAX_LOGIT_ERROR = 1e-3
"""The active set's tolerance times the kernels' total weight."""


class _StepBuffer(NamedTuple):
    """The marginals of stepwise inference. A backend keeps its tables alive, so each buffer has its own."""

    backend: CpuBackend
    table: NDArray[np.float32]
    view: NDArray[np.float32]
    """The label channels of `table`, as (L, N)."""


class DenseCrfState:
    def __init__(self, shape: tuple[int, ...], label_count: int, thread_count: int) -> None:
        self.shape, self.label_count, self._thread_count = shape, label_count, thread_count
        self._logits: NDArray[np.float32] | None = None
        self._step_unary: NDArray[np.float32] | None = None
        self._factors: list[Factor] = []
        self._max_message_gain = 0.0
        self._step_buffer: _StepBuffer | None = None

    def set_logits(self, logits: NDArray[np.float32]) -> None:
        self._logits, self._step_unary = logits, None

    def add_pairwise(
        self, features: Features, compatibility: NDArray[np.float32], normalization: Normalization
    ) -> None:
        """Add a Gaussian kernel. Its lattice is built immediately, so the caller's arrays need no copy."""
        self._factors.append(create_lattice_factor(self._create_backend(), features, compatibility, normalization))
        gain = float(np.abs(compatibility).max())
        self._max_message_gain += inf if normalization == "none" else gain

    def run_inference(self, iterations: int) -> NDArray[np.float32]:
        tolerance = _MAX_LOGIT_ERROR / max(self._max_message_gain, 10)
        backend = create_cpu_backend(
            self.shape,
            self.label_count,
            thread_count=self._thread_count,
            iterations=iterations,
            tolerance=tolerance or None,
        )
        unary = Message(None, self._pack_unary(backend))
        # The last step computes every pixel, so that small probabilities keep their relative accuracy.
        messages = compute_final_messages(unary, self._factors, iterations, backend)
        self._create_backend().compute_marginals([unary, *messages], unary.table)
        return unary.table[:, : self.label_count].T

    def start_inference(self) -> NDArray[np.float32]:
        """Return the unary's marginals, in a layout that `step_inference` updates without a copy."""
        self._step_buffer = self._create_step_buffer()
        self._update_marginals(self._step_buffer, [])
        return self._step_buffer.view

    def step_inference(self, marginals: NDArray[np.floating]) -> None:
        buffer = self._load_marginals(marginals)
        self._update_marginals(buffer, self._compute_messages(buffer))
        if marginals is not buffer.view:
            marginals[...] = buffer.view

    def compute_kl_divergence(self, marginals: NDArray[np.floating]) -> float:
        buffer = self._load_marginals(marginals)
        messages = self._compute_messages(buffer)
        # The softmax never returns exactly 0, so a label that an infinite cost excludes must be masked out.
        is_possible = buffer.view > _MIN_PROBABILITY
        costs = np.log(buffer.view, where=is_possible, out=np.zeros_like(buffer.view))
        if self._logits is not None:
            np.subtract(costs, self._logits, where=is_possible, out=costs)
        divergence = np.multiply(costs, buffer.view, out=costs).sum(dtype=float)
        for operator, table, gain in messages:
            assert operator is not None
            products = buffer.backend.slice_values(operator, table) * buffer.table
            divergence -= (products if gain is None else products * gain).sum(dtype=float)
        return float(divergence)

    def _create_backend(self) -> CpuBackend:
        return CpuBackend(self.shape, self.label_count, thread_count=self._thread_count)

    def _pack_unary(self, backend: CpuBackend) -> NDArray[np.float32]:
        logits = np.zeros((self.label_count, prod(self.shape)), np.float32) if self._logits is None else self._logits
        return backend.pack_logits(logits, np.arange(self.label_count))

    def _create_step_buffer(self) -> _StepBuffer:
        backend = self._create_backend()
        table = backend.allocate_table(prod(self.shape))
        return _StepBuffer(backend, table, table[:, : self.label_count].T)

    def _load_marginals(self, marginals: NDArray[np.floating]) -> _StepBuffer:
        """Return the buffer that `marginals` is a view of, or a new one with a copy of them."""
        buffer = self._step_buffer
        if buffer is None or marginals is not buffer.view:
            buffer = self._create_step_buffer()
            buffer.table[...] = 0
            buffer.view[...] = marginals
        return buffer

    def _compute_messages(self, buffer: _StepBuffer) -> list[Message]:
        backend = buffer.backend
        splatted = [
            backend.blur_splatted(target, backend.splat_values(get_operator(target), buffer.table))
            for factor in self._factors
            if (target := factor.splat_target) is not None
        ]
        # A splat propagates NaN and infinity, and its table is usually much smaller than the marginals.
        table = min([buffer.table, *splatted], key=len)
        if not np.isfinite([table.min(), table.max()]).all():
            check_no_invalid_values(~np.isfinite(buffer.view), "Q", "NaN or infinite", "Q must hold probabilities.")
        return compute_messages(self._factors, StepResult(buffer.table, splatted, None), [None] * len(self._factors))[0]

    def _update_marginals(self, buffer: _StepBuffer, messages: list[Message]) -> None:
        if self._step_unary is None:
            self._step_unary = self._pack_unary(self._create_backend())
        buffer.backend.compute_marginals([Message(None, self._step_unary), *messages], buffer.table)
