"""Real SAM masks: SAM 2.1 tiny, prompted with the true box of each image's foreground."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.sets import Example
from crispseg.core.detections import Region


@cache
def _load_model() -> Any:
    from transformers import Sam2Model

    return Sam2Model.from_pretrained("facebook/sam2.1-hiera-tiny").eval()


def load_sam_output(example: Example, path: Path) -> dict[str, np.ndarray]:
    """Return the (1, 256, 256) "logits" and the (1, H, W) "mask", which are cached in `path`."""
    if not path.exists():
        import torch
        from torch.nn.functional import interpolate

        height, width = example.truth.shape
        pixels = torch.tensor((example.image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
        box = torch.tensor(Region.from_mask(example.truth == 1).box) * 1024 / torch.tensor([width, height] * 2)
        with torch.inference_mode():
            pixels = interpolate(pixels.permute(2, 0, 1)[None], 1024, mode="bilinear")
            logits = _load_model()(pixels, input_boxes=box.view(1, 1, 4), multimask_output=False).pred_masks[0]
        mask = interpolate(logits, (height, width), mode="bilinear")[0] > 0
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, logits=logits[0].half().numpy(), mask=mask.numpy())
    with np.load(path) as arrays:
        return dict(arrays)
