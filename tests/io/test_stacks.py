import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg.io import open_raster, write_mask
from crispseg.io.inputs import read_refine_arguments
from crispseg.utils.errors import InputError
from tests.io.helpers import AFFINE, create_sample, write_itk, write_nifti

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WRITERS = {"plain": {}, "imagej": {"imagej": True}, "ome": {"ome": True}}


def create_stack(depth):
    volume, truth, logits = create_sample((depth, 40, 48), (0 if depth < 5 else depth // 2, 18, 22), 9)
    return volume, {"labels": truth.astype(np.uint8), "logits": logits}


def save_array(path, values, writer):
    if writer == "npy":
        np.save(path.with_suffix(".npy"), values)
        return path.with_suffix(".npy")
    tifffile.imwrite(path.with_suffix(".tif"), values, **WRITERS[writer])
    return path.with_suffix(".tif")


def read_pair(directory, image, kind, scores, image_writer, scores_writer, **options):
    paths = (
        save_array(directory / "image", image, image_writer),
        save_array(directory / "scores", scores, scores_writer),
    )
    return read_refine_arguments(paths[0], kind, paths[1], **options)


@pytest.mark.parametrize("scores_writer", [*WRITERS, "npy"])
@pytest.mark.parametrize("image_writer", WRITERS)
@pytest.mark.parametrize("content", ["labels", "logits", "planes"])
def test_stack_with_default_tags_is_volume(tmp_path, content, image_writer, scores_writer):
    volume, arrays = create_stack(20)
    kind = "logits" if content == "planes" else content
    scores = np.stack([-arrays[kind], arrays[kind]]) if content == "planes" else arrays[kind]
    arguments = read_pair(tmp_path, volume, kind, scores, image_writer, scores_writer)
    assert arguments["channel_axis"] is None
    assert_array_equal(arguments["image"], volume)
    assert_array_equal(arguments[kind], scores)


@pytest.mark.parametrize("depth", [3, 4])
def test_thin_volume_stored_as_rgb_is_volume(tmp_path, depth):
    volume, arrays = create_stack(depth)
    labels = arrays["labels"] * 2
    labels[0, :5] = 1
    assert_array_equal(read_pair(tmp_path, volume, "labels", labels, "plain", "plain")["labels"], labels)


@pytest.mark.parametrize("kind", ["labels", "logits"])
def test_ambiguous_planes_require_channel_axis(tmp_path, kind):
    volume, arrays = create_stack(3)
    scores = arrays[kind] * 255 if kind == "labels" else arrays[kind]
    with pytest.raises(InputError, match="channels or slices"):
        read_pair(tmp_path, volume, kind, scores, "plain", "plain")
    assert_array_equal(read_pair(tmp_path, volume, kind, scores, "plain", "plain", channel_axis=None)[kind], scores)


@pytest.mark.parametrize("writer", [*WRITERS, "npy"])
@pytest.mark.parametrize("channel_count", [3, 6])
def test_channels_stay_channels_beside_as_many_labels(tmp_path, channel_count, writer):
    image = np.random.default_rng(0).integers(0, 255, (channel_count, 40, 48), np.uint8)
    logits = np.moveaxis(np.eye(channel_count, dtype=np.float32)[np.indices((40, 48))[1] * channel_count // 48], -1, 0)
    arguments = read_pair(tmp_path, image, "logits", logits, "imagej", writer)
    assert arguments["image"].shape == (40, 48, channel_count)
    assert_array_equal(arguments["logits"], logits)


def test_planar_color_mask_stays_color_mask(tmp_path):
    image, truth, _ = create_sample()
    colors = np.array([[0, 0, 0], [128, 64, 0]], np.uint8)[truth.astype(int)]
    arguments = read_pair(tmp_path, np.moveaxis(image, -1, 0), "labels", np.moveaxis(colors, -1, 0), "plain", "plain")
    assert_array_equal(arguments["labels"] > 0, truth)


def test_stack_with_default_tags_keeps_spacing(tmp_path):
    volume, arrays = create_stack(20)
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, resolution=(4, 4), metadata={"spacing": 1, "unit": "um"})
    scores_path = save_array(tmp_path / "scores", arrays["labels"], "npy")
    assert_allclose(read_refine_arguments(tmp_path / "a.tif", "labels", scores_path)["spacing"], (4, 1, 1))


def test_imagej_slices_beside_photo_are_labels(tmp_path):
    image, _, logits = create_sample()
    planes = np.stack([-logits, logits])
    Image.fromarray(image).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "scores.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    assert_array_equal(read_refine_arguments(tmp_path / "a.png", "logits", tmp_path / "scores.tif")["logits"], planes)


def test_channel_first_nifti_scores(tmp_path):
    volume, arrays = create_stack(20)
    planes = np.stack([-arrays["logits"], arrays["logits"]])
    paths = write_nifti(tmp_path / "a.nii", volume), write_nifti(tmp_path / "scores.nii.gz", planes)
    assert_array_equal(read_refine_arguments(paths[0], "logits", paths[1])["logits"], planes)


def test_one_hot_nifti_as_labels_names_probs(tmp_path):
    volume, arrays = create_stack(20)
    one_hot = np.eye(2, dtype=np.uint8)[arrays["labels"]]
    with pytest.raises(InputError, match="one-hot planes as probs="):
        read_refine_arguments(
            write_nifti(tmp_path / "a.nii", volume), "labels", write_nifti(tmp_path / "b.nii", one_hot)
        )


@pytest.mark.parametrize("mask_scale", [1, 1e-3])
def test_nifti_pair_in_different_units(tmp_path, mask_scale):
    volume, arrays = create_stack(20)
    for name, values, scale, unit in ("a", volume, 1, "micron"), ("b", arrays["labels"], mask_scale, "mm"):
        file = nibabel.Nifti1Image(values, np.diag([scale, scale, scale, 1]) @ AFFINE)
        file.header.set_xyzt_units(unit)
        nibabel.save(file, tmp_path / f"{name}.nii")
    labels = read_refine_arguments(tmp_path / "a.nii", "labels", tmp_path / "b.nii")["labels"]
    assert_array_equal(labels, arrays["labels"])
    write_mask(tmp_path / "c.nrrd", labels, like=open_raster(tmp_path / "a.nii"))
    assert_allclose(sitk.ReadImage(tmp_path / "c.nrrd").GetSpacing(), (0.9e-3, 0.8e-3, 3e-3), rtol=1e-5)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("depth", [20, 48])
def test_nifti_mask_beside_imagej_stack(tmp_path, depth, is_reversed):
    volume, truth, _ = create_sample((depth, 40, 48), (9, 18, 32), 8)
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    mask_path = write_nifti(tmp_path / "b.nii", (truth.T if is_reversed else truth).astype(np.uint8))
    assert_array_equal(read_refine_arguments(tmp_path / "a.tif", "labels", mask_path)["labels"], truth)


@pytest.mark.parametrize("affine", [np.eye(4), AFFINE])
@pytest.mark.parametrize("suffix", [".png", ".dcm"])
def test_nifti_slice_beside_2d_image(tmp_path, suffix, affine):
    image, truth, _ = create_sample()
    if suffix == ".png":
        Image.fromarray(image).save(tmp_path / "a.png")
    else:
        write_itk(tmp_path / "a.dcm", image.T[0, ..., None], affine)
    mask_path = write_nifti(tmp_path / "b.nii", truth.T[..., None].astype(np.uint8), affine)
    assert_array_equal(read_refine_arguments(tmp_path / f"a{suffix}", "labels", mask_path)["labels"], truth)


def test_nrrd_mask_of_imagej_stack_has_its_spacing(tmp_path):
    volume, arrays = create_stack(20)
    metadata = {"axes": "ZYX", "spacing": 1, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, resolution=(4, 4), metadata=metadata)
    write_mask(tmp_path / "b.nrrd", arrays["labels"], like=open_raster(tmp_path / "a.tif"))
    assert_allclose(sitk.ReadImage(tmp_path / "b.nrrd").GetSpacing(), (0.25e-3, 0.25e-3, 1e-3))
