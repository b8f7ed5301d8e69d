"""The differentiable backend. Each primitive's backward pass is expressed once, in the other primitives.

Splat and slice are each other's transposes, so no (N, k, L) tensor is ever stored. For each iteration the graph holds
the marginals and the messages' tables.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, override

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from crispseg.backends.base import Array, Features, Lattice, LinearOperator, Message, SparseOperator, StepResult
from crispseg.backends.tensor.torch_ops import MIN_UNARY_LOGIT, TensorBackend, TorchOps
from crispseg.core.separable import Separable


class TorchBackend(TensorBackend):
    """Propagates gradients to tables, to gains, and to the weights of the sparse operators of messages."""

    def __init__(self, ops: TorchOps) -> None:
        super().__init__(ops.shape, ops.label_count, ops.device, ops.dtype, batch_size=ops.batch_size)
        self.residual_channel_count = ops.residual_channel_count
        self._ops, self.row_width, self.thread_count = ops, ops.row_width, ops.thread_count
        # Not stored in `ops`, which the graph references: a reference cycle through the graph would never be freed.
        self._learned_weights: dict[LinearOperator | None, Tensor] = {}

    def create_unary(self, logits: Tensor, inverse_temperature: Any, bias: Any) -> Message:
        """Return the differentiable unary `logits * inverse_temperature + bias`.

        The (B, L, *size) `logits` may be coarse.
        """
        size = tuple(logits.shape[2:])
        table = _UnaryTable.apply(self._ops, *map(self.asarray, (logits.flatten(2), inverse_temperature, bias)))
        return Message(None if size == self.shape else Separable.create_resize(size, self.shape), table)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        """Return the (B, L, *shape) log-softmax of a per-pixel table."""
        return _LogSoftmax.apply(self._ops, logits).unflatten(2, self.shape)

    @override
    def build_lattice(self, features: Features) -> Lattice:
        return self._ops.build_lattice(features)

    @override
    def compute_normalization(self, lattice: Lattice, *, symmetric: bool) -> tuple[Array, Array]:
        return self._ops.compute_normalization(lattice, symmetric=symmetric)

    @override
    def create_sparse_operator(self, index: Array, weight: Array, row_count: int) -> SparseOperator:
        weight = self.asarray(weight)
        operator = self._ops.create_sparse_operator(index, weight.detach(), row_count)
        if weight.requires_grad:
            self._learned_weights[operator] = weight
        return operator

    @override
    def create_symmetric_operator(self, index: Array, weight: Array) -> SparseOperator:
        self._ops.symmetric_operators.add(operator := super().create_symmetric_operator(index, weight))
        return operator

    @override
    def find_neighbors(self, offsets: NDArray[Any], values: Array) -> tuple[Array, Array]:
        return _NeighborDistances.apply(self._ops, offsets, values)

    @override
    def blur_lattice(self, lattice: Lattice, table: Array, *, reverse: bool = False) -> Array:
        blur = partial(self._ops.blur_lattice, lattice)
        return _FunctionPair.apply(table, partial(blur, reverse=reverse), partial(blur, reverse=not reverse))

    @override
    def slice_values(self, operator: LinearOperator, table: Array) -> Array:
        transpose = partial(self._ops.splat_values, operator)
        if isinstance(operator, Separable) and operator.output_shape != self.shape:  # Splats start at pixels.
            transpose = partial(self._ops.slice_values, Separable(tuple(taps.transposed for taps in operator.axes)))
        return _FunctionPair.apply(self.asarray(table), partial(self._ops.slice_values, operator), transpose)

    @override
    def splat_values(self, operator: LinearOperator, values: Array) -> Array:
        return _FunctionPair.apply(
            self.asarray(values), partial(self._ops.splat_values, operator), partial(self._ops.slice_values, operator)
        )

    @override
    def matmul(self, table: Array, matrix: Array) -> Array:
        return _Matmul.apply(self._ops, table, matrix)

    @override
    def compute_log_ratio(self, table: Array, floor: float) -> Array:
        backward_function = partial(self._ops.backpropagate_log_ratio, table.detach(), floor)
        return _FunctionPair.apply(table, partial(self._ops.compute_log_ratio, floor=floor), backward_function)

    @override
    def gather_channel(self, table: Array, channels: Array) -> Array:
        ops, shape = self._ops, table.shape
        return _FunctionPair.apply(
            table,
            partial(ops.gather_channel, channels=channels),
            lambda grad_output: ops.empty(*shape).zero_().scatter_(1, channels, grad_output),
        )

    @override
    def sum_messages(self, messages: Sequence[Message]) -> Array:
        return _SumMessages.apply(
            self._ops, [message.operator for message in messages], *self._flatten_operands(messages)
        )

    @override
    def run_step(
        self,
        messages: Sequence[Message],
        operators: Sequence[LinearOperator],
        *,
        keep_marginals: bool = False,
        find_argmax: bool = False,
    ) -> StepResult:
        if not torch.is_grad_enabled():
            return self._ops.run_step(messages, operators, keep_marginals=keep_marginals, find_argmax=find_argmax)
        message_operators, operands = [message.operator for message in messages], self._flatten_operands(messages)
        marginals, *splatted = _MeanFieldStep.apply(self._ops, message_operators, operators, *operands)
        return StepResult(marginals, splatted, marginals[:, : self.label_count].argmax(1) if find_argmax else None)

    def _flatten_operands(self, messages: Sequence[Message]) -> list[Any]:
        return [
            part for operator, table, gain in messages for part in (table, gain, self._learned_weights.get(operator))
        ]


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Disable autocast, because sums over thousands of pixels need float32."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


@contextmanager
def disable_gradients(device: torch.device) -> Iterator[None]:
    """Disable gradients and autocast. Also leave inference mode, whose tensors other threads could not modify."""
    with torch.inference_mode(False), torch.no_grad(), disable_autocast(device):
        yield


def _unflatten_messages(operators: Sequence[LinearOperator | None], operands: Sequence[Any]) -> list[Message]:
    return [Message(*parts) for parts in zip(operators, operands[::3], operands[1::3], strict=True)]


def _list_gradient_splats(
    ops: TorchOps, messages: Sequence[Message], needs_grad: Sequence[bool]
) -> list[LinearOperator]:
    """Return the operators along which `_backpropagate_messages` needs the gradient of the logits splatted."""
    operators = (
        operator for index, (operator, _, _) in enumerate(messages) if any(needs_grad[3 * index : 3 * index + 2])
    )
    return [operator for operator in operators if operator is not None and operator not in ops.symmetric_operators]


def _backpropagate_messages(
    ops: TorchOps,
    messages: Sequence[Message],
    needs_grad: Sequence[bool],
    grad_logits: Tensor,
    splats: Sequence[Tensor],
) -> list[Any]:
    """Return the gradients of each message's table, gain and operator weights, given the gradient of their sum."""
    gradients: list[Any] = []
    remaining_splats = iter(splats)
    for index, (operator, table, gain) in enumerate(messages):
        needs_table_grad, needs_gain_grad, needs_weight_grad = needs_grad[3 * index : 3 * index + 3]
        grad_table, grad_gain, grad_weights = grad_logits, None, None
        if needs_table_grad or needs_gain_grad:
            if operator is not None:
                is_symmetric = operator in ops.symmetric_operators
                grad_table = ops.slice_values(operator, grad_logits) if is_symmetric else next(remaining_splats)
            if gain is not None:
                grad_gain = ops.backpropagate_gain(grad_table, table, gain)
        if needs_weight_grad and isinstance(operator, SparseOperator):
            grad_weights = ops.compute_entry_products(operator, grad_logits, table if gain is None else table * gain)
        gradients += [grad_table if needs_table_grad else None, grad_gain if needs_gain_grad else None, grad_weights]
    return gradients


