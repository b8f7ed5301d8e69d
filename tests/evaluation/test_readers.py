import json

import numpy as np
import pytest
from PIL import Image

from crispseg import LabelSet, evaluate
from crispseg.data import Dataset, open_dataset
from crispseg.io import create_default_palette
from tests.evaluation.helpers import create_lesion_cases, create_scenes, write_geotiff, write_scenes


def test_all_prediction_forms_give_equal_results(tmp_path):
    dataset, probs = write_scenes(tmp_path)
    probs_by_image = {sample.image.tobytes(): planes for sample, planes in zip(dataset, probs, strict=True)}
    forms = [
        {"probs": dict(zip(dataset.names, probs, strict=True))},
        {"probs": lambda image: probs_by_image[image.tobytes()]},
        {"probs": tmp_path / "probs", "threads": 2},
        {"logits": np.log(probs), "threads": 1},
        {"labels": str(tmp_path / "predicted")},
    ]
    expected = evaluate(dataset, probs=probs, crf="short-range")
    for arguments in forms:
        actual = evaluate(open_dataset(tmp_path / "data"), **arguments, crf="short-range")
        assert (actual.before.figures, actual.after.figures) == (expected.before.figures, expected.after.figures)


def test_tensors_give_the_results_of_arrays():
    torch = pytest.importorskip("torch")
    dataset, probs = create_scenes(2)
    actual = evaluate(dataset, probs=[torch.from_numpy(planes) for planes in probs])
    assert actual.after.figures == evaluate(dataset, probs=probs).after.figures


@pytest.mark.parametrize("encoding", ["ids", "white", "colors"])
def test_binary_masks_are_decoded_from_any_encoding(tmp_path, encoding):
    dataset, probs = create_scenes(5)
    masks = [planes.argmax(0) == 2 for planes in probs]
    binary_dataset = Dataset.from_samples([(s.name, s.image, s.mask == 2) for s in dataset], LabelSet(["rest", "sun"]))
    palette = {"ids": np.array([0, 1]), "white": np.array([0, 255]), "colors": create_default_palette(2)}[encoding]
    encoded_masks = [palette[mask.astype(int)].astype(np.uint8) for mask in masks]
    for name, encoded_mask in zip(dataset.names, encoded_masks, strict=True):
        Image.fromarray(encoded_mask).save(tmp_path / f"{name}.png")
    expected = evaluate(binary_dataset, labels=masks, crf={}).before.figures
    assert evaluate(binary_dataset, labels=tmp_path, crf={}).before.figures == expected
    if encoding != "colors":
        assert evaluate(binary_dataset, labels=encoded_masks, crf={}).before.figures == expected


def test_unlabeled_predicted_pixels_are_false_negatives_until_filled():
    dataset, _ = create_scenes(5)
    evaluation = evaluate(dataset, labels=[np.where(np.arange(24)[:, None] % 2, 255, s.mask) for s in dataset])
    assert evaluation.before.figures["pixel_accuracy"] == 0.5
    assert evaluation.after.figures["pixel_accuracy"] > 0.99


def test_predictions_are_reoriented_to_their_volume(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    flipped_affine = np.diag([-2.0, 2, 2, 1])
    flipped_affine[0, 3] = 62
    for sample in create_scenes(2)[0]:
        image, truth = (np.stack([plane.T] * 3, -1) for plane in (sample.image[..., 0], sample.mask))
        logits = np.eye(3, dtype=np.float32)[truth] * 4
        volumes = {"data/images": image, "data/masks": truth, "labels": truth[::-1], "logits": logits[::-1]}
        for directory, values in volumes.items():
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            affine = np.diag([2, 2, 2, 1]) if directory.startswith("data") else flipped_affine
            nibabel.save(nibabel.Nifti1Image(values, affine), tmp_path / directory / f"{sample.name}.nii.gz")
    for kind in ("labels", "logits"):
        assert evaluate(open_dataset(tmp_path / "data"), **{kind: tmp_path / kind}).before.figures["mean_iou"] == 1


def test_images_without_predictions_are_skipped_and_named(tmp_path):
    write_scenes(tmp_path)
    (tmp_path / "probs/scene3.npy").unlink()
    evaluation = evaluate(open_dataset(tmp_path / "data"), probs=tmp_path / "probs", crf={})
    assert "7 of 8 images" in evaluation.description
    assert evaluation.notes[0].endswith("scene3")


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("kind", ["probs", "labels"])
def test_nnunet_prediction_directory_is_scored_with_voxel_spacing(tmp_path, kind, channel_count):
    nibabel = pytest.importorskip("nibabel")
    _, image, truth = create_lesion_cases()[0][0]
    prediction = np.roll(truth, 1, axis=2)
    volumes = {f"data/imagesTr/liver_001_{channel:04}": image for channel in range(channel_count)}
    for name, values in (volumes | {"data/labelsTr/liver_001": truth, "predictions/liver_001": prediction}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, np.diag([1, 1, 3, 1])), tmp_path / f"{name}.nii.gz")
    foreground = 0.1 + 0.8 * prediction.T
    np.savez(tmp_path / "predictions/liver_001.npz", probabilities=np.stack([1 - foreground, foreground]))
    (tmp_path / "predictions/liver_001.pkl").write_bytes(b"not read")
    channel_names = {str(channel): "CT" for channel in range(channel_count)}
    description = {"channel_names": channel_names, "labels": {"background": 0, "lesion": 1}, "file_ending": ".nii.gz"}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    figures = evaluate(open_dataset(tmp_path / "data"), **{kind: tmp_path / "predictions"}).before.figures
    assert (figures["case_dice"], figures["hd95"]) == pytest.approx((13 / 14, 3))


@pytest.mark.parametrize("kind", ["probs", "labels"])
def test_shifted_ground_truth_with_nodata_is_aligned(tmp_path, kind):
    pytest.importorskip("rasterio")
    dataset, (probs,) = create_scenes(1, shift=(0, 0))
    _, image, truth = dataset[0]
    stored_truth = np.roll(truth, -4, axis=1)
    stored_truth[:3] = 15
    write_geotiff(tmp_path / "data/images/a.tif", image)
    write_geotiff(tmp_path / "data/masks/a.tif", stored_truth, easting=4, nodata=15)
    prediction = np.moveaxis(probs, 0, -1).astype(np.float32) if kind == "probs" else truth
    write_geotiff(tmp_path / "predictions/a.tif", np.concatenate([prediction[:, -2:], prediction], 1), easting=-2)
    baseline = evaluate(open_dataset(tmp_path / "data"), **{kind: tmp_path / "predictions"}, crf={}).before
    assert (baseline.figures["mean_iou"], baseline.confusion.counts.sum()) == (1, 21 * 28)


def test_letterbox_applies_to_score_files(tmp_path):
    dataset, probs = create_scenes(2, shift=(0, 0))
    for name, planes in zip(dataset.names, probs, strict=True):
        np.save(tmp_path / f"{name}.npy", np.pad(planes, ((0, 0), (4, 4), (0, 0)), constant_values=1 / 3))
    for letterbox in ("center", None):
        assert evaluate(dataset, probs=tmp_path, letterbox=letterbox, crf={}).before.figures["mean_iou"] == 1
