"""Decoding stored mask values to classes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from crispseg.data import open_dataset, survey
from crispseg.io.mask_decoding.codes import compute_voc_color
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import count_values
from tests.data.helpers import (
    COLORS,
    assert_masks,
    create_dataset_directory,
    create_mask,
    read_masks,
    save_image,
    write_file,
)

MASKS = [create_mask(seed) for seed in range(3)]
DISCS = [(mask == 2).astype(np.uint8) for mask in MASKS]
VOC_PALETTE = np.array([compute_voc_color(label) for label in range(256)], np.uint8)
TABLE = "name,r,g,b\nsea,40,60,200\nland,60,180,70\nsun,220,50,40\n"


def add_ignored_border(mask):
    return np.pad(mask[1:-1, 1:-1], 1, constant_values=255)


def upscale_mask(mask):
    return mask.repeat(4, 0).repeat(4, 1)


@given(arrays(np.int16, array_shapes(min_dims=2, max_dims=3)))
def test_count_values_matches_numpy(values):
    for actual, expected in zip(count_values(values), np.unique(values, return_counts=True), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("form", ["palette", "gray", "rgb", "gray as rgb", "16 bits"])
def test_ids_are_exact_and_255_is_ignored(tmp_path, form):
    masks = [add_ignored_border(mask) for mask in MASKS]
    stored = {
        "rgb": [VOC_PALETTE[mask] for mask in masks],
        "gray as rgb": [np.dstack([mask] * 3) for mask in masks],
        "16 bits": [mask.astype(np.uint16) for mask in masks],
    }.get(form, masks)
    dataset = open_dataset(
        create_dataset_directory(tmp_path, stored, palette=VOC_PALETTE if form == "palette" else None)
    )
    assert (len(dataset.labels), dataset.labels.ignore) == (3, 255)
    assert_masks(dataset, masks)


def test_color_table_defines_ignored_color(tmp_path):
    masks = [add_ignored_border(mask) for mask in MASKS]
    palette = np.vstack([COLORS, np.full((253, 3), 255, np.uint8)])
    write_file(tmp_path / "class_dict.csv", TABLE + "Void,255,255,255\n")
    dataset = open_dataset(create_dataset_directory(tmp_path, [palette[mask] for mask in masks]))
    assert dataset.labels.names == ("sea", "land", "sun")
    assert_masks(dataset, masks)


@pytest.mark.parametrize("region", [np.s_[3, 4], np.s_[3:9, 2:8], np.s_[3, :8]])
@pytest.mark.parametrize("color", [(200, 0, 200), (50, 120, 135)])
def test_unlisted_color_error_names_file(tmp_path, region, color):
    stored = [COLORS[mask] for mask in MASKS]
    stored[1][region] = color
    write_file(tmp_path / "class_dict.csv", TABLE)
    dataset = open_dataset(create_dataset_directory(tmp_path, stored))
    with pytest.raises(InputError, match=rf"1\.png holds the color \({color[0]}, .*class_dict\.csv"):
        dataset[1]
    assert survey(dataset).usable_indices == [0, 2]


@pytest.mark.parametrize(
    "table", [None, "road\ncrack", "id,name\n0,road\n1,crack", "id,name\n0,road\n255,crack", "crack"]
)
@pytest.mark.parametrize("edges", ["hard", "outline", "blurred", "outliers"])
def test_binary_0_and_255_are_two_classes(tmp_path, edges, table):
    stored = [disc * np.uint8(255) for disc in DISCS]
    if edges == "outline":
        stored[1][(DISCS[1] == 1) & ~ndimage.binary_erosion(DISCS[1])] = 128
    elif edges == "blurred":
        stored[1] = ndimage.gaussian_filter(stored[1], 0.7)
    elif edges == "outliers":
        stored[1][1, 1:3] = 100
    if table:
        write_file(tmp_path / "classes.txt", table)
    dataset = open_dataset(create_dataset_directory(tmp_path, stored))
    assert len(dataset.labels) == 2
    assert any("255" in note or "renumbered" in note for note in dataset.notes)
    assert_masks(dataset, [mask > 127 for mask in stored])


@pytest.mark.parametrize(
    "stored",
    [
        [disc.astype(bool) for disc in DISCS],
        [disc * np.uint16(65535) for disc in DISCS],
        [np.dstack([disc * np.uint8(255)] * 3) for disc in DISCS],
        [disc[..., None] * np.array([255, 0, 0], np.uint8) for disc in DISCS],
        [disc[..., None] * np.array([0, 0, 0, 255], np.uint8) for disc in DISCS],
        [disc[..., None] * np.array([9, 200, 90, 255], np.uint8) for disc in DISCS],
        [DISCS[0], DISCS[1] * np.uint8(255), DISCS[2]],
    ],
    ids=["one bit", "16 bits", "rgb", "red", "alpha only", "transparent background", "mixed"],
)
def test_binary_mask_variants_are_decoded(tmp_path, stored):
    dataset = open_dataset(create_dataset_directory(tmp_path, stored))
    assert dataset.labels.names == ("background", "foreground")
    assert_masks(dataset, DISCS)


def test_thin_class_beside_ignored_pixels_is_not_antialiasing(tmp_path):
    mask = np.zeros((24, 32), np.uint8)
    mask[12], mask[:5] = 1, 255
    assert_masks(open_dataset(create_dataset_directory(tmp_path, [mask])), [mask])


def test_thin_gray_level_is_a_class(tmp_path):
    mask = np.zeros((24, 32), np.uint8)
    mask[12], mask[:5] = 1, 2
    assert_masks(open_dataset(create_dataset_directory(tmp_path, [np.array([0, 128, 255], np.uint8)[mask]])), [mask])


@pytest.mark.parametrize("levels", [(0, 128, 255), (0, 38, 75), (60, 120, 180), (0, 100, 7100)])
def test_gray_levels_are_numbered_in_order(tmp_path, levels):
    table = np.array(levels, np.min_scalar_type(max(levels)))
    assert_masks(open_dataset(create_dataset_directory(tmp_path, [table[mask] for mask in MASKS])), MASKS)


def test_sparse_ids_are_preserved(tmp_path):
    masks = [np.array([0, 4, 13], np.uint8)[mask] for mask in MASKS]
    dataset = open_dataset(create_dataset_directory(tmp_path, masks))
    assert len(dataset.labels) == 14
    assert_masks(dataset, masks)


def test_id_255_is_a_class_with_more_than_255_classes(tmp_path):
    mask = np.array([0, 255, 300], np.uint16)[MASKS[0]]
    mask[0], mask[1, :5] = 65535, 1
    dataset = open_dataset(create_dataset_directory(tmp_path, [mask]))
    assert (len(dataset.labels), dataset.labels.ignore) == (301, 65535)
    assert_masks(dataset, [mask])


def test_negative_ids_are_ignored(tmp_path):
    mask = MASKS[0].astype(np.int32)
    mask[0] = -1
    assert_masks(open_dataset(create_dataset_directory(tmp_path, [mask], ".tif")), [mask.astype(np.uint8)])


def test_ids_in_one_color_channel_are_decoded(tmp_path):
    stored = [mask[..., None] * np.array([1, 0, 0], np.uint8) for mask in MASKS]
    assert_masks(open_dataset(create_dataset_directory(tmp_path, stored)), MASKS)


def test_reordered_palettes_are_decoded_by_color(tmp_path):
    colors = np.array([[0, 0, 0], [10, 200, 10], [200, 10, 10]])
    create_dataset_directory(tmp_path, MASKS, palette=colors)
    save_image(tmp_path / "masks" / "1.png", 2 - MASKS[1], palette=colors[::-1])
    assert_masks(open_dataset(tmp_path), MASKS)


@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize("damage", ["drift", "jpeg", "smoothed"])
def test_perturbed_colors_map_to_nearest_class(tmp_path, damage, with_table):
    colors = np.array([[0, 0, 0], [60, 180, 70], [220, 50, 40]], np.uint8)
    masks = [upscale_mask(mask) for mask in MASKS]
    stored = [colors[mask] for mask in masks]
    if damage == "drift":
        stored[1] += 1
    elif damage == "smoothed":
        stored = [
            ndimage.gaussian_filter(colors[mask].astype(float), (0.6, 0.6, 0)).round().astype(np.uint8)
            for mask in masks
        ]
    if with_table:
        write_file(tmp_path / "class_dict.csv", TABLE.replace("40,60,200", "0,0,0"))
    dataset = open_dataset(create_dataset_directory(tmp_path, stored, ".jpg" if damage == "jpeg" else ".png"))
    assert len(dataset.labels) == 3
    assert np.mean(np.equal(read_masks(dataset), masks)) > (0.99 if damage == "jpeg" else 0.998)


@pytest.mark.parametrize("quality", [50, 95])
@pytest.mark.parametrize("thin", [False, True])
def test_binary_jpeg_masks_are_decoded(tmp_path, thin, quality):
    masks = [upscale_mask(disc) for disc in DISCS]
    masks = [mask - ndimage.binary_erosion(mask, iterations=2) for mask in masks] if thin else masks
    dataset = open_dataset(
        create_dataset_directory(tmp_path, [mask * np.uint8(255) for mask in masks], ".jpg", quality=quality)
    )
    assert_masks(dataset, masks)


def test_jpeg_id_masks_are_rejected(tmp_path):
    with pytest.raises(InputError, match="Export the masks as PNG"):
        open_dataset(create_dataset_directory(tmp_path, [upscale_mask(mask) for mask in MASKS], ".jpg"))


def test_black_object_on_white_is_foreground(tmp_path):
    dataset = open_dataset(create_dataset_directory(tmp_path, [(1 - disc) * np.uint8(255) for disc in DISCS]))
    assert (dataset.labels.names, dataset.labels.background) == (("foreground", "background"), (1,))
    assert_masks(dataset, [1 - disc for disc in DISCS])


def test_instance_masks_are_one_class_by_default(tmp_path):
    cells = np.zeros((24, 32), np.uint16)
    cells[::4, ::4] = np.arange(1, 49).reshape(6, 8)
    cells = ndimage.maximum_filter(cells, 2)
    masks = [cells, cells * (cells < 30)]
    create_dataset_directory(tmp_path, masks)
    assert_masks(open_dataset(tmp_path), [mask > 0 for mask in masks])
    assert_masks(open_dataset(tmp_path, mask_values="ids"), masks)


def test_mask_values_binary_merges_all_classes(tmp_path):
    assert_masks(
        open_dataset(create_dataset_directory(tmp_path, MASKS), mask_values="binary"), [mask > 0 for mask in MASKS]
    )


@pytest.mark.parametrize(
    ("table", "names", "background"),
    [
        ("id,name\n1,land\n2,sun", ("background", "land", "sun"), (0,)),
        ("id,name\n2,sun\n0,sea\n1,background", ("sea", "background", "sun"), (1,)),
        ("__ignore__\n_background_\nland\nsun\nmoon", ("_background_", "land", "sun", "moon"), (0,)),
        ("id,name\n0,sea\n1,land\n2,sun\n255,void", ("sea", "land", "sun"), (0,)),
        ("land\nsun", ("background", "land", "sun"), (0,)),
    ],
)
def test_class_table_names_ids(tmp_path, table, names, background):
    masks = [np.array([0, 0, 2], np.uint8)[mask] for mask in MASKS]
    masks[0][:4] = 1
    write_file(tmp_path / "classes.txt", table)
    dataset = open_dataset(create_dataset_directory(tmp_path, masks))
    assert (dataset.labels.names, dataset.labels.background) == (names, background)
    assert_masks(dataset, masks)


def test_dominant_void_class_is_background(tmp_path):
    write_file(tmp_path / "class_dict.csv", TABLE.replace("land", "Void"))
    dataset = open_dataset(create_dataset_directory(tmp_path, [COLORS[mask] for mask in MASKS]))
    assert dataset.labels.background == (1,)
    assert_masks(dataset, MASKS)


def test_unlisted_black_is_background(tmp_path):
    write_file(tmp_path / "class_dict.csv", TABLE.replace("sea,40,60,200\n", ""))
    dataset = open_dataset(create_dataset_directory(tmp_path, [COLORS[mask] * (mask > 0)[..., None] for mask in MASKS]))
    assert dataset.labels.names == ("background", "land", "sun")
    assert_masks(dataset, MASKS)


def test_unlisted_id_is_rejected(tmp_path):
    dataset = open_dataset(create_dataset_directory(tmp_path, [MASKS[0] * 3]), classes=["background", "a", "b", "c"])
    with pytest.raises(InputError, match=r"0\.png holds the value 6"):
        dataset[0]


def test_color_masks_require_table_with_colors(tmp_path):
    write_file(tmp_path / "classes.txt", "sea\nland\nsun")
    create_dataset_directory(tmp_path, [COLORS[mask] for mask in MASKS])
    dataset = open_dataset(tmp_path)
    assert dataset.labels.names[0].startswith("#")
    assert "the color of each class" in dataset.problems[0].message
    with pytest.raises(InputError, match="the color of each class"):
        open_dataset(tmp_path, classes="sea,land,sun")


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_photos_are_rejected_as_masks(tmp_path, channel_shape):
    noise = np.random.default_rng(0).integers(0, 256, (2, 24, 32, *channel_shape), np.uint8)
    with pytest.raises(InputError, match="no flat regions"):
        open_dataset(create_dataset_directory(tmp_path, noise))


def test_mask_values_binary_keeps_low_ids_beside_high_ids(tmp_path):
    stored = [np.array([0, 3, 90], np.uint8)[mask] for mask in MASKS]
    dataset = open_dataset(create_dataset_directory(tmp_path, stored), mask_values="binary")
    assert_masks(dataset, [mask > 0 for mask in MASKS])


def test_ignore_row_keeps_its_position_in_name_list(tmp_path):
    dataset = open_dataset(create_dataset_directory(tmp_path, MASKS), classes="road,ignore,car")
    assert_masks(dataset, [np.array([0, 255, 1])[mask] for mask in MASKS])
