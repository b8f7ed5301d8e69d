"""Training of a `Segmenter` or a `Detector` on labeled images. Training requires the [torch] extra."""

import lazy_loader

from crispseg.utils.errors import require_extra

# The names load on first use, so that settings can be read and displayed without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = require_extra("torch", "Training")(__getattr__)
