"""`CRF`: a refinement's settings, their JSON form and the named presets."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, InstanceOf

from crispseg.crf.settings import FloatVector, PositiveFloat, Replaceable, define_settings
from crispseg.crf.terms import TERMS, Appearance, Smoothness, Term
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

FORMAT, FORMAT_VERSION = "crispseg-crf", 1

# Smoothness (sigma, weight), Appearance (sigma, color_sigma, weight), iterations, normalization.
_PRESETS: dict[str, Any] = {
    "short-range": ((1, 1), (7, 10, 6), 5, "symmetric"),
    "pydensecrf": ((3, 3), (80, 13, 10), 5, "symmetric"),
    "deeplab": ((1, 3), (67, 3, 4), 10, "symmetric"),
    "psa": ((3, 3), (80, 13, 10), 10, "symmetric"),
    "irn": ((3, 3), (50, 5, 10), 10, "symmetric"),
    "cutler": ((3, 7), (50, 5, 10), 10, "symmetric"),
    "stego": ((1, 3), (67, 3, 4), 10, "symmetric"),
    "manga": ((1, 3), (23, 7, 20), 5, "none"),
}


@define_settings
class CRF(Replaceable):
    """The settings of a refinement: a frozen value that can be compared, pickled and saved.

    Parameters
    ----------
    terms : sequence of terms
        With none, only `temperature` and `bias` apply.
    iterations : int
        The number of mean-field updates. Run time is proportional to it.
    temperature : float
        Logits are divided by it. Above 1, they weigh less against the terms.
    bias : one float for each label, optional
        Added to the logits after that.

    Examples
    --------
    >>> crf = CRF([Smoothness(sigma=1, weight=1), Appearance(sigma=7, color_sigma=10, weight=6)])
    >>> CRF.from_dict(crf.to_dict()) == crf == CRF.preset("short-range")
    True
    """

    terms: tuple[InstanceOf[Term], ...]
    iterations: Annotated[int, Field(ge=0, le=10_000)] = 5
    temperature: PositiveFloat = 1.0
    bias: FloatVector | None = None

    @staticmethod
    def presets() -> tuple[str, ...]:
        """Return the names that `preset` accepts."""
        return tuple(_PRESETS)

    @classmethod
    def preset(cls, name: str) -> "CRF":
        """Return the settings of a well-known project, with its iteration count."""
        if not isinstance(name, str) or name.lower() not in _PRESETS:
            raise InputError(f"There is no preset {name!r}. The presets are {', '.join(_PRESETS)}.")
        smoothness, appearance, iterations, mode = _PRESETS[name.lower()]
        return cls(
            (Smoothness(*smoothness, normalization=mode), Appearance(*appearance, normalization=mode)), iterations
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the versioned, JSON-serializable form that `save` writes."""
        body = asdict(self.replace(terms=())) | {"terms": [_serialize_term(term) for term in self.terms]}
        return {"format": FORMAT, "version": FORMAT_VERSION, **body}

    @classmethod
    def from_dict(cls, data: Any) -> "CRF":
        """Create settings from the result of `to_dict`."""
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f'CRF settings must be an object with "format": "{FORMAT}", as CRF.save writes them.')
        body = {key: value for key, value in data.items() if key not in ("format", "version")}
        if data.get("version") != FORMAT_VERSION:
            raise InputError(
                f"These CRF settings have format version {data.get('version')!r}, but this crispseg reads version "
                f"{FORMAT_VERSION}. If a newer crispseg wrote them, upgrade."
            )
        if isinstance(body.get("terms"), list | tuple):
            body["terms"] = [_deserialize_term(term) for term in body["terms"]]
        return cls(**body)

    def save(self, path: FilePath) -> None:
        """Write the settings as JSON, atomically."""
        with write_atomically(path) as partial:
            partial.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: FilePath) -> "CRF":
        """Read settings that `save` or `crispseg tune` wrote."""
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read CRF settings from {path}: {error}") from error


def _serialize_term(term: Any) -> dict[str, Any]:
    """Serialize `term`. Unset options are omitted, so that a new option changes no stored model's digest."""
    kinds = {term: kind for kind, term in TERMS.items()}
    optional = {item.name for item in fields(term) if "stored_if_set" in item.metadata}
    values = {name: value for name, value in asdict(term).items() if value is not None or name not in optional}
    return {"kind": kinds[type(term)], **values}


def _deserialize_term(data: Any) -> Term:
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind not in TERMS:
        raise InputError(f'Each term needs a "kind" out of {", ".join(TERMS)}, but one is {data!r:.80}.')
    return TERMS[kind](**{key: value for key, value in data.items() if key != "kind"})
