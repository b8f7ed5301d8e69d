import base64
import pickle

import numpy as np
import pytest

from crispseg.data import open_dataset
from tests.data.helpers import (
    assert_masks,
    create_box_mask,
    create_image,
    save_image,
    write_file,
)


def write_labelme(path, shapes, **fields):
    shapes = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return write_file(path, {"shapes": shapes, "imagePath": "old.jpg", "imageHeight": 24, "imageWidth": 32, **fields})


SHAPES = [("sofa", "polygon", [[4, 2], [27, 2], [27, 19], [4, 19]]), ("dog", "rectangle", [[15, 11], [8, 6]])]


@pytest.mark.parametrize("image", ["beside", "elsewhere", "old name", "embedded"])
def test_labelme_finds_image(tmp_path, image):
    name = {"beside": "json/a.png", "elsewhere": "pictures/A.png"}.get(image, "pictures/old.png")
    pillow_image = save_image(tmp_path / name, create_image())
    data = base64.b64encode(pillow_image.read_bytes()).decode() if image == "embedded" else None
    if data:
        pillow_image.unlink()
    write_labelme(tmp_path / "json/a.json", SHAPES, imageData=data)
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    assert dataset.labels.names == ("background", "dog", "sofa")
    assert_masks(dataset, [create_box_mask(2, 1)])
    np.testing.assert_array_equal(dataset[0].image, create_image())


def test_labelme_uses_class_table_and_reports_problems(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"{name}.jpg", create_image())
    write_file(tmp_path / "labels.txt", "__ignore__\n_background_\nSofa\ncat\n")
    write_labelme(tmp_path / "a.json", SHAPES)
    write_labelme(tmp_path / "b.json", [("__ignore__", *SHAPES[1][1:])])
    write_file(tmp_path / "c.json", '{"shapes": [')
    dataset = open_dataset(tmp_path)
    assert dataset.labels.names == ("_background_", "Sofa", "cat", "dog")
    assert_masks(dataset, [create_box_mask(1, 3), create_box_mask(0, 255)])
    result = {problem.path.name: problem.fatal for problem in dataset.problems}
    assert result == {"c.json": True, "a.json": False, "c.jpg": False, "d.jpg": False}


def test_open_dataset_prefers_polygons_to_few_mask_files(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"{name}.jpg", create_image())
        write_labelme(tmp_path / f"{name}.json", SHAPES)
    save_image(tmp_path / "a_mask.png", create_box_mask())
    assert open_dataset(tmp_path).format == "labelme"
    assert len(open_dataset(tmp_path, format="folder")) == 1
