"""Compare the 3-D CRF with the refiner on each slice. Run: python -m benchmarks.accuracy.volumes"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from benchmarks.accuracy.sets import get_data_path
from crispseg import CRF, Refiner, refine
from crispseg.io import read_image
from crispseg.refinement import upsample_scores

_STRIDE, _NOISE = 4, 0.7


def load_volumes() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path in sorted(get_data_path("forms/nifti/images").iterdir()):
        yield "Hippocampus MRI", read_image(path), read_image(get_data_path("forms/nifti/labels") / path.name)
    directory = get_data_path("forms/tiff_16bit")
    yield "Synthetic nuclei", read_image(directory / "img3d.tif"), read_image(directory / "mask3d.tif") > 0


def simulate_logits(truth: np.ndarray) -> np.ndarray:
    """Simulate a 3-D network: the noisy log fraction of each label at a stride of `_STRIDE`, upsampled."""
    planes = (truth == np.arange(int(truth.max()) + 1)[:, None, None, None]).astype(np.float32)
    zoom = (1, *[1 / _STRIDE] * 3)
    fractions = ndimage.zoom(
        ndimage.uniform_filter(planes, (1, *[_STRIDE + 1] * 3)), zoom, order=1, grid_mode=True, mode="nearest"
    )
    logits = np.log(fractions.clip(0) + 0.01) + np.random.default_rng(0).normal(0, _NOISE, fractions.shape)
    return upsample_scores(logits.astype(np.float32), truth.shape)


def compute_foreground_iou(labels: np.ndarray, truth: np.ndarray) -> float:
    masks = ((labels == label, truth == label) for label in range(1, int(truth.max()) + 1))
    return 100 * float(np.mean([(actual & expected).sum() / (actual | expected).sum() for actual, expected in masks]))


def main() -> None:
    rows = defaultdict(list)
    for name, volume, truth in load_volumes():
        value_range, logits = tuple(np.percentile(volume, [0.5, 99.5]).tolist()), simulate_logits(truth)
        for kind, scores in (("logits", logits), ("labels", logits.argmax(axis=0))):
            whole = refine(volume, **{kind: scores}, channel_axis=None, threads=1)
            slices = [
                refine(image, **{kind: scores[..., index, :, :]}, crf=CRF((Refiner(),)), value_range=value_range).labels
                for index, image in enumerate(volume)
            ]
            masks = whole.before, whole.labels, np.stack(slices)
            rows[name, kind].append([compute_foreground_iou(labels, truth) for labels in masks])
    print("| Volumes | Input | Unrefined | 3-D CRF | Refiner by slice |")
    for (name, kind), figures in rows.items():
        print(f"| {name} | {kind} |", " | ".join(f"{figure:.1f}" for figure in np.mean(figures, axis=0)), "|")


if __name__ == "__main__":
    main()
