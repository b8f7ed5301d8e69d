from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from crispseg import refine_instances
from crispseg.cli.app import main
from crispseg.io import read_mask


@pytest.fixture(autouse=True)
def sample_files(objects, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(objects.image).save("photo.png")
    np.save("masks.npy", objects.rough_masks)


def run_command(arguments):
    return main(["refine-instances", *arguments.split()])


def test_every_output_holds_the_result(objects):
    coco = pytest.importorskip("pycocotools.coco")
    probs, boxes = np.concatenate([objects.create_box_probs(28), np.zeros((1, 28, 28))]), objects.boxes[[0, 1, 2, 0]]
    np.savez("output.npz", masks=probs[:, None], labels=[5, 7, 5, 1], scores=[0.9, 0.8, 0.7, 0.1])
    np.savetxt("boxes.csv", boxes, delimiter=",")
    inputs = "photo.png --probs output.npz --boxes boxes.csv --class-ids output.npz --scores output.npz"
    assert not run_command(f"{inputs} -o out.npy -o out.png -o out.json --semantic --tolerance 0")
    expected = refine_instances(objects.image, probs=probs, boxes=boxes)
    assert_array_equal(np.load("out.npy"), expected.masks)
    assert_array_equal(read_mask("out.png"), expected.to_label_image([5, 7, 5, 1]))
    dataset = coco.COCO("out.json")
    assert_array_equal([dataset.annToMask(annotation) for annotation in dataset.anns.values()], expected.masks)
    assert [(entry["category_id"], entry["score"]) for entry in dataset.anns.values()][:2] == [(5, 0.9), (7, 0.8)]


def test_id_image_keeps_its_ids(objects):
    ids = np.array([3, 7, 255], np.uint8)[:, None, None]
    Image.fromarray((objects.rough_masks * ids).max(axis=0)).save("ids.png")
    assert not run_command("photo.png --masks ids.png")
    assert objects.compute_ious(read_mask("photo-instances.png") == ids).min() > 0.97


def test_no_instances_write_empty_outputs():
    np.save("none.npy", np.zeros((0, 1, 120, 200), np.float32))
    assert not run_command("photo.png --masks none.npy -o out.npy -o out.png -o out.json")
    assert np.load("out.npy").shape == (0, 120, 200)
    assert not read_mask("out.png").any()


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_instances_of_the_stored_pixels_follow_the_exif_orientation(objects, orientation, capsys):
    def save_photo(pixels, path):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(path, exif=exif)
        return np.array(ImageOps.exif_transpose(Image.open(path)))

    expected = np.array([save_photo(mask, "mask.png") for mask in objects.masks])
    save_photo(objects.image, "turned.png")
    np.save("letterboxed.npy", objects.create_letterboxed_probs(0))
    np.savez("per_box.npz", probs=objects.create_box_probs(28), boxes=objects.boxes)
    assert run_command("turned.png --probs per_box.npz --boxes per_box.npz") == 1
    assert "--score-orientation stored" in capsys.readouterr().err
    for inputs in (
        "--masks masks.npy",
        "--probs per_box.npz --boxes per_box.npz --score-orientation stored",
        "--probs letterboxed.npy --letterbox top-left --score-orientation stored",
    ):
        assert not run_command(f"turned.png {inputs} -o out.npy")
        assert (np.load("out.npy") != expected).sum() < 0.03 * expected.sum()


def test_nifti_regions_keep_the_affine():
    nibabel = pytest.importorskip("nibabel")
    distances = np.linalg.norm(np.indices((20, 24, 28)) - np.array([8, 12, 17])[:, None, None, None], axis=0)
    regions, affine = distances[..., None] < [7, 4], np.diag([-1.0, 1.0, 1.0, 1.0])
    nibabel.save(nibabel.Nifti1Image(regions.sum(axis=-1).astype(np.int16) * 300, affine), "scan.nii.gz")
    nibabel.save(nibabel.Nifti1Image(0.8 * regions.astype(np.float32) + 0.1, affine), "regions.nii.gz")
    np.savez("nnunet.npz", probabilities=0.8 * regions.T + 0.1)
    for path in ("regions.nii.gz", "nnunet.npz"):
        assert not run_command(f"scan.nii.gz --probs {path}")
        output = nibabel.load("scan-instances.nii.gz")
        assert_array_equal(output.affine, affine)
        assert_array_equal(output.get_fdata(), regions.sum(axis=-1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one of --masks, --logits and --probs"),
        ("--masks missing.npy", "missing.npy"),
        ("--masks notes.npy", "notes.npy"),
        ("--masks masks.npy --boxes notes.json", "notes.json"),
        ("--masks masks.npy -o masks.npy --force", "overwrite the input"),
        ("--masks masks.npy -o out.png -o notes.json", "--force"),
        ("--masks masks.npy -o out.png -o out.jpg", "out.jpg"),
        ("--masks masks.npy --semantic", "--class-ids"),
    ],
)
def test_invalid_command_writes_nothing(arguments, message, capsys):
    for name in ("notes.json", "notes.npy"):
        Path(name).write_text("my notes")
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert run_command(f"photo.png {arguments}") == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents
