import numpy as np
from scipy import ndimage


def create_blob_sample(shape, label_count=3, channel_count=3, seed=0):
    """Return an image of blobs with one color per label, and logits whose boundaries are offset by 2 pixels."""
    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(label_count, *shape)).astype(np.float32), (0, *[7] * len(shape)))
    image = rng.uniform(40, 210, (label_count, channel_count))[fields.argmax(0)] + rng.normal(
        0, 6, (*shape, channel_count)
    )
    return image.clip(0, 255).astype(np.uint8), np.roll(fields, 2, -1) * (3 / fields.std())
