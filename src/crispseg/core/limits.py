"""The input size limits, which are checked before memory is allocated."""

from crispseg.utils.errors import InputError

MAX_PIXELS = 1 << 28
"""Pixels or voxels held in memory at once (16384 x 16384). Larger rasters are refined in tiles."""

MAX_RASTER_PIXELS = 1 << 40
"""Pixels or voxels of a raster that is refined in tiles."""

MAX_SCORES = 1 << 32
"""Pixels times labels held in memory at once."""

MAX_FEATURE = 1 << 20
"""The largest position or color, in sigmas from 0. Beyond it, float32 cannot locate a point on the lattice."""

MAX_LABELS = 1 << 16
MAX_CHANNELS = 1 << 10


def check_limit(count: int, limit: int, description: str, fix: str) -> None:
    """Raise `InputError` if `count` exceeds `limit`. `description` names what is counted, and `fix` the remedy."""
    if count > limit:
        raise InputError(f"Got {count:,} {description}, but the limit is {limit:,}. {fix}")
