"""Print the accuracy table of docs/sam.md. Needs CRISPSEG_DATA and the torch extra."""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F
from transformers import Sam2Model

from benchmarks.accuracy.measurement import compute_mean_iou, count_confusions, find_scored_regions
from benchmarks.accuracy.sets import INPUTS, load_examples
from crispseg import refine
from crispseg.nn.sam import load_sam

MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


@torch.no_grad()
def prompt_sam(model: Sam2Model, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The baseline: prompt SAM with the box, the innermost point and the mask of each component of 100 pixels or more.

    The candidate that overlaps the component most replaces it, if their IoU exceeds 0.5.
    """
    pixels = (torch.tensor(image).permute(2, 0, 1) / 255 - MEAN) / STD
    embeddings = model.get_image_embeddings(F.interpolate(pixels[None], 1024, mode="bilinear"))
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    result, scale = np.zeros(mask.shape, bool), 1024 / np.array(mask.shape[::-1])
    for index, (x, y, width, height, area) in enumerate(statistics[1:], 1):
        component = torch.tensor(components == index)
        if area >= 100:
            depths = cv2.distanceTransform(np.pad(component.numpy(), 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
            point = np.array(np.unravel_index(depths.argmax(), mask.shape)[::-1]) * scale
            box = np.array([x, y, x + width, y + height]) * np.tile(scale, 2)
            output = model(
                image_embeddings=embeddings,
                input_boxes=torch.tensor(box).float().view(1, 1, 4),
                input_points=torch.tensor(point).float().view(1, 1, 1, 2),
                input_masks=F.interpolate(8.0 * component[None, None] - 4, 256, mode="bilinear"),
            )
            candidates = F.interpolate(output.pred_masks[0], mask.shape, mode="bilinear")[0] > 0
            ious = (candidates & component).sum((1, 2)) / (candidates | component).sum((1, 2))
            component = candidates[ious.argmax()] if ious.max() > 0.5 else component
        result |= component.numpy()
    return result


def cache_embeddings(model: Sam2Model, path: Path) -> None:
    """Make `model` answer with the embeddings in `path`, which its next image fills if the file does not exist."""

    @cache
    def read_embeddings() -> list[torch.Tensor]:
        return torch.load(path, weights_only=True)

    def get_image_embeddings(pixels: torch.Tensor) -> list[torch.Tensor]:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(Sam2Model.get_image_embeddings(model, pixels), path)
        return read_embeddings()

    model.get_image_embeddings = get_image_embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=["GrabCut", "ECSSD", "DAVIS2016"])
    parser.add_argument("--inputs", nargs="+", default=["DINOv2 mask"], choices=INPUTS)
    parser.add_argument("--embeddings", type=Path, default=Path("runs/sam"), help="where the embeddings are kept")
    options, model = parser.parse_args(), load_sam(True).cpu()
    methods: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "Input": lambda image, mask: mask,
        "`refine`": lambda image, mask: refine(image, labels=mask).labels,
        "Prompted SAM": lambda image, mask: prompt_sam(model, image, mask),
        "`refine(sam=True)`": lambda image, mask: refine(image, labels=mask, sam=model).labels,
    }
    print(f"| Mask | Set | {' | '.join(methods)} | Worse |\n|---|---|{'--:|' * (len(methods) + 1)}")
    for input_name in options.inputs:
        for set_name in options.sets:
            confusions = []
            for example in load_examples(set_name):
                cache_embeddings(model, options.embeddings / f"{set_name}-{example.name}.pt")
                mask, regions = INPUTS[input_name](example), find_scored_regions(example.truth)
                outputs = [method(example.image, mask) for method in methods.values()]
                confusions.append([[count_confusions(example, out, region) for region in regions] for out in outputs])
            worse_count = sum(compute_mean_iou(row[-1][0]) < compute_mean_iou(row[0][0]) - 1 for row in confusions)
            before, *after = np.array([list(map(compute_mean_iou, pair)) for pair in np.sum(confusions, axis=0)])
            cells = ["{:.1f} / {:.1f}".format(*before), *("{:+.1f} / {:+.1f}".format(*(row - before)) for row in after)]
            print(
                f"| {input_name.removesuffix(' mask')} | {set_name} | {' | '.join(cells)} | {worse_count} |", flush=True
            )


if __name__ == "__main__":
    main()
