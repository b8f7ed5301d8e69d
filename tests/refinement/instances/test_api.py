import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage

from crispseg import InputError, Instances, refine, refine_instances
from crispseg.core.detections import Region

FORMS = {
    "bool": lambda masks: {"masks": masks},
    "uint8": lambda masks: {"masks": masks * np.uint8(255)},
    "float": lambda masks: {"masks": masks.astype(np.float32)},
    "own id": lambda masks: {"masks": masks * np.array([3, 7, 9])[:, None, None]},
    "singleton axis": lambda masks: {"masks": masks[:, None]},
    "batch of one": lambda masks: {"masks": masks[None]},
    "instances last": lambda masks: {"masks": np.moveaxis(masks, 0, -1)},
    "list": lambda masks: {"masks": list(masks)},
    "Pillow": lambda masks: {"masks": [Image.fromarray(mask) for mask in masks]},
    "regions": lambda masks: {"masks": [Region.from_mask(mask) for mask in masks]},
    "id image": lambda masks: {"masks": (masks * np.array([3, 7, 300])[:, None, None]).max(axis=0)},
    "logits": lambda masks: {"logits": 8.0 * masks - 4},
    "logits as masks": lambda masks: {"masks": 8.0 * masks - 4},
    "infinite logits": lambda masks: {"logits": np.where(masks, 5, -np.inf)},
    "float16 probs": lambda masks: {"probs": (0.8 * masks + 0.1).astype(np.float16)},
    "probs as masks": lambda masks: {"masks": 0.8 * masks + 0.1},
    "probs as logits": lambda masks: {"logits": 0.8 * masks + 0.1},
    "8-bit probs": lambda masks: {"probs": (200 * masks + 30).astype(np.uint8)},
    "masked": lambda masks: {"logits": np.ma.masked_array(np.where(masks, 4.0, 9999), ~masks)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_and_improved(objects, form):
    result = refine_instances(objects.image, **FORMS[form](objects.rough_masks))
    assert_array_equal(result.before, objects.rough_masks)
    assert result.masks.dtype == bool
    assert objects.compute_ious(result.masks).min() > 0.97


@pytest.mark.parametrize(
    "convert",
    [lambda image: image.transpose(2, 0, 1)[None] / 255, Image.fromarray, lambda image: image.repeat(3, axis=2)],
)
def test_image_layouts(objects, convert):
    result = refine_instances(convert(objects.image), masks=objects.rough_masks[:, None])
    assert objects.compute_ious(result.masks).min() > 0.97


def test_exact_masks_are_unchanged(objects):
    result = refine_instances(objects.image, masks=objects.masks)
    assert_array_equal(result.masks, objects.masks)
    assert_array_equal(result.boxes, objects.boxes)


@pytest.mark.parametrize("form", ["probs", "logits", "masks"])
def test_per_box_masks_gain_detail(objects, form):
    probs = objects.create_box_probs(14)
    values = {"probs": probs, "logits": np.log((probs + 1e-4) / (1.0001 - probs)), "masks": probs > 0.5}[form]
    result = refine_instances(objects.image, **{form: values}, boxes=objects.boxes)
    before, after = objects.compute_ious(result.before), objects.compute_ious(result.masks)
    assert before[1] < 0.96
    assert after.min() > 0.98


def test_cropped_masks_of_different_shapes_are_pasted_exactly(objects):
    crops = [Region.from_mask(mask).mask for mask in objects.masks]
    assert_array_equal(
        refine_instances(objects.image, masks=crops, boxes=objects.boxes, crf="none").masks, objects.masks
    )


def test_box_beyond_the_image_keeps_its_scale(objects):
    half = np.ones((1, 28, 28)) * (np.arange(28) < 21)
    result = refine_instances(objects.image, masks=half, boxes=[[-50, 0, 50, 120]], crf="none")
    assert result.boxes.tolist() == [[0, 0, 25, 120]]
    assert result.masks[0, :, :25].all()


@pytest.mark.parametrize("hint", ["none", "letterbox", "boxes"])
@pytest.mark.parametrize(("letterbox", "top"), [("center", 10), ("top-left", 0)])
def test_letterboxed_logits(objects, letterbox, top, hint):
    hints = {"none": {}, "letterbox": {"letterbox": letterbox}, "boxes": {"boxes": objects.boxes}}
    result = refine_instances(objects.image, logits=12 * objects.create_letterboxed_probs(top) - 6, **hints[hint])
    assert objects.compute_ious(result.masks).min() > 0.97


def test_prototype_masks_are_cropped_to_their_boxes(objects):
    union = objects.create_letterboxed_probs(10).max(axis=0, keepdims=True).repeat(3, axis=0)
    result = refine_instances(objects.image, logits=12 * union - 6, boxes=objects.boxes)
    assert objects.compute_ious(result.masks).min() > 0.97


def test_small_id_image_is_resized(objects):
    ids = (objects.masks * np.arange(1, 4)[:, None, None]).max(axis=0)[1::2, 1::2]
    assert objects.compute_ious(refine_instances(objects.image, masks=ids).masks).min() > 0.97


def test_result_does_not_depend_on_order_or_threads(objects):
    expected = refine_instances(objects.image, masks=objects.rough_masks, threads=1).masks
    assert_array_equal(
        refine_instances(objects.image, masks=objects.rough_masks[::-1], threads=2).masks[::-1], expected
    )


def test_explicit_crf_matches_refine_when_the_padded_box_is_the_image(objects):
    image, mask = objects.image[12:112, 62:164], objects.rough_masks[1, 12:112, 62:164]
    expected = refine(image, labels=mask, crf="psa").labels
    assert_array_equal(refine_instances(image, masks=mask, crf="psa").masks[0], expected)


def test_max_boundary_error_limits_changes(objects):
    loose = ndimage.binary_dilation(objects.masks, iterations=6, axes=(1, 2))
    for before, after in zip(
        loose, refine_instances(objects.image, masks=loose, max_boundary_error=2).masks, strict=True
    ):
        assert after[ndimage.distance_transform_edt(before) > 3].all()
        assert after.sum() < before.sum()


@pytest.mark.parametrize("max_boundary_error", [None, 10])
@pytest.mark.parametrize("offset", [-4, 6])
def test_constant_offset_is_removed(objects, offset, max_boundary_error):
    depths = np.array([ndimage.distance_transform_edt(mask ^ (offset > 0)) for mask in objects.masks])
    masks = depths <= offset if offset > 0 else depths > -offset
    result = refine_instances(objects.image, masks=masks, max_boundary_error=max_boundary_error)
    assert objects.compute_ious(result.masks).min() > 0.98


def test_exact_mask_among_loose_ones_is_not_eroded(objects):
    image, truth = np.tile(objects.image[:80, :68], (1, 4, 1)), np.zeros((4, 80, 272), bool)
    for index, mask in enumerate(truth):
        mask[:, 68 * index : 68 * (index + 1)] = objects.masks[0, :80, :68]
    masks = np.array([truth[0], *(ndimage.distance_transform_edt(~mask) <= 5 for mask in truth[1:])])
    assert (refine_instances(image, masks=masks).masks != truth).sum(axis=(1, 2)).max() < 0.01 * truth[0].sum()


def test_exact_mask_with_a_stronger_concentric_edge_is_unchanged(objects):
    distances = np.hypot(*(np.indices((120, 120)) - 60))
    image = np.select([distances < 34, distances < 40], [250, 110], 80).astype(np.uint8)
    mask = refine_instances(image, masks=distances < 40).masks[0]
    assert (mask != (distances < 40)).mean() < 0.002


def test_resampled_masks_keep_their_accuracy():
    """The image has no edge at the boundary, so a correction by the width of the ramp would only do harm."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(128, 200, (160, 160, 3)), 3, axes=(0, 1))
    probs = ((50 - np.hypot(*(np.indices((160, 160)) - 80))) / 10 + 0.5).clip(0, 1)
    image = texture.clip(0, 255).astype(np.uint8)
    result, whole_image = refine_instances(image, probs=probs), refine(image, probs=probs)
    assert (result.masks != result.before).mean() < whole_image.changed / 2


def test_nodata_pixels_keep_their_labels(objects):
    nodata = np.zeros(objects.masks.shape[1:], bool)
    nodata[50:70] = True
    result = refine_instances(objects.image, probs=objects.create_box_probs(14), boxes=objects.boxes, nodata=nodata)
    assert_array_equal(result.masks[:, nodata], result.before[:, nodata])
    assert (result.masks != result.before).any()


def test_small_and_unsupported_instances_do_not_vanish(objects):
    masks = np.zeros((3, 120, 200), bool)
    masks[0, 100, 10] = masks[1, 90:94, 40:44] = masks[2, 5, 120:190] = True
    assert refine_instances(objects.image, masks=masks, max_boundary_error=8).masks.any(axis=(1, 2)).all()


def test_small_part_of_an_instance_does_not_vanish(objects):
    image, masks = objects.image.copy(), objects.rough_masks
    image[100:106, 20:26], masks[0, 100:106, 20:26] = image[38, 34], True
    assert refine_instances(image, masks=masks).masks[0, 100:106, 20:26].mean() > 0.8


@pytest.mark.parametrize("masks", [[], np.zeros((0, 120, 200), bool), np.zeros((0, 1, 28, 28))])
def test_no_instances_give_an_empty_result(objects, masks):
    result = refine_instances(objects.image, masks=masks, boxes=np.zeros((0, 4)), overlap="resolve")
    assert (len(result), result.masks.shape, result.boxes.shape, result.to_polygons()) == (0, (0, 120, 200), (0, 4), [])
    assert_array_equal(result.to_label_image(), np.zeros((120, 200)))


def test_empty_masks_and_boxes_keep_their_index(objects):
    probs = np.concatenate([objects.create_box_probs(28), np.ones((2, 28, 28))])
    probs[0] = 0
    result = refine_instances(objects.image, probs=probs, boxes=[*objects.boxes, [300, 5, 340, 50], [9, 9, 9, 40]])
    assert result.masks.any(axis=(1, 2)).tolist() == [False, True, True, False, False]
    assert [len(polygons) for polygons in result.to_polygons()] == [0, 1, 1, 0, 0]
    assert np.unique(result.to_label_image()).tolist() == [0, 2, 3]


def test_mask_that_fills_the_image_is_unchanged(objects):
    assert refine_instances(objects.image, masks=np.ones((1, 120, 200), bool)).masks.all()


def test_overlaps_are_kept_or_resolved(objects):
    part = np.zeros((1, 120, 200), bool)
    part[0, 55:70, 105:120] = True
    masks = np.concatenate([part, objects.masks[[1, 1]]])
    instances = Instances(masks=masks, scores=[0.2, 0.5, 0.9], class_ids=[4, 5, 6])
    kept, resolved = (refine_instances(objects.image, instances, overlap=mode) for mode in ("keep", "resolve"))
    assert kept.masks[:, 62, 112].all()
    assert_array_equal(resolved.masks, [kept.masks[0], np.zeros((120, 200)), kept.masks[2] & ~kept.masks[0]])
    assert_array_equal(kept.to_label_image(kept.class_ids), 4 * resolved.masks[0] + 6 * resolved.masks[2])


def test_resolving_partitions_the_union():
    generator, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    centers, radii = generator.uniform(10, 54, (2, 12, 1, 1)), generator.uniform(4, 22, (12, 1, 1))
    logits = radii - np.hypot(y - centers[0], x - centers[1])
    result = refine_instances(np.zeros((64, 64)), logits=logits, crf="none", overlap="resolve")
    assert_array_equal(result.masks.sum(axis=0), (logits > 0).any(axis=0))
    assert not (result.masks & (logits <= 0)).any()


def test_nested_regions_of_a_volume_stay_nested():
    distances = np.linalg.norm(np.indices((24, 40, 44)) - np.array([12, 20, 22])[:, None, None, None], axis=0)
    truth = distances < np.array([11, 8, 5])[:, None, None, None]
    volume = truth.sum(axis=0) * np.array([200, 300, 100, 250])[:, None, None, None]
    volume = volume + np.random.default_rng(0).normal(0, 10, volume.shape)
    probs = ndimage.gaussian_filter(np.roll(truth, 1, axis=3).astype(np.float32), 1.5, axes=(1, 2, 3))
    result = refine_instances(volume, probs=probs, spacing=(1, 1, 1))
    assert (result.masks[:-1] >= result.masks[1:]).all()
    assert (result.masks != truth).sum() < 0.5 * (result.before != truth).sum()
    assert_array_equal(result.to_label_image(), result.masks.sum(axis=0))


@pytest.mark.parametrize("form", ["masks", "probs"])
def test_nested_regions_of_an_image_stay_nested(objects, form):
    core = ndimage.binary_erosion(objects.masks[1], iterations=14)
    image, truth = np.where(core[..., None], objects.image // 2, objects.image), np.array([core, objects.masks[1]])
    rough = np.roll(truth, (2, 3), (1, 2))
    result = refine_instances(image, **{form: rough if form == "masks" else 0.1 + 0.8 * rough})
    assert (result.masks[0] <= result.masks[1]).all()
    assert (result.masks != truth).sum() < 0.2 * (rough != truth).sum()


def test_cams_start_at_the_background_threshold(objects):
    cams = 40 * ndimage.gaussian_filter(objects.masks.astype(np.float32), 7, axes=(1, 2))[:, 4::8, 4::8] - 1
    result = refine_instances(objects.image, Instances.from_cams(cams, [3, 8, 12]), threshold=0.3)
    assert (result.before.sum(axis=(1, 2)) > 1.1 * objects.masks.sum(axis=(1, 2))).all()
    labels = result.to_label_image(result.class_ids)
    assert objects.compute_ious(labels == np.array([3, 8, 12])[:, None, None]).min() > 0.9


def test_polygons_keep_holes_and_parts(objects):
    mask = objects.masks[0] | objects.masks[2]
    mask[30:40, 30:40] = False
    ((disk, rectangle),) = refine_instances(objects.image, masks=mask, crf="none").to_polygons()
    assert [len(disk.holes), len(rectangle.holes)] == [1, 0]
    assert [*rectangle.exterior.min(axis=0), *rectangle.exterior.max(axis=0)] == objects.boxes[2].tolist()


def test_memory_does_not_grow_with_the_image_area_per_instance(objects):
    image, probs = np.tile(objects.image, (8, 8, 1)), objects.create_box_probs(14)[[0] * 64]
    boxes = objects.boxes[0] + np.tile(np.indices((8, 8)).reshape(2, -1).T * [200, 120], 2)
    refine_instances(objects.image, probs=probs[:1], boxes=boxes[:1])  # Loads the kernels.
    tracemalloc.start()
    try:
        result = refine_instances(image, probs=probs, boxes=boxes, threads=1)
        stored_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(stored_bytes, peak_bytes) < result.masks.nbytes


@pytest.mark.parametrize("size", [(1, 9), (7, 2), (5, 300)])
def test_tiny_images(size):
    image, box = np.full((*size, 3), 99, np.uint8), [[0, 0, size[1] + 1, size[0] + 1]]
    for arguments in ({"masks": np.ones((2, *size), bool)}, {"probs": np.full((1, 14, 14), 0.9), "boxes": box}):
        assert refine_instances(image, **arguments, channel_axis=-1).masks.all()


BOX_MASKS, FULL_MASKS = np.ones((2, 28, 28)), np.ones((2, 120, 200), bool)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"masks": FULL_MASKS, "probs": FULL_MASKS}, "masks and probs"),
        ({"instances": FULL_MASKS}, "must be an Instances"),
        ({"instances": Instances(masks=FULL_MASKS), "boxes": [[0, 0, 9, 9]] * 2}, "must be omitted"),
        ({"instances": Instances(masks=FULL_MASKS, class_ids=[1])}, "class_ids= needs shape"),
        ({"masks": "masks.npy"}, "Read a file"),
        ({"masks": np.ones(5)}, r"must be \(N, H, W\)"),
        ({"masks": np.ones((2, 3, 120, 200))}, "from_sam"),
        ({"masks": np.ones((2, 200, 120))}, "swapped"),
        ({"masks": [np.ones((5, 5)), np.ones((6, 6))]}, "different shapes"),
        ({"masks": [np.ones((5, 5)), np.ones((6, 6, 6))], "boxes": [[0, 0, 9, 9]] * 2}, "same number of axes"),
        ({"masks": BOX_MASKS, "boxes": [[0, 0, 9, 9]]}, r"boxes= needs shape \(2, 4\)"),
        ({"masks": BOX_MASKS, "boxes": [[0, 0, 9, 9], [0, 0, 9]]}, "boxes"),
        ({"masks": BOX_MASKS, "boxes": [[50, 50, 9, 9]] * 2}, "inverted"),
        ({"masks": BOX_MASKS, "boxes": [[0.1, 0.1, 0.9, 0.9]] * 2}, "must be in pixels"),
        ({"masks": BOX_MASKS, "boxes": [[0, 0, np.nan, 9]] * 2}, "NaN"),
        ({"logits": np.full((2, 120, 200), np.nan)}, "NaN"),
        ({"probs": -5.0 * FULL_MASKS}, "as logits="),
        ({"probs": 7.5 * FULL_MASKS}, "from_cams"),
        ({"masks": FULL_MASKS, "overlap": "merge"}, "keep or resolve"),
        ({"masks": FULL_MASKS, "threshold": 30}, "between 0 and 1"),
        ({"masks": FULL_MASKS, "letterbox": "middle"}, "letterbox= must be"),
        ({"masks": FULL_MASKS, "channel_axis": 7}, "channel_axis=7"),
        ({"masks": FULL_MASKS, "max_boundary_error": "far"}, "max_boundary_error= must be"),
        ({"masks": FULL_MASKS, "max_boundary_error": np.nan}, "max_boundary_error= must be"),
    ],
)
def test_invalid_arguments_are_refused(objects, arguments, message):
    with pytest.raises(InputError, match=message):
        refine_instances(objects.image, **arguments)


def test_per_box_masks_without_boxes_are_refused(objects):
    with pytest.raises(InputError, match="boxes="):
        refine_instances(objects.image, probs=objects.create_box_probs(28))


def test_flipped_masks_are_refused(objects):
    with pytest.raises(InputError, match=r"masks= does not match .* flipped horizontally"):
        refine_instances(objects.image, masks=objects.masks[..., ::-1])
