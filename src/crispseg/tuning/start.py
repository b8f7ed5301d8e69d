"""The settings at which a search starts."""

from collections.abc import Collection
from statistics import mode

import numpy as np

from crispseg.crf.auto import select_crf
from crispseg.crf.auto.default import find_refiner
from crispseg.crf.auxiliary_inputs import add_auxiliary_terms, add_object_cues
from crispseg.crf.model import CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.crf.terms import Refiner, Term
from crispseg.tuning.space import create_optional_terms
from crispseg.tuning.tuning_set import TuningSet

_MAX_PROBED_COUNT = 15


def select_start(requested: CRF | None, tuning_set: TuningSet, *, allow_refiner: bool = True) -> CRF:
    """Return the `requested` settings, with `ObjectCues` if there are detections, or else automatic settings.

    These are the typical rule-based settings, or `Refiner` if most images get it by default and it scores higher.
    """
    if requested is not None and requested.terms:
        has_detections = tuning_set.samples[0].get_inputs(None).guide_image.detections is not None
        return add_object_cues(requested) if has_detections else requested
    rule_based_crf = select_typical_crf(tuning_set)
    if not allow_refiner or not _is_refiner_default(tuning_set):
        return rule_based_crf
    candidates = rule_based_crf.replace(terms=(Refiner(),)), rule_based_crf
    return max(candidates, key=lambda crf: list(tuning_set.iterate_objectives(crf))[-1])


def list_optional_terms(
    names: Collection[str], requested: CRF | None, start: CRF, tuning_set: TuningSet
) -> tuple[Term, ...]:
    """Return the named terms, and the rule-based terms if `select_start` preferred `Refiner` to them."""
    is_automatic_refiner = not (requested and requested.terms) and find_refiner(start) is not None
    rule_based_terms = select_typical_crf(tuning_set).terms if is_automatic_refiner else ()
    return *rule_based_terms, *create_optional_terms(names, start.replace(terms=(*start.terms, *rule_based_terms)))


def _is_refiner_default(tuning_set: TuningSet) -> bool:
    if any(predicted.sample.mask.ndim != 2 for predicted in tuning_set.samples):
        return False
    samples = tuning_set.samples[:_MAX_PROBED_COUNT]
    return 2 * sum(find_refiner(resolve_crf(predicted.get_inputs(None))) is not None for predicted in samples) > len(
        samples
    )


def select_typical_crf(tuning_set: TuningSet) -> CRF:
    """Return the rule-based settings of the image whose settings are nearest to the median of all images."""
    all_inputs = (predicted.get_inputs(None) for predicted in tuning_set.samples)
    crfs = [
        add_auxiliary_terms(inputs.guide_image, select_crf(inputs.guide_image, inputs.scores)) for inputs in all_inputs
    ]
    # An image without the object, or with another kind of scores, has atypical terms and must not be selected.
    term_types = [tuple(map(type, crf.terms)) for crf in crfs]
    typical_types = mode(term_types)
    typical_crfs = [crf for crf, types in zip(crfs, term_types, strict=True) if types == typical_types]
    log_values = np.log([_list_parameter_values(crf) for crf in typical_crfs])
    return typical_crfs[int(np.abs(log_values - np.median(log_values, axis=0)).sum(axis=1).argmin())]


def _list_parameter_values(crf: CRF) -> list[float]:
    names = ("sigma", "color_sigma", "weight", "floor")
    return [crf.temperature, *(np.max(getattr(term, name, 1)) for term in crf.terms for name in names)]
