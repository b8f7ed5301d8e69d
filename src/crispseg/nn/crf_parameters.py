"""Conversion between a term's learnable settings and torch parameters."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from crispseg.crf.terms import Term
from crispseg.utils.errors import InputError


class TermParameters(nn.Module):
    """Holds one parameter per setting in `term.learned`, under its name. Positive ones are stored as `log_<name>`."""

    def __init__(self, term: Term, label_count: int, learn_compatibility: bool) -> None:
        super().__init__()
        self._term, self._kinds = term, {}
        for name, kind in term.learned.items():
            value = getattr(term, name)
            if kind == "matrix":
                initial = 1 - torch.eye(label_count) if value is None else _create_tensor(value)
                _check_label_count(len(initial), label_count, name)
                parameter: Any = nn.Parameter(initial) if learn_compatibility else None
            elif value is None:
                parameter = None
            elif kind == "matrices":
                parameter = nn.ParameterList(map(_create_tensor, value))
            elif kind == "per_label":
                parameter = nn.Parameter(broadcast_to_labels(value, label_count, name))
            else:
                parameter = nn.Parameter(_create_tensor(np.log(value) if kind == "positive" else value))
            if parameter is not None:
                self._kinds[name] = kind
                setattr(self, f"log_{name}" if kind == "positive" else name, parameter)

    def get_values(self) -> dict[str, Any]:
        """Return the tensors that override the term's settings."""
        return {
            name: getattr(self, f"log_{name}").exp() if kind == "positive" else getattr(self, name)
            for name, kind in self._kinds.items()
        }

    def to_term(self) -> Term:
        changes: dict[str, Any] = {}
        for name, kind in self._kinds.items():
            if kind == "positive":
                changes[name] = compute_shortest_exp(getattr(self, f"log_{name}"))
            elif kind == "matrices":
                changes[name] = [to_float_lists(matrix) for matrix in getattr(self, name)]
            else:
                value = changes[name] = to_float_lists(getattr(self, name))
                # Settings that are uniform over the labels keep their scalar form, so `refine` can still prune labels.
                if kind == "matrix" and np.array_equal(value, 1 - np.eye(len(value))):
                    changes[name] = None
                elif kind == "per_label" and len(set(value)) == 1:
                    changes[name] = value[0]
        return self._term.replace(**changes)

    @override
    def extra_repr(self) -> str:
        return f"{type(self._term).__name__}: {', '.join(self._kinds)}"


def broadcast_to_labels(value: float | tuple[float, ...], label_count: int, name: str) -> Tensor:
    if isinstance(value, tuple):
        _check_label_count(len(value), label_count, name)
    return _create_tensor(np.broadcast_to(value, label_count).tolist())


def to_float_lists(parameter: Tensor) -> Any:
    """Return nested lists of floats, each the shortest decimal that rounds to the same float32."""
    return parameter.detach().float().cpu().numpy().astype(str).astype(float).tolist()


def compute_shortest_exp(parameter: Tensor) -> float:
    """Return the shortest decimal whose logarithm rounds to the float32 `parameter`."""
    exponent = np.float32(parameter.item())
    rounded = [float(f"{np.exp(float(exponent)):.{digits}e}") for digits in range(17)]
    return next((value for value in rounded if np.float32(np.log(value)) == exponent), rounded[-1])


def _create_tensor(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.get_default_dtype())


def _check_label_count(count: int, label_count: int, name: str) -> None:
    if count != label_count:
        raise InputError(
            f"The CRF's {name} covers {count} labels, but num_labels is {label_count}. "
            "Use settings that were made for this model."
        )
