import numpy as np
import pytest

from crispseg.data import open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import assert_masks, create_dataset_directory, create_image, create_mask, save_image, write_file

ADE20K_NAMES = ["wall", "building", "sky", "floor", "tree", *["screen"] * 145]
EXPECTED = create_mask()
EXPECTED[:2] = 255
ONE_BASED = EXPECTED + np.uint8(1)


def write_model_config(directory, names):
    return write_file(directory / "config.json", {"id2label": dict(enumerate(names))})


@pytest.mark.parametrize("table", ["none", "config", "object_info"])
@pytest.mark.parametrize("is_converted", [False, True])
def test_ade20k_zero_is_ignored(tmp_path, table, is_converted):
    expected = np.where(EXPECTED == 2, 40, EXPECTED).astype(np.uint8)
    save_image(tmp_path / "set/images/validation/ADE_val_00000001.jpg", create_image())
    save_image(tmp_path / "set/annotations/validation/ADE_val_00000001.png", expected + np.uint8(not is_converted))
    if table == "object_info":
        rows = (f"{index}\t0.1\t9\t9\t{name}, item {index}\n" for index, name in enumerate(ADE20K_NAMES[:5], 1))
        rows = [*rows, *(f"{index}\t0.1\t9\t9\tobject {index}\n" for index in range(6, 151))]
        write_file(tmp_path / "set/objectInfo150.txt", "Idx\tRatio\tTrain\tVal\tName\n" + "".join(rows))
    dataset = open_dataset(
        tmp_path / "set", classes=write_model_config(tmp_path, ADE20K_NAMES) if table == "config" else None
    )
    assert len(dataset.labels) == 150
    assert_masks(dataset, [expected])


def test_image_processor_declares_offset(tmp_path):
    write_file(tmp_path / "preprocessor_config.json", {"do_reduce_labels": True})
    root = create_dataset_directory(tmp_path / "set", [ONE_BASED])
    assert_masks(open_dataset(root, classes=write_model_config(tmp_path, "abcde")), [EXPECTED])


@pytest.mark.parametrize(
    "classes", [None, "a,b,c", "unlabeled,a,b,c", {1: "a", 2: "b", 3: "c"}, {0: "a", 1: "b", 2: "c"}]
)
def test_mask_values_one_based_ignores_zero(tmp_path, classes):
    dataset = open_dataset(create_dataset_directory(tmp_path, [ONE_BASED]), classes=classes, mask_values="one-based")
    assert (len(dataset.labels), dataset.labels.background) == (3, (255,))
    assert_masks(dataset, [EXPECTED])


def test_masks_from_one_to_class_count_are_shifted(tmp_path):
    assert_masks(
        open_dataset(create_dataset_directory(tmp_path, [create_mask() + 1]), classes="a,b,c"), [create_mask()]
    )


def test_one_more_value_than_names_is_ambiguous(tmp_path):
    root = create_dataset_directory(tmp_path / "set", [ONE_BASED])
    for classes in ("a,b,c", write_model_config(tmp_path, "abc")):
        with pytest.raises(InputError, match="mask_values=one-based"):
            open_dataset(root, classes=classes)
    assert_masks(open_dataset(root, classes="background,a,b,c"), [ONE_BASED])
    assert_masks(open_dataset(root, classes="a,b,c,ignore"), [np.where(ONE_BASED == 3, 255, ONE_BASED)])
