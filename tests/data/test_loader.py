import pytest

from crispseg.data import open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import MASKS, create_dataset_directory, create_image, save_image, write_file


@pytest.mark.parametrize(
    ("path", "message"), [("gone", "does not exist"), ("set.zip", "Unpack it"), ("photos", "holds 2 .png files")]
)
def test_open_dataset_rejects_invalid_path(tmp_path, path, message):
    write_file(tmp_path / "set.zip", "")
    for seed in range(2):
        save_image(tmp_path / f"photos/{seed}.png", create_image(seed))
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / path)


def test_open_dataset_ignores_distant_ancestors_of_external_masks(tmp_path, monkeypatch):
    root = create_dataset_directory(tmp_path / "train/set", MASKS)
    monkeypatch.chdir(root / "images")
    dataset = open_dataset(".", masks="../masks")
    assert (len(dataset), dataset.splits) == (3, {})
