"""Refining files and arrays within a memory limit, in overlapping tiles where necessary."""

from crispseg.tiling.api import refine_tiled
from crispseg.tiling.files import refine_file
from crispseg.tiling.refiner import TiledRefinement

__all__ = ["TiledRefinement", "refine_file", "refine_tiled"]
