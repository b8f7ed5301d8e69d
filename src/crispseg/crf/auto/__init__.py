"""The automatic settings, which `refine` uses when it is given no `crf`."""

from crispseg.crf.auto.sampling import ArraySampler, PixelSample, PixelSampler
from crispseg.crf.auto.selection import select_crf

__all__ = ["ArraySampler", "PixelSample", "PixelSampler", "select_crf"]
