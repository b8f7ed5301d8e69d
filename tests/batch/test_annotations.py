"""`refine_annotations`, and `crispseg refine` on a data set."""

import base64
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

from crispseg import InputError, refine_annotations
from crispseg.cli.app import main
from crispseg.core.detections import Region
from crispseg.data import open_dataset
from crispseg.data.formats.coco_rle import encode_region
from crispseg.io.polygons import join_rings, trace_polygons

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

HEIGHT, WIDTH = 90, 130
ROWS, COLUMNS = np.ogrid[:HEIGHT, :WIDTH]
RADII = np.hypot(ROWS - 40, COLUMNS - 45)
TRUTH = ((RADII < 32) & (RADII > 12)) | (np.hypot(ROWS - 60, COLUMNS - 105) < 15)
"""A ring and a disc."""
LOOSE = ndimage.binary_dilation(TRUTH, iterations=3)
FORMATS = ["coco", "yolo", "labelme"]
SAMPLES = ["coco_polygons", "coco_rle", "coco_rle_uncompressed", "labelme_json", "labelme_json_shapes", "yolo_seg"]


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def trace_loose_ring(convention):
    return join_rings([polygon.to_ring() for polygon in trace_polygons(LOOSE, convention=convention)])


def write_image(path, orientation=1):
    noise = np.random.default_rng(0).integers(9, size=(HEIGHT, WIDTH, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = (np.where(TRUTH[..., None], (200, 60, 40), (30, 90, 160)) + noise).astype(np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)


def write_coco(root, segmentations, names=("a.png",), **fields):
    """Give each image one annotation for each of `segmentations`."""
    for name in names:
        write_image(root / "images" / name, **fields)
    annotations = [
        {"id": 100 * image_id + index, "image_id": image_id, "category_id": 3, "segmentation": segmentation}
        | {"area": 1, "bbox": [0, 0, 1, 1], "iscrowd": int(isinstance(segmentation, dict)), "extra": {"track": index}}
        for index, segmentation in enumerate(segmentations)
        for image_id in range(1, len(names) + 1)
    ]
    images = [{"id": key, "file_name": name, "height": HEIGHT, "width": WIDTH} for key, name in enumerate(names, 1)]
    categories = [{"id": 3, "name": "ring"}]
    document = {"info": {"by": "Zoë"}, "images": images, "annotations": annotations, "categories": categories}
    (root / "coco.json").write_text(json.dumps(document))
    return document


def write_labelme(root, shapes, name="a", **fields):
    write_image(root / f"{name}.png")
    document = {"shapes": shapes, "imagePath": f"{name}.png", "imageHeight": HEIGHT, "imageWidth": WIDTH} | fields
    (root / f"{name}.json").write_text(json.dumps(document))
    return document


def write_dataset(root, format):
    """Write two images with one loose object each, and return the annotation file of the first."""
    if format == "coco":
        write_coco(root, [[trace_loose_ring("coco").ravel().tolist()]], ("a.png", "b.png"))
        return Path("coco.json")
    for name in "ab":
        if format == "labelme":
            write_labelme(root, [{"label": "ring", "points": trace_loose_ring("pillow").tolist()}], name)
            continue
        write_image(root / f"images/train/{name}.png")
        (root / "labels/train").mkdir(parents=True, exist_ok=True)
        coordinates = (trace_loose_ring("opencv") / (WIDTH, HEIGHT)).ravel()
        (root / f"labels/train/{name}.txt").write_text(f"0 {' '.join(map(str, coordinates))}\n")
        (root / "data.yaml").write_text(f"path: {root}\ntrain: images/train\nnames: [ring]\n")
    return Path("a.json" if format == "labelme" else "labels/train/a.txt")


def read_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def read_instance_masks(root):
    masks = []
    for entry in open_dataset(root).entries:
        instances = entry.read_instances(entry.open_image)
        for region in instances.to_regions():
            masks.append(np.zeros(instances.shape, bool))
            masks[-1][region.window] = region.mask
    return masks


@pytest.mark.parametrize("format", FORMATS)
def test_command_aligns_shapes_and_keeps_holes_and_parts(tmp_path, monkeypatch, capsys, format):
    write_dataset(tmp_path / "data", format)
    original = read_files(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert main(["refine", "data"]) == 0
    assert "changed 2 of 2 shapes in 2 images" in capsys.readouterr().out
    assert read_files(tmp_path / "data") == original
    shutil.rmtree(tmp_path / "data")
    masks = read_instance_masks(tmp_path / "data-refined")
    assert len(masks) == 2
    assert compute_iou(LOOSE, TRUTH) < 0.8 < 0.97 < compute_iou(masks[0], TRUTH)
    assert not masks[0][RADII < 10].any()


@pytest.mark.parametrize("tolerance", [None, 0])
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_round_trip_without_refinement(real_data, tmp_path, name, tolerance):
    source = real_data / "forms" / name
    result = refine_annotations(source, tmp_path, crf="none", tolerance=tolerance)
    assert not result.errors
    assert bool(result.changed_count) == (tolerance is not None)
    for before, after in zip(read_instance_masks(source), read_instance_masks(tmp_path), strict=True):
        assert not before.any() or compute_iou(before, after) >= 0.99
    assert open_dataset(tmp_path).labels == open_dataset(source).labels
    assert open_dataset(tmp_path).splits == open_dataset(source).splits


def test_coco_keeps_fields_and_encodings(tmp_path):
    region, name = Region.from_mask(LOOSE), unicodedata.normalize("NFD", "café.png")
    unchanged = [
        [],
        [[1, 2, 3, 4]],
        [[-50, -50, -10, -50, -10, -10]],
        {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * WIDTH]},
    ]
    segmentations = [
        [polygon.to_ring().ravel().tolist() for polygon in trace_polygons(LOOSE)],
        encode_region(region, LOOSE.shape),
        encode_region(region, LOOSE.shape, compressed=False),
        [[10, 5, 80, 75, 80, 5, 10, 75]],  # self-intersecting
        *unchanged,
    ]
    expected = write_coco(tmp_path / "data", segmentations, (name, "b.png"))
    refine_annotations(tmp_path / "data", tmp_path / "out")
    coco = COCO(tmp_path / "out/coco.json")
    annotations = coco.dataset["annotations"]
    assert annotations[8:] == expected["annotations"][8:]
    assert len(annotations[0]["segmentation"]) == 2
    assert [type(each["segmentation"]["counts"]) for each in annotations[2:6:2]] == [str, list]
    for index, (actual, original) in enumerate(zip(annotations[:8], expected["annotations"], strict=False)):
        rle = coco.annToRLE(actual)
        assert index >= 6 or compute_iou(coco.annToMask(actual) > 0, TRUTH) > 0.97
        if actual != original:
            assert (actual["area"], actual["bbox"]) == (coco_mask.area(rle), coco_mask.toBbox(rle).tolist())
        assert coco_mask.area(rle) > 0
        original.update({key: actual[key] for key in ("segmentation", "area", "bbox")})
    assert json.dumps(coco.dataset) == json.dumps(expected)


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_coco_shapes_on_stored_pixels_of_rotated_photo(tmp_path, orientation):
    write_coco(tmp_path / "data", [encode_region(Region.from_mask(LOOSE), LOOSE.shape)], orientation=orientation)
    refine_annotations(tmp_path / "data", tmp_path / "out", mask_orientation="stored" if orientation == 3 else "auto")
    assert compute_iou(read_instance_masks(tmp_path / "out")[0], TRUTH) > 0.97


def test_labelme_keeps_other_shapes_and_embedded_image(tmp_path):
    Image.fromarray(LOOSE).save(tmp_path / "mask.png")
    mask_text = base64.b64encode((tmp_path / "mask.png").read_bytes()).decode()
    shapes = [
        {"label": "环", "points": [[0, 0], [WIDTH - 1, HEIGHT - 1]], "shape_type": "mask", "mask": mask_text},
        {"label": "b", "points": trace_loose_ring("pillow").tolist(), "group_id": 4, "flags": {"x": True}},
        {"label": "__ignore__", "points": trace_loose_ring("pillow").tolist()},
        *({"label": "c", "points": [[9, 9], [80, 70]], "shape_type": kind} for kind in ("line", "rectangle", "circle")),
    ]
    write_image(tmp_path / "image.png")
    image_data = base64.b64encode((tmp_path / "image.png").read_bytes()).decode()
    expected = write_labelme(tmp_path / "data", shapes, imageData=image_data, custom=[1])
    (tmp_path / "data/a.png").unlink()
    assert refine_annotations(tmp_path / "data", tmp_path / "out").shape_count == 2
    assert all(compute_iou(mask, TRUTH) > 0.97 for mask in read_instance_masks(tmp_path / "out")[:2])
    actual = json.loads((tmp_path / "out/a.json").read_text("utf-8"))
    shapes[0].update(points=actual["shapes"][0]["points"], mask=actual["shapes"][0]["mask"])
    shapes[1].update(points=actual["shapes"][1]["points"])
    assert actual == expected


def test_yolo_output_refers_only_to_itself(tmp_path):
    root, label_path = tmp_path / "data", write_dataset(tmp_path / "data", "yolo")
    write_image(root / "images/train/empty.png")
    with (root / label_path).open("a") as file:
        file.write("# a box\n0 0.5 0.5 0.2 0.2\n")
    (root / "val.txt").write_text(f"{root}/images/train/b.png\n")
    (tmp_path / "config").mkdir()
    config = (
        f"# Rings\npath: {root}\ntrain: &all ['{root}/images/train']\nval: val.txt # few\ntest: *all\nnames: [ring]\n"
    )
    (tmp_path / "config/rings.yaml").write_text(config)
    (root / "data.yaml").unlink()
    expected = open_dataset(tmp_path / "config/rings.yaml").splits
    assert not refine_annotations(tmp_path / "config/rings.yaml", tmp_path / "out").errors
    shutil.rmtree(root)
    out = (tmp_path / "out").rename(tmp_path / "moved")
    assert open_dataset(out / "rings.yaml").splits == expected == {"train": 3, "val": 1, "test": 3}
    text, paths = (out / "rings.yaml").read_text(), ["data/images/train"]
    assert yaml.safe_load(text) == {
        "path": None,
        "train": paths,
        "val": "data/val.txt",
        "test": paths,
        "names": ["ring"],
    }
    assert text.count("#") == 2
    assert (out / "data/val.txt").read_text() == "./images/train/b.png\n"
    assert (out / "data" / label_path).read_text().endswith("\n# a box\n0 0.5 0.5 0.2 0.2\n")


def test_tolerance_reduces_vertices(tmp_path):
    path, counts = write_dataset(tmp_path / "data", "labelme"), []
    for tolerance in (0, 2):
        refine_annotations(tmp_path / "data", tmp_path / "out", tolerance=tolerance)
        counts.append(len(json.loads((tmp_path / "out" / path).read_text())["shapes"][0]["points"]))
    assert counts[1] < counts[0] / 2


@pytest.mark.parametrize("format", FORMATS)
def test_unreadable_image_keeps_annotations_and_rerun_resumes(tmp_path, format):
    root, out = tmp_path / "data", tmp_path / "data/refined"
    write_dataset(root, format)
    image, expected = next(root.rglob("a.png")), read_instance_masks(root)[0]
    image.write_bytes(image.read_bytes()[:200])
    for image_count in (1, 0):
        result = refine_annotations(root, out)
        assert (result.image_count, len(result.errors)) == (image_count, 1)
    write_image(out / image.relative_to(root))
    assert compute_iou(read_instance_masks(out)[0], expected) == 1
    write_image(image)
    result = refine_annotations(root, out)
    assert (result.image_count, result.skipped_count, result.errors) == (1, 1, {})
    assert compute_iou(read_instance_masks(out)[0], TRUTH) > 0.97


@pytest.mark.parametrize("format", FORMATS)
def test_edits_and_inputs_are_not_overwritten(tmp_path, format):
    root, out = tmp_path / "data", tmp_path / "out"
    edited = out / write_dataset(root, format)
    original = read_files(root)
    assert main(["refine", str(root), "-o", str(root), "--force"]) == 1
    shutil.copytree(root, tmp_path / "foreign")
    assert main(["refine", str(root), "-o", str(tmp_path / "foreign")]) == 1
    assert read_files(root) == read_files(tmp_path / "foreign") == original
    refine_annotations(root, out)
    edited.write_text("edited")
    assert main(["refine", str(root), "-o", str(out), "--tolerance", "1"]) == 1
    assert edited.read_text() == "edited"
    assert main(["refine", str(root), "-o", str(out), "--force"]) == 0
    assert compute_iou(read_instance_masks(out)[0], TRUTH) > 0.97


@pytest.mark.parametrize("format", ["coco", "labelme"])
def test_single_output_file(tmp_path, format):
    path = tmp_path / "data" / write_dataset(tmp_path / "data", format)
    result = refine_annotations(path, tmp_path / "out/new.json")
    assert (result.changed_count, result.problems) == (result.image_count, ())
    assert [each.name for each in (tmp_path / "out").glob("[!.]*")] == ["new.json"]
    document = json.loads((tmp_path / "out/new.json").read_text())
    assert format == "coco" or document["imagePath"] == "../data/a.png"
    with pytest.raises(InputError, match="would overwrite the input"):
        refine_annotations(path, path, force=True)


def test_worker_processes_give_same_file(tmp_path, monkeypatch):
    write_dataset(tmp_path / "data", "coco")
    refine_annotations(tmp_path / "data", tmp_path / "threads.json", workers=1)
    monkeypatch.setattr("crispseg.batch.annotations.run.should_use_processes", lambda *_: True)
    refine_annotations(tmp_path / "data", tmp_path / "processes.json", workers=1)
    assert (tmp_path / "threads.json").read_bytes() == (tmp_path / "processes.json").read_bytes()


def test_resized_image_fails_alone(tmp_path):
    write_dataset(tmp_path / "data", "coco")
    Image.new("RGB", (50, 50)).save(tmp_path / "data/images/a.png")
    result = refine_annotations(tmp_path / "data", tmp_path / "out")
    assert result.changed_count == 1
    assert "resized or rotated" in str(result.errors[tmp_path / "data/images/a.png"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data/images"], "pass one of --logits, --probs and --labels"),
        (["data", "--overlay", "views"], "--overlay does not apply"),
        (["data", "--labels", "data", "--tolerance", "1"], "--tolerance is for a data set's annotations"),
        (["data", "--max-boundary-error", "-1"], "--max-boundary-error must be"),
        (["data", "--data-format", "yolo"], "holds no yolo annotations"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    write_dataset(tmp_path / "data", "coco")
    monkeypatch.chdir(tmp_path)
    assert main(["refine", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "data"]


def test_split_list_without_configuration_refers_to_copy(tmp_path):
    root = tmp_path / "data"
    write_dataset(root, "yolo")
    (root / "data.yaml").unlink()
    (root / "train.txt").write_text(f"{root}/images/train/a.png\nb\n")
    refine_annotations(root, tmp_path / "out", crf="none")
    assert (tmp_path / "out/train.txt").read_text() == "./images/train/a.png\nb\n"


def test_coco_file_that_changes_during_run_is_not_merged(tmp_path):
    path = tmp_path / "data" / write_dataset(tmp_path / "data", "coco")
    text = path.read_text()
    with pytest.raises(InputError, match="changed during the run"):
        refine_annotations(path, tmp_path / "out.json", progress=lambda *_: path.write_text(f"{text}\n"))
    assert refine_annotations(path, tmp_path / "out.json").skipped_count == 2
