import pytest

from crispseg.data import open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import assert_masks, create_box_mask, create_image, save_image, write_file


@pytest.mark.parametrize(
    "small",
    [
        'box xtl="8" ytl="6" xbr="16" ybr="12"',
        'box xtl="9" ytl="5" xbr="15" ybr="13" rotation="90"',
        'mask rle="9, 8, 1, 8, 1, 8, 1, 8, 1, 8, 1, 8, 1" left="8" top="5" width="9" height="7"',
    ],
)
def test_cvat_draws_shapes(tmp_path, small):
    save_image(tmp_path / "images/a.jpg", create_image())
    labels = "<label><name>sofa</name><color>#ff0010</color></label><label><name>dog</name></label>"
    write_file(
        tmp_path / "annotations.xml",
        f'<?xml version="1.0"?><annotations><meta><task><labels>{labels}</labels></task></meta>'
        f'<image name="a.jpg" subset="Train" width="32" height="24"><{small} label="dog" z_order="1"/>'
        '<polygon label="sofa" points="4,2;28,2;28,20;4,20" z_order="0"/></image></annotations>',
    )
    dataset = open_dataset(tmp_path, "train")
    assert (dataset.labels.names, dataset.labels.colors[1]) == (("background", "sofa", "dog"), (255, 0, 16))
    assert_masks(dataset, [create_box_mask()])


def write_cvat(root, labels, elements):
    save_image(root / "a.jpg", create_image())
    image = f'<image name="a.jpg" width="32" height="24">{elements}</image>'
    write_file(root / "a.xml", f"<annotations><meta><job><labels>{labels}</labels></job></meta>{image}</annotations>")
    return root


def test_cvat_labels_without_area_are_not_classes(tmp_path):
    types = {"night": "tag", "blurry": "any", "lane": "polyline", "sofa": "any", "dog": "polygon", "": "any"}
    labels = "".join(f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in types.items())
    elements = '<tag label="blurry"/><tag label="sofa"/><polygon label="sofa" points="4,2;28,2;28,20;4,20"/>'
    dataset = open_dataset(write_cvat(tmp_path, labels, elements))
    assert dataset.labels.names == ("background", "sofa", "dog")
    assert_masks(dataset, [create_box_mask(1, 1)])


def test_cvat_rejects_shape_with_empty_label(tmp_path):
    with pytest.raises(InputError, match="empty label"):
        open_dataset(write_cvat(tmp_path, "", '<polygon label=" " points="4,2;28,2;28,20"/>'))
