"""The energy terms of a CRF, one per module."""

from crispseg.crf.terms.affinity import Affinity
from crispseg.crf.terms.appearance import Appearance
from crispseg.crf.terms.balance import Balance
from crispseg.crf.terms.base import Term
from crispseg.crf.terms.contrast import Contrast
from crispseg.crf.terms.keep_area import KeepArea
from crispseg.crf.terms.look_alikes import LookAlikes
from crispseg.crf.terms.object_cues import ObjectCues
from crispseg.crf.terms.refiner import Refiner
from crispseg.crf.terms.smoothness import Smoothness
from crispseg.crf.terms.superpixels import Superpixels

TERMS: dict[str, type[Term]] = {
    "smoothness": Smoothness,
    "appearance": Appearance,
    "look_alikes": LookAlikes,
    "balance": Balance,
    "keep_area": KeepArea,
    "contrast": Contrast,
    "affinity": Affinity,
    "superpixels": Superpixels,
    "object_cues": ObjectCues,
    "refiner": Refiner,
}
"""Maps the "kind" in settings files to the term. These names must never change."""

__all__ = [
    "TERMS",
    "Affinity",
    "Appearance",
    "Balance",
    "Contrast",
    "KeepArea",
    "LookAlikes",
    "ObjectCues",
    "Refiner",
    "Smoothness",
    "Superpixels",
    "Term",
]
