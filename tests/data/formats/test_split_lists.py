from crispseg.data import open_dataset
from tests.data.helpers import MASKS, create_dataset_directory, write_file, write_samples


def test_splits_from_list_files(tmp_path):
    create_dataset_directory(tmp_path, MASKS)
    write_file(tmp_path / "train.txt", "\ufeffimages\\0.png masks\\0.png\r\n\r\n 1 \r\ngone\r\n")
    write_file(tmp_path / "val.txt", "1\n2.png")
    dataset = open_dataset(tmp_path)
    assert (dataset.split("train").names, dataset.split("val").names) == (["0", "1"], ["1", "2"])
    assert ["gone" in str(problem) for problem in dataset.problems] == [True, False]
    assert "for training and for scoring" in dataset.problems[1].message


def test_split_lists_distinguish_repeated_names_by_directory(tmp_path):
    for city in ("ulm", "bonn"):
        write_samples(tmp_path, f"images/{city}/{{}}.png", f"masks/{city}/{{}}.png", [0])
    write_file(tmp_path / "autosplit_train.txt", "./images/ulm/0.png")
    write_file(tmp_path / "autosplit_val.txt", "bonn/0")
    dataset = open_dataset(tmp_path)
    assert (dataset.split("train").names, dataset.split("val").names) == (["ulm/0"], ["bonn/0"])
