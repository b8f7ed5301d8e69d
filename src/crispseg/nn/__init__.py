"""Segmentation networks, and the CRF as a layer. Requires the [torch] extra."""

import lazy_loader

from crispseg.utils.errors import require_extra

with require_extra("torch", "Running or training a network"):
    import torch  # noqa: F401

# The names load on first use, because CRFLayer imports Numba, which a network does not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
