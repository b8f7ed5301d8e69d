"""Mean-field inference: Algorithm 1 of Krähenbühl and Koltun (2011), for any backend and any factors.

Message passing is the backend's splat, blur and slice. The compatibility transform is `Factor.compute_message`. The
local update and the normalization are `Backend.run_step`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from crispseg.backends.base import Array, Backend, Message, StepResult
from crispseg.crf.factor import Factor


class MeanFieldResult(NamedTuple):
    marginals: Array
    """(N, row width) probabilities."""
    argmax_labels: Array
    """(N,) channel indices, or None unless `find_argmax` was set."""
    initial_argmax_labels: Array
    """The argmax of the unary alone, or None unless `find_initial_argmax` was set."""
    reports: dict[str, Any]


def run_mean_field(
    unary: Message,
    factors: Sequence[Factor],
    iterations: int,
    backend: Backend,
    *,
    find_argmax: bool = True,
    find_initial_argmax: bool = False,
) -> MeanFieldResult:
    """Update all marginals in parallel, `iterations` times. The unary's table may be overwritten."""
    messages, states, initial_argmax = _pass_messages(unary, factors, iterations, backend, find_initial_argmax)
    reports = {
        name: value
        for factor, state in zip(factors, states, strict=True)
        for name, value in factor.get_report(state).items()
    }
    final_is_initial = find_initial_argmax and not messages
    step = backend.run_final_step([unary, *messages], find_argmax=find_argmax or final_is_initial)
    initial_argmax = step.argmax_labels if final_is_initial else initial_argmax
    return MeanFieldResult(step.marginals, step.argmax_labels, initial_argmax, reports)


def compute_mean_field_logits(unary: Message, factors: Sequence[Factor], iterations: int, backend: Backend) -> Array:
    """Run the same inference without the last softmax, so that a loss can compute exact log-probabilities."""
    return backend.sum_messages([unary, *compute_final_messages(unary, factors, iterations, backend)])


def compute_final_messages(
    unary: Message, factors: Sequence[Factor], iterations: int, backend: Backend
) -> list[Message]:
    """Return the messages that the last update adds to the unary."""
    return _pass_messages(unary, factors, iterations, backend, find_initial_argmax=False)[0]


def compute_messages(
    factors: Sequence[Factor], step: StepResult, states: Sequence[Any]
) -> tuple[list[Message], list[Any]]:
    """Return each factor's message and next state."""
    splatted = iter(step.splatted_marginals)
    results = [
        factor.compute_message(step.marginals if factor.splat_target is None else next(splatted), state)
        for factor, state in zip(factors, states, strict=True)
    ]
    return [message for message, _ in results], [state for _, state in results]


def _pass_messages(
    unary: Message, factors: Sequence[Factor], iterations: int, backend: Backend, find_initial_argmax: bool
) -> tuple[list[Message], list[Any], Array]:
    """Return the factors' last messages and states, and the unary's argmax if requested and any iteration ran."""
    targets = [factor.splat_target for factor in factors if factor.splat_target is not None]
    keep_marginals = len(targets) < len(factors)
    messages: list[Message] = []
    states: list[Any] = [None] * len(factors)
    initial_argmax = None
    for iteration in range(iterations if factors else 0):
        find_argmax = find_initial_argmax and iteration == 0
        step = backend.run_iteration(
            [unary, *messages], targets, keep_marginals=keep_marginals, find_argmax=find_argmax
        )
        if find_argmax:
            initial_argmax = step.argmax_labels
        messages, states = compute_messages(factors, step, states)
    return messages, states, initial_argmax
