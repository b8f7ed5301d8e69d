import numpy as np
import pytest
from PIL import Image

from crispseg.data import open_dataset, survey
from crispseg.utils.errors import InputError
from tests.data.helpers import LARGE, SMALL, assert_masks, create_box_mask, create_image, save_image, write_file


def format_yolo_line(label, points):
    """Format a box, or a rectangle from `helpers` with its vertices on the outermost pixels."""
    if points in (LARGE, SMALL):
        points = np.subtract(points, [0, 0, 1, 0, 1, 1, 0, 1])
    return (
        " ".join([str(label), *(f"{value / (32, 24)[index % 2]:.6f}" for index, value in enumerate(points))]) + "\r\n"
    )


@pytest.mark.parametrize("with_table", [False, True])
def test_yolo_reads_polygons(tmp_path, with_table):
    for seed, name in enumerate(("train/images/a", "train/images/b", "valid/images/a", "test/images/a")):
        save_image(tmp_path / f"{name}.jpg", create_image(seed))
    write_file(tmp_path / "train/labels/a.txt", "\ufeff" + format_yolo_line(1, SMALL) + format_yolo_line(0, LARGE))
    write_file(tmp_path / "valid/labels/a.txt", format_yolo_line(1, [12, 9, 8, 6]))
    if with_table:
        write_file(tmp_path / "data.yaml", "train: ../train/images\nnc: 2\nnames: ['sofa', 'dog']\n")
    dataset = open_dataset(tmp_path)
    assert dataset.labels.names[1:] == (("sofa", "dog") if with_table else ("class 0", "class 1"))
    assert_masks(dataset, [create_box_mask(), create_box_mask(0, 0), create_box_mask(0, 255)])
    assert len(dataset.problems) == 3
    assert dataset.splits == {"train": 2, "val": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 4 2 28 2 28 20", "from 0 to 1"),
        ("0 0.1 0.1 0.5 0.1 0.5", "three or more points"),
        ("0 0,1 0,1 0,5 0,1 0,5 0,5", "found '0,1'"),
        ("0 0.1 0.1 0.5 0.1 0.5 nan", "from 0 to 1"),
        ("5 0.1 0.1 0.5 0.1 0.5 0.5", "class 5 is not in"),
    ],
)
def test_yolo_invalid_line_fails_only_its_sample(tmp_path, line, message):
    for seed, text in enumerate((format_yolo_line(0, LARGE), format_yolo_line(0, LARGE) + line)):
        save_image(tmp_path / f"images/{seed}.jpg", create_image(seed))
        write_file(tmp_path / f"labels/{seed}.txt", text)
    result = survey(open_dataset(tmp_path, classes=["sofa"]))
    assert result.usable_indices == [0]
    with pytest.raises(InputError, match=rf"1\.txt, line 2.*{message}"):
        result.check_usable()


def test_yolo_rejects_box_only_dataset(tmp_path):
    save_image(tmp_path / "images/a.jpg", create_image())
    write_file(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match="boxes, not polygons"):
        open_dataset(tmp_path)


