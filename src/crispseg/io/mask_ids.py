"""`read_mask`: the ids of a mask file that needs no class table."""

import numpy as np

from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.mask_decoding.encoding import infer_encoding
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.io.masks import MASK_KEYS, load_mask
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

_MAX_RINGING = 64
_MAX_EDGE_FRACTION = 0.1
"""The fraction of a binary JPEG that may be more than `_MAX_RINGING` levels from black and white."""


def read_mask(source: FilePath | bytes) -> np.ndarray:
    """Read a mask's palette indices or gray values. A black and white JPEG is restored to 0 and 255.

    Nodata pixels hold the declared nodata value if that is an integer, and otherwise -1.
    """
    raster = open_raster(source, preferred_keys=MASK_KEYS, with_position=False)
    mask = load_mask(raster)
    if mask.lossy and mask.values.min() < mask.values.max():
        return _decode_binary_jpeg(raster, mask.values)
    if mask.is_color:
        raise InputError(f"{mask.path} holds colors, not ids. Read it with open_dataset, which maps colors to classes.")
    return mask.fill_nodata()


def _decode_binary_jpeg(raster: Raster, stored: np.ndarray) -> np.ndarray:
    encoding = infer_encoding(compute_histogram([raster]))
    decoder = MaskDecoder(encoding.ids, encoding.label_count, encoding.by_color, encoding.unmapped_policy)
    levels = (decoder(raster) > 0) * np.uint8(255)
    errors = np.abs(np.atleast_3d(stored).astype(np.int16) - levels[..., None]).max(axis=-1)
    if encoding.label_count > 2 or np.mean(errors > _MAX_RINGING) > _MAX_EDGE_FRACTION:
        raise InputError(
            f"{raster.path} is a JPEG mask that is not just black and white, and compression has changed its values. "
            "Save masks as PNG, or read it with open_dataset."
        )
    return levels
