"""pydensecrf's names, argument order, defaults and results, on the engine that `refine` uses."""

from crispseg.compat.pydensecrf import densecrf, eigen, utils

__all__ = ["densecrf", "eigen", "utils"]
