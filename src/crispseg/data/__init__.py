"""Labeled data sets in the formats that annotation tools export."""

import lazy_loader

# The names in __init__.pyi load on first use, because refining one file needs none of the format readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
