import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from crispseg.data import open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    COLORS,
    assert_masks,
    create_image,
    create_mask,
    save_image,
    write_geotiff,
)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("annotated_frame", ["stored", "displayed"])
def test_mask_follows_exif_rotation(tmp_path, orientation, annotated_frame):
    exif = Image.Exif()
    exif[274] = orientation
    transpose = {5: Image.TRANSPOSE, 6: Image.ROTATE_270, 7: Image.TRANSVERSE, 8: Image.ROTATE_90}[orientation]
    stored = np.roll(create_mask(), 3, 0)
    displayed = np.asarray(Image.fromarray(stored).transpose(transpose))
    save_image(tmp_path / "images/a.jpg", create_image(), exif=exif)
    save_image(tmp_path / "masks/a.png", stored if annotated_frame == "stored" else displayed)
    assert_masks(open_dataset(tmp_path), [displayed])


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("annotated_frame", ["stored", "displayed"])
def test_mask_follows_exif_orientation_that_keeps_shape(tmp_path, suffix, orientation, annotated_frame):
    exif = Image.Exif()
    exif[274] = orientation
    stored = np.roll(create_mask(), 4, 0).repeat(4, 0).repeat(4, 1)
    displayed = np.flip(stored, {2: 1, 3: (0, 1), 4: 0}[orientation])
    save_image(tmp_path / f"images/a{suffix}", COLORS[stored], exif=exif)
    save_image(tmp_path / "masks/a.png", stored if annotated_frame == "stored" else displayed)
    assert_masks(open_dataset(tmp_path), [displayed])
    assert_masks(open_dataset(tmp_path, mask_orientation=annotated_frame), [displayed])


def test_shifted_geotiff_mask_is_placed_by_transform(tmp_path):
    write_geotiff(tmp_path / "images/a.tif", create_image())
    write_geotiff(tmp_path / "masks/a.tif", np.roll(create_mask(), -4, 1), origin=(500_004, 4_000_000))
    expected = create_mask()
    expected[:, :4] = 255
    assert_masks(open_dataset(tmp_path), [expected])
    write_geotiff(tmp_path / "masks/a.tif", create_mask(), crs="EPSG:32634")
    with pytest.raises(InputError, match="coordinate reference system"):
        open_dataset(tmp_path)[0]


@pytest.mark.parametrize("classes", [None, "a,b,c"])
@pytest.mark.parametrize(
    ("dtype", "values", "nodata"),
    [
        ("uint8", [0, 1, 2], 15),
        ("uint8", [0, 100, 200], 255),
        ("int16", [0, 1, 2], -9999),
        ("float32", [0, 1, 2], np.nan),
        ("uint8", [1, 2, 3], 0),
        ("uint8", [10, 20, 30], 0),
    ],
)
def test_mask_nodata_is_ignored(tmp_path, dtype, values, nodata, classes):
    stored, expected = np.array(values, dtype)[create_mask()], create_mask()
    stored[:, 28:], expected[:, 28:] = nodata, 255
    write_geotiff(tmp_path / "images/a.tif", create_image())
    write_geotiff(tmp_path / "masks/a.tif", stored, nodata=nodata)
    dataset = open_dataset(tmp_path, classes=classes)
    assert len(dataset.labels) == 3
    assert_masks(dataset, [expected])


@pytest.mark.parametrize("value", [1, 255])
def test_zero_nodata_is_background_of_binary_mask(tmp_path, value):
    write_geotiff(tmp_path / "images/a.tif", create_image())
    write_geotiff(tmp_path / "masks/a.tif", (create_mask() == 2) * np.uint8(value), nodata=0)
    assert_masks(open_dataset(tmp_path), [create_mask() == 2])


def test_nifti_mask_is_reoriented_to_image(tmp_path):
    expected, affine = np.stack([np.roll(create_mask(), shift, 0) for shift in range(5)], -1), np.diag([1.0, 2, 3, 1])
    index_flip = np.array([[-1, 0, 0, 23], [0, -1, 0, 31], [0, 0, 1, 0], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(expected * 50, affine), tmp_path / "a.nii.gz")
    nibabel.save(nibabel.Nifti1Image(expected[::-1, ::-1], affine @ index_flip), tmp_path / "a_seg.nii.gz")
    sample = open_dataset(tmp_path)[0]
    np.testing.assert_array_equal(sample.mask, expected)
    assert sample.spacing == (1, 2, 3)


def create_itk_volume(values):
    volume = sitk.GetImageFromArray(values)
    volume.SetSpacing((0.5, 0.5, 2))
    volume.SetOrigin((10, 20, 30))
    return volume


def write_dicom_series(directory, volume):
    directory.mkdir(parents=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index in range(volume.GetDepth()):
        image = volume[:, :, index]
        position = "\\".join(map(str, volume.TransformIndexToPhysicalPoint((0, 0, index))))
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0032": position, "0020|0037": "1\\0\\0\\0\\1\\0"}
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(directory / f"{index}.dcm"))
        writer.Execute(image)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("{}.nrrd", "{}.seg.nrrd"),
        ("images/{}.mha", "labels/{}.mhd"),
        ("images/{}", "labels/{}.nii.gz"),
        ("{}/DICOM", "{}/mask.nrrd"),
    ],
)
def test_medical_formats_are_paired_and_aligned(tmp_path, image_name, mask_name):
    labels = np.stack([np.roll(create_mask(), shift, 0) for shift in range(5)])
    for case in ("case1", "case2"):
        image_path, mask_path = tmp_path / image_name.format(case), tmp_path / mask_name.format(case)
        image = create_itk_volume(labels * np.int16(100))
        for path in (image_path, mask_path):
            path.parent.mkdir(exist_ok=True)
        if image_path.suffix:
            sitk.WriteImage(image, image_path)
        else:
            write_dicom_series(image_path, image)
        sitk.WriteImage(sitk.DICOMOrient(create_itk_volume(labels), "RAS"), mask_path)
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset.problems) == (2, ())
    sample = dataset[1]
    np.testing.assert_array_equal(sample.mask * np.int16(100), sample.image)
    assert dict(zip(sample.mask.shape, sample.spacing, strict=True)) == {5: 2, 24: 0.5, 32: 0.5}


def test_nnunet_volume_channels_are_stacked_with_spacing(tmp_path):
    labels = np.stack([create_mask()] * 5, -1)
    for name, values in {"imagesTr/a_0000": labels * 9, "imagesTr/a_0001": labels * 7, "labelsTr/a": labels}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, np.diag([1.0, 2, 3, 1])), tmp_path / f"{name}.nii.gz")
    sample = open_dataset(tmp_path)[0]
    np.testing.assert_array_equal(sample.image, sample.mask[..., None] * [9, 7])
    assert sample.spacing == (1, 2, 3)
