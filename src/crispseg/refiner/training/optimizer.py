"""Muon (Jordan et al., 2024) for the hidden layers, and Adam for the biases and output layers.

All layers are zero-padded slices of one tensor, so a step takes a few batched kernels and can be recorded in a CUDA
graph. `torch.optim.Muon` launches about 20 kernels for each matrix, which takes longer than this network's whole step.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.refiner.network import Weights, list_layers

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.99
_ADAM_RATE, _WEIGHT_DECAY = 0.15, 0.03


def create_initial_weights(seed: int) -> dict[str, Tensor]:
    """Create He-initialized layers. The output layers are 0, so each stage starts as the identity."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: F.pad(torch.randn(fan_in, count, generator=generator) * (2 / fan_in) ** 0.5, (0, 0, 0, 1))
        * (not name.endswith("output"))
        for name, fan_in, count in list_layers()
    }


class Optimizer:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        shape = [len(weights), *(max(layer.shape[axis] for layer in weights.values()) for axis in (0, 1))]
        self.state = torch.zeros(3, *shape, device=device)
        """The parameters, and the running means of their gradients and squared gradients."""
        self._is_hidden = torch.zeros(shape, dtype=torch.bool, device=device)
        self.weights: dict[str, Tensor] = {}
        """Views of the parameters."""
        for index, (name, layer) in enumerate(weights.items()):
            view = self.state[0, index, : len(layer), : layer.shape[1]].copy_(torch.as_tensor(layer))
            self.weights[name] = view.detach().requires_grad_()
            self._is_hidden[index, : len(layer) - 1] = not name.endswith("output")

    def minimize(self, loss: Tensor, learning_rate: Tensor) -> None:
        layer_gradients = torch.autograd.grad(loss, list(self.weights.values()))
        parameters, mean, square_mean = self.state
        gradients = torch.zeros_like(parameters)
        for padded, gradient in zip(gradients, layer_gradients, strict=True):
            padded[: len(gradient), : gradient.shape[1]] = gradient
        gradients = gradients.nan_to_num(0, 0, 0)
        gradients /= gradients.norm().clamp(min=1)
        mean.lerp_(gradients, 1 - _MOMENTUM)
        square_mean.lerp_(gradients.square(), 1 - _SQUARE_MOMENTUM)
        update = gradients.lerp(mean, _MOMENTUM) * self._is_hidden
        update /= update.norm(dim=(1, 2), keepdim=True) + 1e-12
        for _ in range(5):
            gram = update.mT @ update
            update = _NEWTON_SCHULZ[0] * update + update @ (_NEWTON_SCHULZ[1] * gram + _NEWTON_SCHULZ[2] * gram @ gram)
        adam_update = _ADAM_RATE * mean / (square_mean.sqrt() + 1e-10)
        parameters -= learning_rate * torch.where(self._is_hidden, update + _WEIGHT_DECAY * parameters, adam_update)
