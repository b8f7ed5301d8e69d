import json

import numpy as np
from PIL import Image

COLORS = np.array([[40, 60, 200], [60, 180, 70], [220, 50, 40]], np.uint8)


def create_mask(seed=0, shape=(24, 32)):
    """Return three regions: two rectangles, and a disc whose position depends on `seed`."""
    y, x = np.mgrid[: shape[0], : shape[1]]
    mask = (x >= 10).astype(np.uint8)
    mask[(y - 12) ** 2 + (x - 19 - seed % 4) ** 2 < 49] = 2
    return mask


def create_image(seed=0, shape=(24, 32)):
    noise = np.random.default_rng(seed).integers(-20, 21, (*shape, 3))
    return (COLORS[create_mask(seed, shape)] + noise).astype(np.uint8)


def save_image(path, pixels, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pillow_image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))
    if palette is not None:
        pillow_image.putpalette(np.asarray(palette, np.uint8).tobytes())
    pillow_image.save(path, **options)
    return path


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def create_dataset_directory(root, masks, suffix=".png", **options):
    """Write `images/N.png` and `masks/N.png` for each of `masks`."""
    for index, mask in enumerate(masks):
        save_image(root / "images" / f"{index}.png", create_image(index, np.shape(mask)[:2]))
        save_image(root / "masks" / f"{index}{suffix}", mask, **options)
    return root


def read_masks(dataset):
    return [sample.mask for sample in dataset]


def assert_masks(dataset, expected):
    assert len(dataset) == len(expected)
    for index, expected_mask in enumerate(expected):
        np.testing.assert_array_equal(dataset[index].mask, expected_mask)
        np.testing.assert_array_equal(dataset.read_mask(index), expected_mask)


LARGE, SMALL = [4, 2, 28, 2, 28, 20, 4, 20], [8, 6, 16, 6, 16, 12, 8, 12]


def create_box_mask(large=1, small=2):
    mask = np.zeros((24, 32), np.uint8)
    mask[2:20, 4:28], mask[6:12, 8:16] = large, small
    return mask


MASKS = [create_mask(seed) for seed in range(3)]


def write_samples(root, image, mask, seeds=range(3)):
    for seed in seeds:
        save_image(root / image.format(seed), create_image(seed))
        save_image(root / mask.format(seed), create_mask(seed))
    return root


def write_geotiff(path, values, origin=(500_000, 4_000_000), crs="EPSG:32633", nodata=None):
    """Write (H, W[, C]) `values` with 1 m pixels and the top left corner at `origin`."""
    import rasterio

    channels = np.moveaxis(np.atleast_3d(values), -1, 0)
    profile = dict(zip(("count", "height", "width"), channels.shape, strict=True))
    transform = rasterio.Affine(1, 0, origin[0], 0, -1, origin[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", dtype=channels.dtype, transform=transform, crs=crs, nodata=nodata, **profile
    ) as file:
        file.write(channels)
    return path
