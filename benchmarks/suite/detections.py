"""Box foregrounds beside GrabCut, and COCO results beside pycocotools."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from skimage import data as pictures

from benchmarks.crf_fcn.foregrounds import estimate_with_crispseg, estimate_with_grabcut
from benchmarks.suite.case import Case
from crispseg.data import CocoDetections

_SHAPE, _IMAGE_COUNT, _OBJECTS_PER_IMAGE = (480, 640), 20, 20


def _write_results(directory: Path) -> None:
    rng, results = np.random.default_rng(0), []
    for image_index in range(_IMAGE_COUNT * _OBJECTS_PER_IMAGE):
        corners = rng.uniform(0, 120, (6, 2)) + rng.uniform(0, 350, 2)
        code = rle.merge(rle.frPyObjects([corners.ravel().tolist()], *_SHAPE))
        code["counts"] = code["counts"].decode()
        results.append(
            {"image_id": image_index // _OBJECTS_PER_IMAGE, "category_id": 1, "score": 0.9, "segmentation": code}
        )
    images = [{"id": n, "file_name": f"{n}.jpg", "height": _SHAPE[0], "width": _SHAPE[1]} for n in range(_IMAGE_COUNT)]
    index = {"info": {}, "images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": []}
    for name, document in (("results", results), ("index", index)):
        (directory / f"{name}.json").write_text(json.dumps(document), encoding="utf-8")


def _read_with_crispseg(directory: Path) -> list[int]:
    file = CocoDetections(directory / "results.json", labels=["floor", "cat"], index=directory / "index.json")
    return [len(file.for_image(f"{image_index}.jpg")) for image_index in range(_IMAGE_COUNT)]


def _read_with_pycocotools(directory: Path) -> list[int]:
    with contextlib.redirect_stdout(io.StringIO()):
        results = COCO(str(directory / "index.json")).loadRes(str(directory / "results.json"))
    return [
        len([results.annToMask(item) for item in results.imgToAnns[image_index]]) for image_index in range(_IMAGE_COUNT)
    ]


def generate_cases() -> Iterator[Case]:
    cv2.setNumThreads(1)
    photo = pictures.coffee()
    for size, box in (("40 x 40 box", [310, 230, 350, 270]), ("250 x 290 box", [165, 15, 415, 305])):
        run, run_baseline = (
            partial(method, photo, np.array(box)) for method in (estimate_with_crispseg, estimate_with_grabcut)
        )
        yield Case(
            "A box's foreground", size, run, "OpenCV's GrabCut", run_baseline, lambda a, b: float((a == b).mean())
        )
    with tempfile.TemporaryDirectory() as name:
        _write_results(directory := Path(name))
        size = f"{_IMAGE_COUNT * _OBJECTS_PER_IMAGE} masks of 640 x 480"
        run_baseline = partial(_read_with_pycocotools, directory)
        yield Case(
            "Reading COCO detections", size, partial(_read_with_crispseg, directory), "pycocotools", run_baseline
        )
