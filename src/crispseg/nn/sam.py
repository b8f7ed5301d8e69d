"""Loading SAM 2 (Ravi et al., 2024) through transformers, and prompting it on one image."""

from __future__ import annotations

import os
import threading
from functools import lru_cache
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F
from transformers import Sam2Config, Sam2Model

from crispseg.nn.devices import resolve_device
from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.huggingface import load_pretrained, suppress_transformers_output
from crispseg.utils.errors import InputError

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_load_lock = threading.Lock()


def load_sam(sam: object) -> Sam2Model:
    """Return the model that `sam=` names. The last one that was loaded by name stays in memory."""
    if isinstance(sam, Sam2Model):
        return sam
    if sam is not True and not isinstance(sam, str | os.PathLike):
        raise InputError(
            f"sam= must be True, the name or directory of a SAM 2 model, or a transformers.Sam2Model, but it is a "
            f"{type(sam).__name__}.",
            parameter="sam",
        )
    with _load_lock:
        return _load_by_name(DEFAULT_MODEL if sam is True else os.fspath(sam))


@lru_cache(maxsize=1)
def _load_by_name(name: str) -> Sam2Model:
    with wrap_download_errors(name), suppress_transformers_output():
        settings = {} if os.path.isfile(name) else Sam2Config.get_config_dict(name)[0]  # noqa: PTH113
        if settings.get("model_type") not in ("sam2", "sam2_video"):
            raise InputError(f"{name} is not a SAM 2 model in the format of transformers, as {DEFAULT_MODEL} is.")
        config = Sam2Config.from_pretrained(name)
    return load_pretrained(Sam2Model, name, config).to(resolve_device(None))


class SamPredictor:
    """Encodes an (H, W, 3) image once, and answers prompts on it."""

    @torch.no_grad()
    def __init__(self, model: Sam2Model, rgb: NDArray[np.uint8]) -> None:
        self._model, self._side = model, cast(int, model.prompt_encoder.input_image_size)
        pixels = torch.tensor(rgb, device=model.device).permute(2, 0, 1)[None] / 255
        pixels = F.interpolate(pixels, (self._side, self._side), mode="bilinear", antialias=True)
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (_MEAN, _STD))
        self._embeddings = model.get_image_embeddings(((pixels - mean) / std).to(model.dtype))

    @torch.no_grad()
    def predict_candidates(self, points: NDArray[np.floating], box: NDArray[np.floating] | None) -> NDArray[np.float32]:
        """Return the logits of three nested masks that contain `points`, as (3, h, w) cells that span the image.

        `points` (n, 2) and the corners of `box` (2, 2) are (x, y), in fractions of the image's sides.
        """

        def convert_coordinates(values: NDArray[np.floating]) -> torch.Tensor:
            return torch.tensor(values * self._side, dtype=torch.float32, device=self._model.device)[None, None]

        output = self._model(
            image_embeddings=self._embeddings,
            input_points=convert_coordinates(points),
            input_boxes=None if box is None else convert_coordinates(box.ravel()),
        )
        return output.pred_masks[0, 0].float().cpu().numpy()
