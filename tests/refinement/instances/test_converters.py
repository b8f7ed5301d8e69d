"""torchvision and transformers are called. For the other libraries, stand-ins have the layout of their source."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import InputError, Instances, refine_instances
from crispseg.core.detections import Region


class Sized(SimpleNamespace):
    def __len__(self):
        return self.count


def read_instances(objects, instances):
    return refine_instances(objects.image, instances, crf="none")


@pytest.mark.parametrize("padding", [(0, 0), (4, 4), (3, 4)])
def test_ultralytics_masks_lose_their_padding(objects, padding):
    masks = SimpleNamespace(data=np.pad(objects.masks, ((0, 0), padding, (0, 0))).astype(np.uint8))
    boxes = Sized(count=3, cls=np.array([2.0, 0.0, 5.0]), conf=np.array([0.9, 0.8, 0.3]))
    output = [SimpleNamespace(masks=masks, boxes=boxes, orig_shape=(120, 200))]
    result = read_instances(objects, Instances.from_ultralytics(output))
    assert_array_equal(result.masks, objects.masks)
    assert (result.class_ids.tolist(), result.scores.tolist()) == ([2, 0, 5], [0.9, 0.8, 0.3])


def test_sam_selects_the_best_candidate(objects):
    candidates = np.stack([np.roll(objects.masks, shift, axis=0) for shift in range(3)], axis=1)
    ious = np.array([[0.9, 0.1, 0.2], [0.1, 1.02, 0.2], [0.3, 0.1, 0.8]])
    for instances in (Instances.from_sam((candidates, ious, None)), Instances.from_sam([candidates], ious[None])):
        result = read_instances(objects, instances)
        assert_array_equal(result.masks, objects.masks[[0, 0, 0]])
        assert result.scores.tolist() == [0.9, 1, 0.8]
    one_prompt = Instances.from_sam((objects.masks.astype(np.float32), ious[1], None))
    assert_array_equal(read_instances(objects, one_prompt).masks, objects.masks[[1]])


def test_sam_automatic_masks(objects):
    records = [{"segmentation": mask, "predicted_iou": 0.9} for mask in objects.masks]
    assert_array_equal(read_instances(objects, Instances.from_sam(records)).masks, objects.masks)


@pytest.mark.parametrize("is_pasted", [False, True])
def test_torchvision_masks(objects, is_pasted):
    torch = pytest.importorskip("torch")
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    masks, boxes = torch.tensor(objects.create_box_probs(28))[:, None], torch.tensor(objects.boxes).float()
    masks = paste_masks_in_image(masks, boxes, (120, 200)) if is_pasted else masks
    output = [{"masks": masks, "boxes": boxes, "labels": torch.tensor([1, 2, 1]), "scores": torch.ones(3)}]
    result = refine_instances(objects.image, Instances.from_torchvision(output))
    assert objects.compute_ious(result.masks).min() > 0.97
    assert result.class_ids.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("instance", {"target_sizes": [(120, 200)]}),
        ("instance", {"target_sizes": [(120, 200)], "return_binary_maps": True}),
        ("instance", {}),
        ("panoptic", {"target_sizes": [(120, 200)], "label_ids_to_fuse": set()}),
    ],
)
def test_transformers_post_processing(objects, task, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    outputs = SimpleNamespace(
        class_queries_logits=20 * torch.eye(4)[None, [2, 0, 1]],
        masks_queries_logits=20 * torch.tensor(objects.masks)[None].float() - 10,
    )
    post_process = getattr(transformers.Mask2FormerImageProcessor(), f"post_process_{task}_segmentation")
    output = post_process(outputs, **options)
    result = read_instances(objects, Instances.from_transformers(output))
    segmentation, segments = output[0]["segmentation"].numpy(), output[0]["segments_info"]
    assert result.class_ids.tolist() == [segment["label_id"] for segment in segments]
    if "target_sizes" in options:
        expected = segmentation if segmentation.ndim == 3 else [segmentation == segment["id"] for segment in segments]
        assert_array_equal(result.masks, expected)
    else:
        assert objects.compute_ious(result.masks[np.argsort(result.class_ids)[[2, 0, 1]]]).min() > 0.97


def test_transformers_pipelines(objects):
    segments = [
        {"score": None, "label": "sky", "mask": Image.fromarray(mask * np.uint8(255))} for mask in objects.masks
    ]
    for output in (segments, {"masks": list(objects.masks), "scores": np.array([1.01, 0.9, 0.9])}):
        assert_array_equal(read_instances(objects, Instances.from_transformers(output)).masks, objects.masks)


@pytest.mark.parametrize("is_compact", [False, True])
def test_supervision_detections(objects, is_compact):
    compact_masks = SimpleNamespace(
        offsets=objects.boxes[:, :2],
        image_shape=(120, 200),
        crop=lambda index: Region.from_mask(objects.masks[index]).mask,
    )
    detections = Sized(count=3, mask=compact_masks if is_compact else objects.masks, class_id=None, confidence=None)
    assert_array_equal(read_instances(objects, Instances.from_supervision(detections)).masks, objects.masks)


def test_cams_are_normalized_per_map():
    assert_allclose(Instances.from_cams([[[-1, 2, 4]], [[0, 0, 0]]]).probs, [[[0, 0.5, 1]], [[0, 0, 0]]])


@pytest.mark.parametrize(
    ("convert", "output"),
    [
        (Instances.from_ultralytics, SimpleNamespace(masks=None, boxes=Sized(count=0), orig_shape=(120, 200))),
        (Instances.from_sam, []),
        (
            Instances.from_torchvision,
            {"masks": np.zeros((0, 1, 120, 200)), "labels": np.zeros(0), "scores": np.zeros(0)},
        ),
        (Instances.from_transformers, []),
        (Instances.from_transformers, {"segmentation": None, "segments_info": []}),
        (Instances.from_supervision, Sized(count=0, mask=None, class_id=np.zeros(0), confidence=np.zeros(0))),
        (Instances.from_cams, np.zeros((0, 7, 7))),
    ],
)
def test_output_without_instances(objects, convert, output):
    assert read_instances(objects, convert(output)).masks.shape == (0, 120, 200)


@pytest.mark.parametrize(
    ("convert", "output", "message"),
    [
        (Instances.from_ultralytics, SimpleNamespace(masks=None, boxes=Sized(count=1), orig_shape=(9, 9)), "-seg"),
        (Instances.from_ultralytics, [None, None], r"output\[0\]"),
        (Instances.from_ultralytics, {}, "Ultralytics Results"),
        (Instances.from_sam, np.ones((2, 3, 9, 9)), "predicted IoUs"),
        (Instances.from_sam, [{"segmentation": {"counts": [81]}}], "binary_mask"),
        (Instances.from_torchvision, {"boxes": [], "labels": []}, "'masks'"),
        (Instances.from_transformers, {"logits": None}, "post-process"),
        (Instances.from_supervision, Sized(count=1, mask=None, class_id=None, confidence=None), "no masks"),
    ],
)
def test_unusable_output_is_refused(convert, output, message):
    with pytest.raises(InputError, match=message):
        convert(output)
