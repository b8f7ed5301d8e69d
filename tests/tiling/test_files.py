import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import refine
from crispseg.cli.app import main
from crispseg.io import open_raster, read_mask, read_scores
from crispseg.tiling import refine_file
from crispseg.utils.errors import InputError
from tests.io.helpers import AFFINE, TRANSFORM, create_sample, write_geotiff, write_itk, write_nifti


def write_logits(directory, logits):
    np.save(directory / "a.npy", logits)
    return directory / "a.npy"


@pytest.mark.parametrize("tile", [None, 24])
@pytest.mark.parametrize("suffix", [".npy", ".tif", ".nii.gz"])
def test_save_probs_equals_refine(tmp_path, suffix, tile):
    image, _, logits = create_sample()
    Image.fromarray(image).save(tmp_path / "a.png")
    arguments = {"logits": write_logits(tmp_path, logits), "crf": "short-range", "tile": tile}
    refine_file(tmp_path / "a.png", tmp_path / "mask.png", save_probs=tmp_path / f"probs{suffix}", **arguments)
    probs = read_scores(tmp_path / f"probs{suffix}").reshape(2, *logits.shape)
    assert_allclose(probs, refine(image, logits=logits, crf="short-range").probs, atol=0.02 if tile else 0)
    assert_array_equal(probs.argmax(0), read_mask(tmp_path / "mask.png"))


def test_save_probs_keeps_georeferencing_and_nodata(tmp_path):
    image, _, logits = create_sample()
    image[:4] = 0
    image_path = write_geotiff(tmp_path / "a.tif", np.moveaxis(image, -1, 0), nodata=0)
    refine_file(image_path, tmp_path / "mask.tif", logits=write_logits(tmp_path, logits), save_probs=tmp_path / "p.tif")
    with rasterio.open(tmp_path / "p.tif") as file:
        assert (file.count, file.transform) == (2, TRANSFORM)
        assert_array_equal(file.read(masked=True).mask.all(axis=0), (image == 0).all(axis=-1))


@pytest.mark.parametrize("write_image", [write_nifti, write_itk])
def test_save_probs_keeps_affine(tmp_path, write_image):
    volume, truth, _ = create_sample((20, 24, 28), (8, 10, 12), 6)
    image_path = write_image(tmp_path / ("a.nii" if write_image is write_nifti else "a.nrrd"), volume)
    labels_path = write_nifti(tmp_path / "labels.nii", truth.astype(np.uint8))
    refine_file(image_path, tmp_path / "mask.nii", labels=labels_path, save_probs=tmp_path / "probs.nii")
    probs = nibabel.load(tmp_path / "probs.nii")
    assert_allclose(probs.affine, AFFINE, atol=1e-5)
    assert_array_equal(probs.get_fdata().argmax(-1), nibabel.load(tmp_path / "mask.nii").get_fdata())


def test_save_probs_of_imagej_stack_can_be_refined_again(tmp_path):
    volume, _, logits = create_sample((20, 24, 28), (8, 10, 12), 6)
    metadata = {"axes": "ZYX", "spacing": 1, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, resolution=(2, 2), metadata=metadata)
    paths = {name: tmp_path / f"{name}.tif" for name in ("a", "mask", "probs", "again")}
    refine_file(paths["a"], paths["mask"], logits=write_logits(tmp_path, logits), save_probs=paths["probs"])
    refine_file(paths["a"], paths["again"], probs=paths["probs"], crf="none")
    assert_array_equal(read_mask(paths["again"]), read_mask(paths["mask"]))
    assert open_raster(paths["probs"]).spacing == (2, 1, 1)


def test_save_probs_rejects_suffix_before_writing(tmp_path):
    with pytest.raises(InputError, match="as probabilities"):
        refine_file("a.png", tmp_path / "mask.png", logits="a.npy", save_probs=tmp_path / "probs.png")
    assert not list(tmp_path.iterdir())


def test_command_saves_probs_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, _, logits = create_sample()
    for name in "images", "scores":
        (tmp_path / name).mkdir()
    Image.fromarray(image).save("images/a.png")
    write_logits(tmp_path / "scores", logits)
    command = ["refine", "images", "--logits", "scores", "--out", "masks"]
    assert main(command) == main([*command, "--save-probs", "probs"]) == 0
    assert_array_equal(np.load("probs/a.npy").argmax(0), read_mask("masks/a.png"))
    assert main([*command, "--save-probs", "scores"]) == 1
    assert_array_equal(np.load("scores/a.npy"), logits)