class _FunctionPair(Function):
    """Applies `forward_function`, with `backward_function` as its vector-Jacobian product."""

    @staticmethod
    @override
    def forward(
        ctx: Any, values: Tensor, forward_function: Callable[..., Tensor], backward_function: Callable[..., Tensor]
    ) -> Tensor:
        ctx.backward_function = backward_function
        return forward_function(values)

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.backward_function(gradient), None, None


class _Matmul(Function):
    @staticmethod
    @override
    def forward(ctx: Any, ops: TorchOps, table: Tensor, matrix: Tensor) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(table, matrix)
        return ops.matmul(table, matrix)

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, gradient: Tensor) -> Any:
        table, matrix = ctx.saved_tensors
        return None, ctx.ops.matmul(gradient, matrix.T), ctx.ops.sum_outer_products(table, gradient)


class _SumMessages(Function):
    @staticmethod
    @override
    def forward(ctx: Any, ops: TorchOps, operators: Sequence[LinearOperator | None], *operands: Any) -> Tensor:
        ctx.ops, ctx.operators = ops, operators
        ctx.save_for_backward(*operands)
        return ops.sum_messages(_unflatten_messages(operators, operands))

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ops, needs_grad, gradient = ctx.ops, ctx.needs_input_grad[2:], gradient.contiguous()
        messages = _unflatten_messages(ctx.operators, ctx.saved_tensors)
        splats = [ops.splat_values(operator, gradient) for operator in _list_gradient_splats(ops, messages, needs_grad)]
        return None, None, *_backpropagate_messages(ops, messages, needs_grad, gradient, splats)


