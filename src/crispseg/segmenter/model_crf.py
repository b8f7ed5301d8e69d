"""The CRF that a model stores. Numba is imported only for a model that has CRF settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from crispseg.crf.model import CRF
    from crispseg.crf.parsing import CRFSpec

type ModelCRF = CRF | Literal["auto"] | None
"""Fixed settings, the automatic settings, or no CRF."""


def parse_model_crf(crf: CRFSpec | dict[str, Any]) -> ModelCRF:
    """Parse `crf`, where None means no CRF. Presets and files are resolved, so that a saved model keeps its values."""
    if crf is None:
        return None
    from crispseg.crf.model import CRF
    from crispseg.crf.parsing import NO_CRF, parse_crf

    settings = CRF.from_dict(crf) if isinstance(crf, dict) else parse_crf(crf)
    if settings is None:
        return "auto"
    return None if settings is NO_CRF else settings


def is_fitted_with_detections(crf: ModelCRF) -> bool:
    """Whether `crf` has class biases that offset an `ObjectCues` term, as joint training and tuning produce."""
    if crf is None or isinstance(crf, str) or crf.bias is None:
        return False
    return any(term.auxiliary_input == "detections" for term in crf.terms)
