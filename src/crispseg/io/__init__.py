"""Reading and writing images, masks and scores in the formats that users save."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
