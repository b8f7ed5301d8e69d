"""The differentiable backend, on torch tensors."""
