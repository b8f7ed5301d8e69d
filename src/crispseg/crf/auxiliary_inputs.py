"""Keeping a CRF's terms consistent with the auxiliary inputs: detections, segments and guide features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from crispseg.core.guide_image import GuideImage
from crispseg.core.inputs import PreparedInputs
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.crf.terms import Affinity, Contrast, ObjectCues, Superpixels, Term
from crispseg.utils.errors import InputError

_DEFAULT_TERMS: dict[str, type[Term]] = {"guide": Contrast, "segments": Superpixels, "detections": ObjectCues}
"""The term that the automatic settings add for each auxiliary input."""


def add_auxiliary_terms(guide_image: GuideImage, crf: CRF) -> CRF:
    """Return `crf` with a default term for each auxiliary input that none of its terms reads."""
    missing_terms = _find_missing_terms(guide_image, crf)
    return crf.replace(terms=(*crf.terms, *(term() for term in missing_terms))) if missing_terms else crf


def add_object_cues(crf: CRF) -> CRF:
    """Return `crf` with an `ObjectCues` term, unless it has one."""
    has_object_cues = any(isinstance(term, ObjectCues) for term in crf.terms)
    return crf if has_object_cues else crf.replace(terms=(*crf.terms, ObjectCues()))


def list_unused_model_outputs(crf: CRFSpec) -> list[str]:
    """Return the names of a model's auxiliary outputs that `crf` does not read.

    The automatic settings read detections. A model's guide is trained for `Affinity`, so no other term gets it.
    """
    settings = parse_crf(crf)
    term_types = {ObjectCues} if settings is None else set(map(type, settings.terms))
    return [name for name, term in (("detections", ObjectCues), ("guide", Affinity)) if term not in term_types]


def filter_model_arguments(crf: CRFSpec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's `arguments` for `refine` without the auxiliary outputs that `crf` does not read."""
    unused_names = list_unused_model_outputs(crf)
    return {name: value for name, value in arguments.items() if name not in unused_names}


def filter_model_inputs(crf: CRFSpec, inputs: PreparedInputs, keep: tuple[str, ...] = ()) -> PreparedInputs:
    """Apply `filter_model_arguments` to prepared inputs. The inputs named in `keep` are never dropped."""
    dropped: dict[str, Any] = {name: None for name in list_unused_model_outputs(crf) if name not in keep}
    return replace(inputs, guide_image=replace(inputs.guide_image, **dropped))


def check_auxiliary_inputs_used(guide_image: GuideImage, crf: CRF) -> None:
    """Raise `InputError` if no term of `crf` reads one of the auxiliary inputs."""
    for term in _find_missing_terms(guide_image, crf):
        raise InputError(
            f"{term.auxiliary_input}= was given, but the CRF has no {term.__name__} term, so it would change nothing. "
            f"Add {term.__name__}() to its terms.",
            parameter=term.auxiliary_input,
        )


def _find_missing_terms(guide_image: GuideImage, crf: CRF) -> list[type[Term]]:
    used_names = {term.auxiliary_input for term in crf.terms}
    return [
        term
        for name, term in _DEFAULT_TERMS.items()
        if name not in used_names and getattr(guide_image, name) is not None
    ]
