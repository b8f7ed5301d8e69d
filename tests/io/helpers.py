import nibabel
import numpy as np
import rasterio
import SimpleITK as sitk
from hypothesis import strategies as st
from PIL import Image

from crispseg.io import read_mask
from crispseg.tiling import refine_file

TRANSFORM = rasterio.Affine(0.5, 0, 733601, 0, -0.5, 3725139)
AFFINE = np.array([[0, -0.8, 0, 90], [0.9, 0, 0, -120], [0, 0, 3, -70], [0, 0, 0, 1]])


def write_geotiff(path, channels, mask=None, scale=None, offset=0, **profile):
    """Write (C, H, W) values, by default with TRANSFORM."""
    count, height, width = channels.shape
    profile = {"transform": TRANSFORM, "crs": "EPSG:32616", **profile}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=channels.dtype, **profile) as file:
        file.write(channels)
        if scale is not None:
            file.scales, file.offsets = (scale,) * count, (offset,) * count
        if mask is not None:
            file.write_mask(mask)
    return path


def write_nifti(path, values, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def create_window_strategy(shape):
    def create_slice_strategy(size):
        return st.tuples(st.integers(0, size - 1), st.integers(1, size)).map(lambda s: slice(s[0], s[0] + s[1]))

    return st.tuples(*map(create_slice_strategy, shape))


def write_itk(path, values, affine=AFFINE):
    """Write (x, y, z) values with a RAS affine through SimpleITK."""
    image, lps_affine = sitk.GetImageFromArray(values.T), np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps_affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps_affine[:3, 3].tolist())
    sitk.WriteImage(image, str(path))
    return path


def write_photo(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif, quality=95)
    return path


def create_disc(shape, center, radius):
    axes = np.ogrid[tuple(map(slice, shape))]
    return sum((axis - position) ** 2 for axis, position in zip(axes, center, strict=True)) < radius**2


def create_sample(shape=(48, 64), center=(18, 22), radius=13):
    """Return a noisy uint8 image of an off-center disc or ball, its mask, and sigmoid logits. 2-D images are RGB."""
    axes = np.ogrid[tuple(map(slice, shape))]
    distances = np.sqrt(sum((axis - position) ** 2 for axis, position in zip(axes, center, strict=True)))
    truth = distances < radius
    colors = np.array([[40, 60, 200], [220, 50, 40]] if len(shape) == 2 else [40, 200])[truth.astype(int)]
    image = (colors + np.random.default_rng(0).integers(-4, 5, colors.shape)).astype(np.uint8)
    return image, truth, (2 * (radius - distances) - 0.01).clip(-6, 6).astype(np.float32)


def compute_iou(prediction, truth):
    return (prediction & truth).sum() / (prediction | truth).sum()


def refine_to_array(image_path, suffix=".tif", **arguments):
    output_path = image_path.with_name(f"output{suffix}")
    refine_file(image_path, output_path, force=True, **arguments)
    return read_mask(output_path)
