"""Refining a COCO file beside GrabCut, and mask AP beside pycocotools. Needs CRISPSEG_DATA.

`python -m benchmarks.suite.annotations` prints the accuracy table of docs/annotations.md.
"""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.accuracy.sets import get_data_path, load_examples
from benchmarks.instances.inputs import Scene, create_loose_polygons, run_grabcut
from benchmarks.suite.case import Case
from crispseg import evaluate_instances, refine_annotations
from crispseg.data import open_dataset

HEIGHT, WIDTH = 480, 640
CLASS_COUNT, OBJECT_COUNT, PREDICTION_COUNT = 80, 7, 100
"""As in COCO. The last two are per image."""


def write_coco_file(path: Path, images: list[Any], annotations: list[Any], class_count: int = 1) -> None:
    categories = [{"id": index, "name": f"class {index}"} for index in range(1, class_count + 1)]
    annotations = [{"id": index, "category_id": 1, "iscrowd": 0} | each for index, each in enumerate(annotations, 1)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def trace_with_opencv(mask: np.ndarray, epsilon: float) -> list[list[float]]:
    contours = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    polygons = (cv2.approxPolyDP(contour, epsilon, True) for contour in contours)
    return [(polygon.ravel() + 0.5).tolist() for polygon in polygons if len(polygon) > 2]


def write_loose_polygons(directory: Path, set_name: str, stride: int = 1) -> list[Scene]:
    """Write a COCO data set whose polygons are 6 pixels too loose, and return the truth."""
    scenes, images, annotations = list(map(Scene, load_examples(set_name)[::stride])), [], []
    directory.mkdir()
    for index, scene in enumerate(scenes):
        name, (height, width) = f"{scene.example.name}.jpg", scene.image.shape[:2]
        shutil.copyfile(get_data_path(f"benchmark/sets/{set_name}/test/{name}"), directory / name)
        images.append({"id": index, "file_name": name, "height": height, "width": width})
        masks = create_loose_polygons(scene)["masks"]
        annotations += [{"image_id": index, "segmentation": trace_with_opencv(mask, 1.5)} for mask in masks]
    write_coco_file(directory / "coco.json", images, annotations)
    return scenes


def load_coco(path: Path) -> COCO:
    with redirect_stdout(io.StringIO()):
        return COCO(path)


def refine_with_opencv(path: Path, out: Path) -> None:
    coco = load_coco(path)
    for image_id, annotations in coco.imgToAnns.items():
        record = coco.imgs[image_id]
        image = cv2.imread(path.parent / record["file_name"])
        masks = run_grabcut(image, np.array([coco.annToMask(each) for each in annotations], bool))
        for annotation, mask in zip(annotations, masks, strict=True):
            annotation["segmentation"] = trace_with_opencv(mask, 1) or annotation["segmentation"]
            rle = coco.annToRLE(annotation)
            annotation.update(area=int(coco_mask.area(rle)), bbox=coco_mask.toBbox(rle).tolist())
    out.write_text(json.dumps(coco.dataset))


def write_predictions(directory: Path, image_count: int) -> tuple[Path, Path]:
    """Write random polygons as the truth, and shifted copies and false positives as RLE results."""
    rng, images, annotations, results = np.random.default_rng(0), [], [], []
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    directory.mkdir()
    Image.new("L", (WIDTH, HEIGHT)).save(blank_path := directory.with_suffix(".jpg"))

    def create_polygon() -> np.ndarray:
        radii = np.exp(rng.uniform(2, 5)) * rng.uniform(0.8, 1.2, (len(angles), 1))
        return rng.uniform(0, (WIDTH, HEIGHT)) + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def encode_polygon(polygon: np.ndarray) -> dict[str, Any]:
        return coco_mask.frPyObjects([polygon.ravel().tolist()], HEIGHT, WIDTH)[0]

    for image_id in range(image_count):
        (directory / f"{image_id}.jpg").hardlink_to(blank_path)
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "height": HEIGHT, "width": WIDTH})
        categories = rng.choice(rng.integers(1, CLASS_COUNT + 1, 3), OBJECT_COUNT).tolist()
        objects = [({"image_id": image_id, "category_id": category}, create_polygon()) for category in categories]
        for fields, polygon in objects:
            area = int(coco_mask.area(encode_polygon(polygon)))
            annotations.append(fields | {"segmentation": [polygon.round(2).ravel().tolist()], "area": area})
        for index in range(PREDICTION_COUNT):
            fields, polygon = objects[index % OBJECT_COUNT]
            polygon = polygon + rng.normal(0, 2, 2) if index < 2 * OBJECT_COUNT else create_polygon()
            rle, score = encode_polygon(polygon), rng.random() / (1 + index // OBJECT_COUNT)
            results.append(fields | {"segmentation": rle | {"counts": rle["counts"].decode()}, "score": score})
    write_coco_file(directory / "truth.json", images, annotations, CLASS_COUNT)
    directory.with_suffix(".json").write_text(json.dumps(results))
    return directory / "truth.json", directory.with_suffix(".json")


def compute_ap(truth: Path, results: Path) -> Sequence[float]:
    return list(evaluate_instances(open_dataset(truth), results, crf="none").before.figures.values())[:6]


def compute_ap_with_pycocotools(truth: Path, results: Path) -> Sequence[float]:
    coco = load_coco(truth)
    with redirect_stdout(io.StringIO()):
        evaluator = COCOeval(coco, coco.loadRes(str(results)), "segm")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[:6]


def compare_figures(actual: Sequence[float], expected: Sequence[float]) -> float:
    return float(np.isclose(actual, expected, rtol=0, atol=1e-12).mean())


def generate_cases() -> Iterator[Case]:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for set_name, stride in (("ECSSD", 10), ("DAVIS2016", 1), ("CropWeed", 1)):
            scenes = write_loose_polygons(directory / set_name, set_name, stride)
            path, out = directory / set_name / "coco.json", directory / "refined.json"
            run = partial(refine_annotations, path, out, workers=1, threads=1, force=True)
            run()  # Loads the kernels.
            description = f"{len(scenes)} {set_name} images, {sum(len(scene.masks) for scene in scenes)} polygons"
            baseline = "pycocotools and OpenCV's GrabCut"
            run_baseline = partial(refine_with_opencv, path, directory / "grabcut.json")
            yield Case("refine_annotations", description, run, baseline, run_baseline, warm_up=False)
        for image_count in (20, 1000):
            paths = write_predictions(directory / f"coco-{image_count}", image_count)
            run, run_baseline = partial(compute_ap, *paths), partial(compute_ap_with_pycocotools, *paths)
            description = f"{image_count:,} images, {PREDICTION_COUNT * image_count:,} masks"
            baseline, warm_up = "pycocotools, mask AP alone", image_count < 100
            yield Case("Mask AP and boundary AP", description, run, baseline, run_baseline, compare_figures, warm_up)


def measure_polygons(path: Path, scenes: Sequence[Scene]) -> str:
    """Return the mean IoU and the mean number of vertices of the annotations in `path`."""
    coco, ious = load_coco(path), []
    for image_id, annotations in coco.imgToAnns.items():
        ious.extend(scenes[image_id].compute_ious(np.array([coco.annToMask(each) for each in annotations], bool)))
    vertex_counts = [sum(map(len, each["segmentation"])) / 2 for each in coco.anns.values()]
    return f"{np.mean(ious):.1f} ({np.mean(vertex_counts):.0f})"


def print_accuracy() -> None:
    print("| Set | Polygons | Input | GrabCut | crispseg | `--tolerance 2` |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        for set_name in ("ECSSD", "DAVIS2016"):
            scenes = write_loose_polygons(Path(name, set_name), set_name)
            paths = [Path(name, set_name, "coco.json"), *(Path(name, f"{set_name}-{index}.json") for index in range(3))]
            refine_with_opencv(paths[0], paths[1])
            refine_annotations(paths[0], paths[2])
            refine_annotations(paths[0], paths[3], tolerance=2)
            cells = " | ".join(measure_polygons(path, scenes) for path in paths)
            print(f"| {set_name} | {sum(len(scene.masks) for scene in scenes)} | {cells} |")


if __name__ == "__main__":
    print_accuracy()
