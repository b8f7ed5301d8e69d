"""Reading and writing, data sets, process start-up and a directory run, beside the scripts that people write."""

import compileall
import contextlib
import io
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import rasterio
from PIL import Image, ImageOps
from pycocotools.coco import COCO

import crispseg
from benchmarks.files import directory
from benchmarks.files.processes import BASELINE, CRISPSEG
from benchmarks.suite.case import Case, compute_agreement
from crispseg.data import Dataset, open_dataset, survey
from crispseg.io import create_default_palette, open_raster, read_image, read_mask, write_mask
from crispseg.refinement import upsample_scores


def read_with_pillow(path: Path) -> np.ndarray:
    return np.array(ImageOps.exif_transpose(Image.open(path)))


def write_with_pillow(path: Path, ids: np.ndarray) -> None:
    image = Image.fromarray(ids)
    image.putpalette(create_default_palette().tobytes())
    image.save(path)


def read_window_with_rasterio(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return np.moveaxis(file.read(window=((500, 2500), (500, 2500))), 0, -1)


def generate_pixel_cases(data: Path, root: Path) -> Iterator[Case]:
    small = data / "CamVid/val/0016E5_07959.png"
    large = np.tile(read_image(small), (9, 9, 1))[:3000, :4000]
    Image.fromarray(large).save(root / "large.jpg", quality=92)
    Image.fromarray(large).save(root / "large.png", compress_level=1)
    photos = {"480 x 360 PNG": small, "12 MP PNG": root / "large.png", "12 MP JPEG": root / "large.jpg"}
    for name, path in photos.items():
        yield Case(
            "Read a photo",
            name,
            partial(read_image, path),
            "Pillow",
            partial(read_with_pillow, path),
            compute_agreement,
        )

    logits = np.load(data / "scores/CamVid/val/0016E5_07959.npy")
    ids = upsample_scores(logits, (360, 480)).argmax(0).astype(np.uint8)
    for name, mask in {"480 x 360 PNG": ids, "12 MP PNG": np.tile(ids, (9, 9))[:3000, :4000].copy()}.items():
        output_path, baseline_path = root / "crispseg.png", root / "baseline.png"
        yield Case(
            "Write a mask",
            name,
            partial(write_mask, output_path, mask),
            "Pillow",
            partial(write_with_pillow, baseline_path, mask),
        )
        yield Case(
            "Read a mask",
            name,
            partial(read_mask, baseline_path),
            "Pillow",
            partial(read_with_pillow, baseline_path),
            compute_agreement,
        )

    path, layout = root / "map.tif", {"tiled": True, "compress": "deflate", "zlevel": 1, "dtype": "uint8"}
    with rasterio.open(path, "w", "GTiff", 4000, 3000, 3, transform=rasterio.Affine.scale(2, -2), **layout) as file:
        file.write(np.moveaxis(large, -1, 0))
    yield Case(
        "Read a window",
        "2000 x 2000 of a GeoTIFF",
        lambda: open_raster(path).pixels[500:2500, 500:2500],
        "rasterio",
        partial(read_window_with_rasterio, path),
        compute_agreement,
    )
    scan, volume = root / "scan.nii.gz", large[..., 0].reshape(-1)[: 160**3].reshape(160, 160, 160).astype(np.int16)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), scan)
    yield Case(
        "Read a volume",
        "160 cubed .nii.gz",
        partial(read_image, scan),
        "nibabel",
        lambda: np.ascontiguousarray(nibabel.load(scan).dataobj),
        compute_agreement,
    )


def count_classes_with_pillow(dataset: Dataset) -> np.ndarray:
    counts = np.zeros(256, np.int64)
    for entry in dataset.entries:
        pixels, ids = np.asarray(Image.open(entry.image_path)), np.asarray(Image.open(entry.mask_path))
        assert pixels.shape[:2] == ids.shape
        counts += np.bincount(ids.ravel(), minlength=256)
    return counts


def decode_colors_with_numpy(dataset: Dataset) -> None:
    for entry in dataset.entries:
        rgb = np.asarray(Image.open(entry.mask_path).convert("RGB"))
        ids = np.zeros(rgb.shape[:2], np.uint8)
        for label, color in enumerate(np.array(dataset.labels.colors, np.uint8)):
            ids[(rgb == color).all(-1)] = label


def draw_masks_with_pycocotools(coco: COCO) -> None:
    for image_id, record in coco.imgs.items():
        ids = np.zeros((record["height"], record["width"]), np.uint8)
        for annotation in coco.imgToAnns[image_id]:
            ids[coco.annToMask(annotation) > 0] = annotation["category_id"]


def read_masks(dataset: Dataset) -> None:
    for index in range(len(dataset)):
        dataset.read_mask(index)


def generate_dataset_cases(data: Path) -> Iterator[Case]:
    camvid, colored = open_dataset(data / "CamVid", "val"), open_dataset(data / "forms/rgb_mask_csv")
    yield Case(
        "Inspect a data set",
        "101 CamVid pairs, all cores",
        partial(survey, camvid),
        "Pillow loop",
        partial(count_classes_with_pillow, camvid),
    )
    yield Case(
        "Decode color masks",
        "3 of 1920 x 1080",
        partial(read_masks, colored),
        "Pillow and NumPy",
        partial(decode_colors_with_numpy, colored),
    )
    for format_name, name in {"coco_rle": "50 run-length segments", "coco_polygons": "polygons of 3 photos"}.items():
        dataset = open_dataset(data / "forms" / format_name)
        with contextlib.redirect_stdout(io.StringIO()):
            coco = COCO(str(dataset.entries[0].mask_path))
        yield Case(
            "Draw COCO masks",
            name,
            partial(read_masks, dataset),
            "pycocotools",
            partial(draw_masks_with_pycocotools, coco),
        )


def run_and_get_output(result: Path, command: Sequence[object]) -> Path:
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return result


def generate_command_cases(root: Path, image_count: int = 80) -> Iterator[Case]:
    directory.write_inputs(root, image_count)
    directory.warm_up(root)
    compileall.compile_dir(Path(crispseg.__file__).parent, quiet=2)  # As pip does when it installs a wheel.
    image, scores, output_path, baseline_path = (
        root / name for name in ("images/0.png", "scores/0.npy", "0.png", "peer.png")
    )
    yield Case(
        "crispseg refine, new process",
        "one CamVid photo",
        partial(
            run_and_get_output,
            output_path,
            (*CRISPSEG, "refine", image, "--logits", scores, "--crf", "deeplab", "--threads", 1, "--out", output_path),
        ),
        "pydensecrf script",
        partial(run_and_get_output, baseline_path, (*BASELINE, image, scores, baseline_path)),
        lambda first, second: compute_agreement(read_mask(first), read_mask(second)),
    )
    yield Case(
        "crispseg refine, directory",
        f"{image_count} CamVid photos, all cores, start-up included",
        partial(run_and_get_output, root / "crispseg", directory.build_command(root, "crispseg")),
        "a pydensecrf process per core",
        partial(
            run_and_get_output, root / "baseline", (*BASELINE, root / "images", root / "scores", root / "baseline")
        ),
        lambda first, second: min(directory.compute_agreements(first, second)),
        warm_up=False,
    )


def generate_cases() -> Iterator[Case]:
    data = Path(os.environ["CRISPSEG_DATA"])
    with tempfile.TemporaryDirectory() as root:
        yield from generate_pixel_cases(data, Path(root))
        yield from generate_dataset_cases(data)
        yield from generate_command_cases(Path(root))
