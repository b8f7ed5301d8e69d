"""`resolve_crf`: from the `crf` argument and the prepared inputs to concrete settings."""

from crispseg.core.inputs import PreparedInputs
from crispseg.crf.auto import ArraySampler
from crispseg.crf.auto.default import apply_max_boundary_error, select_default_crf
from crispseg.crf.auxiliary_inputs import add_auxiliary_terms, check_auxiliary_inputs_used
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_crf


def resolve_crf(inputs: PreparedInputs, crf: CRFSpec = None, max_boundary_error: float | None = None) -> CRF:
    """Return the settings that `crf` names, or select the automatic settings for `inputs`.

    Raise `InputError` if the settings would ignore one of the auxiliary inputs.
    """
    image, settings = inputs.guide_image, parse_crf(crf)
    if settings is not None:
        check_auxiliary_inputs_used(image, settings)
    if max_boundary_error is not None:
        settings = apply_max_boundary_error(settings, max_boundary_error)
    return add_auxiliary_terms(image, settings or select_default_crf(ArraySampler(image, inputs.scores), image))
