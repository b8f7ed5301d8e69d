import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from crispseg.io import open_raster, read_image, read_scores, write_mask
from crispseg.io.dicom import is_dicom_directory
from crispseg.io.sidecars import list_sidecar_files
from crispseg.utils.errors import InputError
from tests.io.helpers import compute_iou, create_sample, refine_to_array, write_itk, write_nifti

VOLUME, TRUTH, LOGITS = create_sample((12, 20, 24), (5, 8, 9), 4)


def write_dicom_series(directory, positions, series_uid="1.2.3"):
    """Write VOLUME's slices at z `positions`, with file names in the opposite order."""
    directory.mkdir(exist_ok=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, position in enumerate(positions):
        image = sitk.GetImageFromArray(VOLUME[index].astype(np.int16))
        image.SetSpacing((0.5, 0.75))
        tags = {"0008|0060": "CT", "0020|000e": series_uid, "0020|0032": f"-10\\20\\{position}"}
        for tag, value in {**tags, "0020|0037": "1\\0\\0\\0\\1\\0", "0020|000d": "1.2"}.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(directory / f"{series_uid}-{99 - index}.dcm"))
        writer.Execute(image)
    return directory


def assert_same_geometry(actual, expected):
    assert actual.GetSize() == expected.GetSize()
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert_allclose(getter(actual), getter(expected), atol=1e-4)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_open_raster_returns_zyx_array_and_spacing(tmp_path, suffix):
    path = write_itk(tmp_path / f"a{suffix}", VOLUME.T)
    assert_array_equal(read_image(path), VOLUME, strict=True)
    assert_allclose(open_raster(path).spacing, (3, 0.8, 0.9))
    assert len(list_sidecar_files(path)) == (suffix in (".nhdr", ".mhd"))


@pytest.mark.parametrize("mask_suffix", [".nrrd", ".mha", ".nii.gz"])
@pytest.mark.parametrize(("name", "write"), [("a.nrrd", write_itk), ("a.nii.gz", write_nifti)])
def test_write_mask_keeps_geometry_across_formats(tmp_path, name, write, mask_suffix):
    path = write(tmp_path / name, VOLUME.T)
    write_mask(tmp_path / f"mask{mask_suffix}", read_image(path) > 100, like=open_raster(path))
    mask = sitk.ReadImage(tmp_path / f"mask{mask_suffix}")
    assert_same_geometry(mask, sitk.ReadImage(path))
    assert_array_equal(sitk.GetArrayFromImage(mask), TRUTH)


@pytest.mark.parametrize("is_vector", [True, False])
def test_read_scores_puts_components_or_fourth_axis_first(tmp_path, is_vector):
    planes = np.stack([-LOGITS, LOGITS])
    values = np.moveaxis(planes, 0, -1) if is_vector else planes
    sitk.WriteImage(sitk.GetImageFromArray(values, isVector=is_vector), tmp_path / "a.mha")
    assert_array_equal(read_scores(tmp_path / "a.mha"), planes)


def test_refine_file_reads_dicom_series_and_writes_its_geometry(tmp_path):
    directory = write_dicom_series(tmp_path / "series", 5 + 2 * np.arange(12))
    assert_array_equal(read_image(directory), VOLUME)
    np.save(tmp_path / "logits.npy", LOGITS)
    assert compute_iou(refine_to_array(directory, ".nrrd", logits=tmp_path / "logits.npy") == 1, TRUTH) > 0.95
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    assert_same_geometry(sitk.ReadImage(tmp_path / "output.nrrd"), expected)


@pytest.mark.parametrize("mask_suffix", [".nrrd", ".nii"])
def test_single_dicom_slice_is_2d_and_keeps_its_position(tmp_path, mask_suffix):
    (path,) = write_dicom_series(tmp_path / "series", [7]).iterdir()
    assert_array_equal(read_image(path), VOLUME[0])
    write_mask(tmp_path / f"mask{mask_suffix}", TRUTH[5], like=open_raster(path))
    labels = refine_to_array(path, ".nii.gz", labels=tmp_path / f"mask{mask_suffix}", crf="none")
    assert_array_equal(labels.T, TRUTH[5])


def test_open_raster_rejects_missing_slice_and_second_series(tmp_path):
    with pytest.raises(InputError, match="2 to 4 mm apart"):
        open_raster(write_dicom_series(tmp_path / "gap", [0, 2, 4, 8, 10]))
    write_dicom_series(tmp_path / "mixed", [0, 2], "1.2.3")
    with pytest.raises(InputError, match="2 DICOM series"):
        open_raster(write_dicom_series(tmp_path / "mixed", [0, 2], "1.2.4"))


def test_is_dicom_directory_excludes_separate_images(tmp_path):
    for index in range(3):
        write_dicom_series(tmp_path / "radiographs", [0], f"1.2.{index}")
    assert not is_dicom_directory(tmp_path / "radiographs")
    assert not is_dicom_directory(tmp_path)
    assert is_dicom_directory(write_dicom_series(tmp_path / "series", [0, 1]))
