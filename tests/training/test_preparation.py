from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from crispseg.data import Dataset, open_dataset
from crispseg.training import TrainConfig, train
from crispseg.training.preparation import prepare_data, read_sample
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    LABELS,
    TINY_SETTINGS,
    RecordingListener,
    create_dataset,
    create_sample,
    run_training,
    write_dataset,
)


@pytest.mark.parametrize(
    ("corrupt", "settings", "message"),
    [
        (lambda image, mask: (image, mask[:50]), {}, "but its image"),
        (lambda image, mask: (image, 0 * mask), {}, "only 'background'"),
        (lambda image, mask: (np.stack([image] * 2), np.stack([mask] * 2)), {}, "volumes"),
        (lambda *pair: pair, {"batch_size": 1}, "at least 2"),
        (lambda *pair: pair, {"val_split": "val"}, "no split"),
        (lambda *pair: pair, {"crf": "tidy"}, "tidy"),
    ],
)
def test_train_rejects_invalid_data_before_writing(corrupt, settings, message, tmp_path):
    dataset = Dataset.from_samples([(f"{seed}", *corrupt(*create_sample(seed))) for seed in range(4)], LABELS)
    with pytest.raises(InputError, match=message):
        run_training(tmp_path / "run", dataset, **settings)
    assert not (tmp_path / "run").exists()


def test_train_rejects_overlapping_splits(real_data, tmp_path):
    with pytest.raises(InputError, match="also training images"):
        train(TrainConfig(data=real_data / "VOC2012", out=tmp_path, train_split="train+val", val_split="val"))


def test_train_excludes_duplicate_validation_images(tmp_path):
    config, listener = TrainConfig(out=tmp_path, **TINY_SETTINGS), RecordingListener()
    segmenter = train(config, dataset=create_dataset(4), validation=create_dataset(5, first_seed=2), listener=listener)
    assert "Excluding 2 validation images" in listener.text
    assert "3 of 5 images" in segmenter.info["validation"]


def create_renamed_copies(seeds):
    return Dataset.from_samples([(f"copy-{index}", *create_sample(seed)) for index, seed in enumerate(seeds)], LABELS)


@pytest.mark.parametrize(
    "data",
    [
        {"dataset": create_dataset(3), "validation": create_renamed_copies([0, 2])},
        {"dataset": create_renamed_copies([0] * 6)},
    ],
    ids=["validation split", "holdout"],
)
def test_train_rejects_validation_on_copies_only(data, tmp_path):
    with pytest.raises(InputError, match="copies of training images"):
        run_training(tmp_path / "run", **data)
    assert not (tmp_path / "run").exists()


def test_holdout_excludes_its_copies_from_training():
    dataset = create_renamed_copies([0, 0, 1, 1, 2, 2])
    data = prepare_data(TrainConfig(), dataset, None, RecordingListener())
    (holdout,) = data.validation
    assert len(data.training) == 4
    resumed = prepare_data(
        TrainConfig(), dataset, None, RecordingListener(), resumed_digest=data.compute_digests()["data_digest"]
    )
    assert resumed.compute_digests() == data.compute_digests()
    assert not any(np.array_equal(sample.image, holdout.image) for sample in data.training)


def encode_as_jpeg(image):
    buffer = BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=60)
    return np.array(Image.open(buffer))


@pytest.mark.parametrize(
    "convert",
    [encode_as_jpeg, np.fliplr, lambda image: np.array(Image.fromarray(image).resize((224, 224)))],
    ids=["JPEG", "flipped", "resized"],
)
def test_prepare_data_excludes_converted_copies(convert, real_data):
    camvid = open_dataset(real_data / "CamVid", "val")
    training = [camvid[0], camvid[len(camvid) - 1]]
    copy = convert(training[0].image)
    samples = [("copy", copy, np.zeros(copy.shape[:2], np.uint8)), camvid[1]]
    splits = [Dataset.from_samples(each, camvid.labels) for each in (training, samples)]
    data = prepare_data(TrainConfig(), *splits, RecordingListener())
    assert data.validation.names == [camvid.names[1]]

    stored = replace(data, validation=splits[1]).compute_digests()
    resumed = prepare_data(TrainConfig(), *splits, RecordingListener(), resumed_digest=stored["data_digest"])
    assert resumed.compute_digests() == stored


@pytest.mark.parametrize("nodata", [np.nan, -9999])
def test_train_ignores_nodata_pixels_of_geotiff(nodata, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    data = write_dataset(tmp_path / "data", 3)
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    for path in list((data / "images").iterdir()):
        channels = create_sample(int(path.stem))[0].transpose(2, 0, 1).astype(np.float32)
        channels[:, :9] = nodata
        options = {"dtype": "float32", "nodata": nodata, **georeference}
        with rasterio.open(path.with_suffix(".tif"), "w", "GTiff", 64, 64, 3, **options) as file:
            file.write(channels)
        path.unlink()
    dataset = open_dataset(data)
    _, image, mask = read_sample(dataset, 0)
    assert image.min() > 0
    assert (mask[:9] == dataset.labels.ignore).all()
    np.testing.assert_array_equal(mask[9:], create_sample(0)[1][9:])
    low, high = run_training(tmp_path / "run", dataset, steps=1).preprocessing.value_range
    assert 30 < low < high < 230
