import pickle

import pytest

from crispseg.core.labels import LabelSet
from crispseg.data import Dataset, open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    assert_masks,
    create_image,
    create_mask,
    write_file,
    write_samples,
)


def test_match_files_pairs_by_name_and_split(tmp_path):
    write_samples(tmp_path / "data", "images/train/{}.png", "masks/train/{}.png")
    dataset = open_dataset(write_samples(tmp_path / "data", "images/val/{}.png", "masks/val/{}.png"))
    files = [write_file(tmp_path / "out/val" / name, "") for name in ("0.npy", "2_logits.NPY", "7.npy")]
    for selection, directory in ((dataset, "out"), (dataset.split("val"), "out/val")):
        match = selection.match_files(tmp_path / directory)
        assert (match.dataset.names, match.files, match.unused) == (["val/0", "val/2"], files[:2], files[2:])
    assert (match.missing, match.dataset.description[-13:]) == (["val/1"], "2 of 3 images")
    with pytest.raises(InputError, match="choose a split"):
        dataset.match_files(tmp_path / "out/val")
    with pytest.raises(InputError, match="No file in"):
        dataset.split("train").match_files(tmp_path / "out")


def test_from_samples_validates_and_copies():
    labels, mask = LabelSet.numbered(3), create_mask()
    dataset = Dataset.from_samples([("a", create_image(), mask)], labels)
    dataset[0].mask[:] = 0
    assert_masks(dataset, [create_mask()])
    with pytest.raises(InputError, match="'a' holds 4"):
        Dataset.from_samples([("a", create_image(), mask * 2)], labels)


def test_sample_unpacks_as_three_fields_and_keeps_spacing():
    dataset = Dataset.from_samples([("a", create_image(), create_mask())], LabelSet.numbered(3), spacing=(2, 1))
    copy = Dataset.from_samples(pickle.loads(pickle.dumps(list(dataset))), dataset.labels)
    assert (len(copy[0]), copy[0].spacing) == (3, (2, 1))
    with pytest.raises(InputError, match="spacing="):
        Dataset.from_samples(dataset, dataset.labels, spacing=(1, 1, 1))
