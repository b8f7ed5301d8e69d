"""The search space: factors on the parameters of a starting CRF, whatever terms it has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from crispseg.crf.model import CRF
from crispseg.crf.terms import (
    TERMS,
    Affinity,
    Appearance,
    Balance,
    Contrast,
    KeepArea,
    LookAlikes,
    ObjectCues,
    Refiner,
    Smoothness,
    Superpixels,
    Term,
)
from crispseg.utils.errors import InputError


class ParameterRange(NamedTuple):
    """The base-2 logarithms of the lowest and the highest factor on one field of a term."""

    low: float
    high: float
    shared_factor: str | None = None
    """The name of a second factor, which several fields share."""
    max_value: float = np.inf


# Study files store the names of the shared factors and of the fields.
_SHARED_RANGES = {"strength": (-2.0, 1.5), "scale": (-1.5, 1.5), "floor": (-1.5, 2.5)}
"""Some fields vary together, because the result depends far more on the ratios between terms than on one term."""
_BIAS_FRACTION_RANGE = (-0.25, 1.25)

_DEFAULT_RANGE = ParameterRange(-1.5, 1.5)
_WEIGHT_RANGE = ParameterRange(-1.5, 1.5, "strength")
_NARROW_WEIGHT_RANGE = ParameterRange(-0.5, 0.5, "strength")
_WIDTH_RANGE = ParameterRange(-0.5, 0.5, "scale")
_SHARED_FLOOR_RANGE = ParameterRange(0, 0, "floor")
_FLOOR_RANGE = ParameterRange(-2, 2, max_value=1)

_TERM_RANGES: dict[type[Term], dict[str, ParameterRange]] = {
    Refiner: {"weight": ParameterRange(-1.75, 0.6)},
    Smoothness: {"sigma": ParameterRange(-1.5, 0.4), "weight": _WEIGHT_RANGE},
    Appearance: {"sigma": _WIDTH_RANGE, "color_sigma": _DEFAULT_RANGE, "weight": _NARROW_WEIGHT_RANGE},
    LookAlikes: {
        "sigma": ParameterRange(0, 0, "scale"),
        "color_sigma": _DEFAULT_RANGE,
        "weight": ParameterRange(0, 0, "strength"),
        "floor": _SHARED_FLOOR_RANGE,
    },
    Balance: {"reach": _WIDTH_RANGE, "weight": ParameterRange(-1.0, 0.25, "strength"), "floor": _SHARED_FLOOR_RANGE},
    KeepArea: {"reach": _WIDTH_RANGE, "rate": _DEFAULT_RANGE},
    Contrast: {"weight": _WEIGHT_RANGE, "color_sigma": _DEFAULT_RANGE, "floor": _FLOOR_RANGE},
    Affinity: {
        "distances": _WIDTH_RANGE,
        "weight": _NARROW_WEIGHT_RANGE,
        "color_sigma": _DEFAULT_RANGE,
        "floor": _SHARED_FLOOR_RANGE,
    },
    Superpixels: {"size": ParameterRange(-2, 2), "weight": _WEIGHT_RANGE, "floor": _FLOOR_RANGE},
    ObjectCues: {
        "weight": ParameterRange(-4, 2),
        "validity_weight": _DEFAULT_RANGE,
        "min_score": ParameterRange(-1.3, 0.9, max_value=0.99),
    },
}


def create_optional_terms(names: Collection[str], start: CRF) -> tuple[Term, ...]:
    """Return the named terms that `start` lacks, with their initial parameters."""
    kernel = next((term for term in start.terms if isinstance(term, Appearance | LookAlikes)), Appearance(12, 15, 1))
    terms = [Contrast(), Superpixels(), Appearance(kernel.sigma, kernel.color_sigma, 1), KeepArea(kernel.halo / 2, 0.5)]
    terms_by_name = {name: term for name, term_type in TERMS.items() for term in terms if type(term) is term_type}
    requested = [name.strip().lower().replace("-", "_") for name in ([names] if isinstance(names, str) else names)]
    if unknown_names := [name for name in requested if name not in terms_by_name]:
        raise InputError(
            f"There is no term {unknown_names[0]!r} to add. add= takes: {', '.join(terms_by_name)}.", parameter="add"
        )
    start_types = {type(term) for term in start.terms}
    return tuple(term for name, term in terms_by_name.items() if name in requested and type(term) not in start_types)


@dataclass(frozen=True)
class SearchSpace:
    """A point holds base-2 logarithms of factors, a fraction of `biases`, and a switch for each optional term."""

    start: CRF
    biases: tuple[float, ...]
    """The best biases without a CRF. A CRF moves the same boundaries, so its optimum is usually a fraction of them."""
    optional_terms: tuple[Term, ...] = ()

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The bounds of each coordinate."""
        ranges = {"temperature": (-1.0, 1.0), "iterations": (-1.0, 1.0)}
        for index, term in enumerate((*self.start.terms, *self.optional_terms)):
            for name, (low, high, shared_factor, _) in _get_parameter_ranges(term).items():
                if shared_factor:
                    ranges[shared_factor] = _SHARED_RANGES[shared_factor]
                if low < high:
                    ranges[f"{index}.{name}"] = float(low), float(high)
        ranges |= dict.fromkeys(self._switch_names, (-1.0, 1.0))
        return ranges | ({"bias": _BIAS_FRACTION_RANGE} if any(self.biases) else {})

    @property
    def _switch_names(self) -> list[str]:
        return [f"{len(self.start.terms) + index}.on" for index in range(len(self.optional_terms))]

    @property
    def origin(self) -> dict[str, float]:
        """The point whose settings are `start`."""
        return dict.fromkeys(self.ranges, 0.0)

    def create_crf(self, point: Mapping[str, float]) -> CRF:
        terms = []
        for index, term in enumerate((*self.start.terms, *self.optional_terms)):
            values = {}
            for name, parameter_range in _get_parameter_ranges(term).items():
                exponent = point.get(f"{index}.{name}", 0) + point.get(parameter_range.shared_factor or "", 0)
                values[name] = _scale_value(getattr(term, name), exponent, parameter_range.max_value)
            if point.get(f"{index}.on", 1) > 0:
                terms.append(replace(term, **values))  # type: ignore[type-var]
        start_bias = 0 if self.start.bias is None else self.start.bias
        bias = np.add(start_bias, np.multiply(self.biases, point.get("bias", 0)))
        return self.start.replace(
            terms=tuple(terms),
            temperature=_scale_value(self.start.temperature, point["temperature"]),
            iterations=max(1, round(self.start.iterations * 2 ** point["iterations"])),
            bias=tuple((bias / 2 ** point["temperature"]).round(3).tolist()) if bias.any() else None,
        )

    def list_initial_points(self, seed: int) -> list[dict[str, float]]:
        """Return the origin, steps along the main axes, and random neighbors, which outperform uniform samples."""
        ranges, generator = self.ranges, np.random.default_rng(seed)
        steps: list[dict[str, float]] = [{}, {"bias": 0.5}, {"bias": 1, "strength": -1}, {"strength": -1}]
        steps += [{"strength": 0.7}, {"scale": -0.7}, {"scale": 0.7}, *({name: 0.5} for name in self._switch_names)]
        for _ in range(9):
            steps.append({name: generator.normal(0, (high - low) / 6) for name, (low, high) in ranges.items()})
        points = [{name: float(np.clip(step.get(name, 0), *ranges[name])) for name in ranges} for step in steps]
        return [point for index, point in enumerate(points) if point not in points[:index]]


def _get_parameter_ranges(term: Any) -> dict[str, ParameterRange]:
    ranges = _TERM_RANGES.get(type(term), {"weight": _WEIGHT_RANGE})
    defined_names = {field.name for field in fields(term) if getattr(term, field.name) is not None}
    return {name: parameter_range for name, parameter_range in ranges.items() if name in defined_names}


def _scale_value(value: Any, exponent: float, max_value: float = np.inf) -> Any:
    """Return `value * 2**exponent` to three significant digits, which keeps settings files readable."""
    if isinstance(value, tuple):
        return tuple(_scale_value(item, exponent, max_value) for item in value)
    return min(float(f"{value * 2**exponent:.3g}"), max_value) if exponent else value
