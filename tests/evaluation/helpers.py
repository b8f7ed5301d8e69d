import numpy as np
from PIL import Image

from crispseg import LabelSet
from crispseg.data import Dataset

LABELS = LabelSet(["sea", "land", "sun"])
COLORS = np.array([[40, 60, 200], [60, 180, 70], [220, 50, 40]])


def create_scenes(count=8, shift=(1, 2), labels=LABELS, format_name="scene{}".format):
    """Return a data set of three flat regions, and probabilities whose argmax is the ground truth moved by `shift`."""
    samples, probs = [], []
    for seed in range(count):
        generator, (y, x) = np.random.default_rng(seed), np.mgrid[:24, :32]
        truth = (x >= generator.integers(7, 12)).astype(np.uint8)
        truth[(y - 12) ** 2 + (x - 21) ** 2 < generator.integers(36, 60)] = 2
        image = (COLORS[truth] + generator.integers(-4, 5, (24, 32, 3))).astype(np.uint8)
        samples.append((format_name(seed), image, truth))
        probs.append(np.where(np.arange(3)[:, None, None] == np.roll(truth, shift, (0, 1)), 0.7, 0.15))
    return Dataset.from_samples(samples, labels), probs


def write_scenes(directory, count=8, **options):
    dataset, probs = create_scenes(count, **options)
    for subdirectory in ("data/images", "data/masks", "probs", "predicted"):
        (directory / subdirectory).mkdir(parents=True)
    for sample, planes in zip(dataset, probs, strict=True):
        Image.fromarray(sample.image).save(directory / f"data/images/{sample.name}.png")
        Image.fromarray(sample.mask).save(directory / f"data/masks/{sample.name}.png")
        Image.fromarray(planes.argmax(0).astype(np.uint8)).save(directory / f"predicted/{sample.name}.png")
        np.save(directory / f"probs/{sample.name}.npy", planes)
    return dataset, probs


def create_lesion_cases():
    """Return five volumes, one with a large lesion and four with a small one, and masks that miss the small ones."""
    samples, predictions = [], []
    for index in range(5):
        truth = np.zeros((20, 24, 22), np.uint8)
        truth[(slice(3, 17) if index == 0 else slice(8, 10),) * 3] = 1
        image = (100 * truth + np.random.default_rng(index).normal(0, 10, truth.shape)).astype(np.int16)
        samples.append((f"patient{index}", image, truth))
        predictions.append(truth if index == 0 else np.zeros_like(truth))
    return Dataset.from_samples(samples, LabelSet(["background", "lesion"])), predictions


def write_geotiff(path, pixels, easting=0, nodata=None):
    """Write a channels-last raster with 1 m pixels, whose left edge is `easting` meters from a fixed origin."""
    import rasterio

    path.parent.mkdir(parents=True, exist_ok=True)
    channels = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    transform = rasterio.Affine(1, 0, 500_000 + easting, 0, -1, 4_000_000)
    profile = {"count": len(channels), "height": pixels.shape[0], "width": pixels.shape[1], "dtype": pixels.dtype}
    with rasterio.open(path, "w", "GTiff", crs="EPSG:32633", transform=transform, nodata=nodata, **profile) as file:
        file.write(channels)
