"""Refining one image, volume or set of points."""

from crispseg.refinement.api import choose_crf, refine, refine_points
from crispseg.refinement.foregrounds import box_foregrounds
from crispseg.refinement.regions import superpixels
from crispseg.refinement.result import Refinement
from crispseg.refinement.unary import upsample_scores

__all__ = ["Refinement", "box_foregrounds", "choose_crf", "refine", "refine_points", "superpixels", "upsample_scores"]