class _MeanFieldStep(Function):
    @staticmethod
    @override
    def forward(
        ctx: Any,
        ops: TorchOps,
        operators: Sequence[LinearOperator | None],
        splat_operators: Sequence[LinearOperator],
        *operands: Any,
    ) -> Any:
        step = ops.run_step(_unflatten_messages(operators, operands), splat_operators, keep_marginals=True)
        ctx.ops, ctx.operators, ctx.splat_operators = ops, operators, splat_operators
        ctx.save_for_backward(step.marginals, *operands)
        ctx.set_materialize_grads(False)
        return step.marginals, *step.splatted_marginals

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, *gradients: Any) -> Any:
        marginals, *operands = ctx.saved_tensors
        grad_messages = [
            Message(*pair) for pair in zip((None, *ctx.splat_operators), gradients, strict=True) if pair[1] is not None
        ]
        if not grad_messages:
            return (None,) * len(ctx.needs_input_grad)
        ops, needs_grad, messages = ctx.ops, ctx.needs_input_grad[3:], _unflatten_messages(ctx.operators, operands)
        operators = _list_gradient_splats(ops, messages, needs_grad)
        grad_logits, splats = ops.backpropagate_step(marginals, grad_messages, operators)
        return None, None, None, *_backpropagate_messages(ops, messages, needs_grad, grad_logits, splats)


class _NeighborDistances(Function):
    @staticmethod
    @override
    def forward(ctx: Any, ops: TorchOps, offsets: NDArray[Any], values: Tensor) -> tuple[Tensor, Tensor]:
        index, distances = ops.find_neighbors(offsets, values)
        ctx.ops = ops
        ctx.mark_non_differentiable(index)
        ctx.save_for_backward(index, values)
        return index, distances

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, _: Any, gradient: Tensor) -> Any:
        # Each distance affects both of its pixels. A self-edge cancels out, and the column of ones sums the weights.
        index, values = ctx.saved_tensors
        operator = ctx.ops.create_sparse_operator(index, gradient, len(index))
        padded_values = torch.nn.functional.pad(values, (0, 1), value=1.0)
        neighbor_sums = ctx.ops.slice_values(operator, padded_values) + ctx.ops.splat_values(operator, padded_values)
        return None, None, 2 * (neighbor_sums[:, -1:] * values - neighbor_sums[:, :-1])


class _UnaryTable(Function):
    @staticmethod
    @override
    def forward(ctx: Any, ops: TorchOps, planes: Tensor, inverse_temperature: Tensor, bias: Tensor) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(planes, inverse_temperature)
        return ops.create_unary_table(planes, inverse_temperature, bias)

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, gradient: Tensor) -> Any:
        planes, inverse_temperature = ctx.saved_tensors
        grad_output = ctx.ops.to_planes(gradient)
        planes = torch.clamp(planes, min=MIN_UNARY_LOGIT, out=ctx.ops.empty(*planes.shape))
        grad_inverse_temperature, grad_bias = grad_output.flatten() @ planes.flatten(), grad_output.sum((0, 2))
        return None, grad_output.mul_(inverse_temperature), grad_inverse_temperature, grad_bias


class _LogSoftmax(Function):
    @staticmethod
    @override
    def forward(ctx: Any, ops: TorchOps, logits: Tensor) -> Tensor:
        log_probabilities = ops.to_planes(logits, log_softmax=True)
        ctx.ops = ops
        ctx.save_for_backward(log_probabilities)
        return log_probabilities

    @staticmethod
    @once_differentiable
    @override
    def backward(ctx: Any, gradient: Tensor) -> Any:
        probabilities = torch.exp(*ctx.saved_tensors, out=ctx.ops.empty(*gradient.shape))
        grad_planes = torch.addcmul(gradient, probabilities, gradient.sum(1, keepdim=True), value=-1, out=probabilities)
        return None, ctx.ops.to_rows(grad_planes, 0.0)