def test_yolo_preserves_ids_missing_from_table(tmp_path):
    save_image(tmp_path / "images/a.jpg", create_image())
    write_file(tmp_path / "labels/a.txt", format_yolo_line(2, LARGE))
    write_file(tmp_path / "data.yaml", "names:\n  0: sofa\n  2: dog\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.labels.names, dataset.read_mask(0).max()) == (("background", "sofa", "class 1", "dog"), 3)


@pytest.mark.parametrize("width", [256, 300])
def test_yolo_keeps_one_pixel_wide_line(tmp_path, width):
    columns = np.arange(40, 206)
    points = np.column_stack([columns, 30 + (columns - 40) // 3])
    expected = np.zeros((110, width), np.uint8)
    expected[points[:, 1], points[:, 0]] = 1
    contour = np.concatenate([points, points[-2:0:-1]]) / (width, 110)
    save_image(tmp_path / "images/a.png", expected)
    write_file(tmp_path / "labels/a.txt", "0 " + " ".join(f"{value:.6f}" for value in contour.ravel()))
    assert_masks(open_dataset(tmp_path), [expected])


def test_yolo_polygon_on_image_border_fills_image(tmp_path):
    save_image(tmp_path / "images/a.png", create_image())
    write_file(tmp_path / "labels/a.txt", "0 0 0 1 0 1 1 -0.01 1")
    assert_masks(open_dataset(tmp_path), [np.ones((24, 32))])


def write_yolo_samples(root):
    for seed, name in enumerate(("day/a", "day/b", "night/a", "test/c")):
        save_image(root / f"images/{name}.jpg", create_image(seed))
        write_file(root / f"labels/{name}.txt", format_yolo_line(0, LARGE))
    write_file(root / "first.txt", "./images/day/a.jpg\n./images/day/b.jpg\n")
    write_file(root / "second.txt", "C:\\old\\images\\night\\a.jpg\r\n/old/images/test/c.jpg\r\n")


@pytest.mark.parametrize(
    ("config_directory", "config"),
    [
        ("set", "train: images/day\nval: [images/night, images/test]\ntest:"),
        ("set", "train: first.txt\nvalidation: second.txt"),
        ("set", "train: ../images/day\nval:\n  - ../images/night\n  - ./images/test/"),
        ("set", "path: /old/set\ntrain: /old/set/images/day\nval: second.txt\ntest: ../test/images"),
        ("set", "path: images\ntrain: day\nval: [night, test]"),
        ("configs", "path: ../set\ntrain: images/day\nval: [images/night, images/test]"),
        ("configs", "path: {root}\ntrain: first.txt\nval: [images/night, images/test]"),
    ],
)
def test_yolo_config_defines_splits(tmp_path, config_directory, config):
    write_yolo_samples(tmp_path / "set")
    text = config.format(root=tmp_path / "set") + "\nnames: [sofa]\n"
    config_path = write_file(tmp_path / config_directory / "data.yaml", text)
    for path in (config_path, config_path.parent):
        dataset = open_dataset(path)
        assert [entry.splits for entry in dataset.entries] == [("train",), ("train",), ("val",), ("val",)]
        assert (dataset.labels.names, dataset.problems) == (("background", "sofa"), ())
        assert_masks(dataset, [create_box_mask(1, 1)] * 4)


def test_yolo_conflicting_configs_require_selection(tmp_path):
    write_yolo_samples(tmp_path)
    write_file(tmp_path / "fold1.yaml", "train: first.txt\nval: second.txt\nnames: [sofa]")
    write_file(tmp_path / "fold2.yaml", "train: second.txt\nval: first.txt\nnames: [couch]")
    with pytest.raises(InputError, match="different splits"):
        open_dataset(tmp_path)
    dataset = open_dataset(tmp_path / "fold2.yaml", "val")
    assert (dataset.names, dataset.labels.names[1]) == (["day/a", "day/b"], "couch")


def test_yolo_config_without_names_sets_class_count(tmp_path):
    write_yolo_samples(tmp_path)
    write_file(tmp_path / "data.yaml", "train: images/day\nval: images/gone\nnc: 3")
    dataset = open_dataset(tmp_path)
    assert len(dataset.labels) == 4
    assert "'images/gone', does not exist" in dataset.problems[0].message


def test_yolo_rejects_keypoints(tmp_path):
    write_yolo_samples(tmp_path)
    write_file(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [person]")
    with pytest.raises(InputError, match="keypoints"):
        open_dataset(tmp_path)


def test_yolo_val_that_repeats_train_is_no_split(tmp_path):
    write_yolo_samples(tmp_path)
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [sofa]")
    assert open_dataset(tmp_path).splits == {"train": 4}


@pytest.mark.parametrize("mask_orientation", ["auto", "stored"])
def test_yolo_polygons_are_in_displayed_frame_by_default(tmp_path, mask_orientation):
    exif = Image.Exif()
    exif[274] = 6
    is_stored = mask_orientation == "stored"
    save_image(tmp_path / "images/a.jpg", create_image(shape=(24, 32) if is_stored else (32, 24)), exif=exif)
    write_file(tmp_path / "labels/a.txt", format_yolo_line(0, SMALL))
    assert_masks(
        open_dataset(tmp_path, mask_orientation=mask_orientation), [np.rot90(create_box_mask(0, 1), -is_stored)]
    )
