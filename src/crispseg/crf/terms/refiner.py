"""The learned unary term."""

from __future__ import annotations

from typing import Annotated, Any, Literal, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import PositiveFloat, define_settings
from crispseg.crf.terms.base import Term, TermContext
from crispseg.refiner.inference import HALO, select_stride
from crispseg.refiner.network import Weights
from crispseg.refiner.weights import load_weights
from crispseg.utils.errors import InputError

type Distance = Annotated[float, Field(ge=0, le=1e6)]


@define_settings
class Refiner(Term):
    """A small class-agnostic network corrects the scores of a 2-D image, once, before any other term runs.

    It sees the scores after the CRF's `bias`. The other terms see its output in place of the scores.

    Parameters
    ----------
    boundary_error : float, optional
        The mean distance in pixels between the input's boundaries and the true ones. It sets how much is corrected.
        0 leaves the input as it is. By default it is estimated for each image.
    max_distance : float, optional
        A pixel farther than this from the input's boundaries, in pixels, keeps its label.
    weight : float
        The fraction of the network's correction that is applied.
    stride : 1, 2, 4, 8, 16 or 32, optional
        The factor by which the image is reduced for the network. The result is then aligned at each finer scale. By
        default it is estimated with `boundary_error`, or follows from it.
    margin : float, optional
        The median margin of the best label's logit over the runner-up's, before the temperature. It makes the result
        independent of the scale of the scores. By default it is measured on each image.
    weights : str
        The version of the shipped weights, or the path of a file that `crispseg train-refiner` wrote.
    sha256 : str, optional
        The expected digest of that file. With it, these settings cannot run other weights under the same path.
    levels : 1, 2 or 3
        How many of the network's pyramid levels are used, finest first. One level is faster, and corrects only a few
        pixels.
    """

    boundary_error: Distance | None = None
    max_distance: Distance | None = None
    weight: PositiveFloat = 1.0
    stride: Literal[1, 2, 4, 8, 16, 32] | None = None
    margin: PositiveFloat | None = None
    weights: str = "v1"
    sha256: str | None = None
    levels: Literal[1, 2, 3] = 3

    def load_weights(self) -> Weights:
        return load_weights(self.weights, self.sha256)

    @property
    def working_stride(self) -> int:
        return self.stride or select_stride(self.boundary_error or 0.0)

    @property
    @override
    def halo(self) -> float:
        """The halo in pixels, whatever the spacing."""
        return 0.0 if self.boundary_error == 0 else HALO * self.working_stride

    @override
    def compute_halo_pixels(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        return np.full(len(spacing), self.halo)

    @property
    @override
    def max_message_gain(self) -> float:
        return 0.0

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        # The image pyramid, the planes of each label, and the features of a stage whose pixels are all active.
        return 12 * sizes.channel_count + 20 * sizes.label_count + 290

    @override
    def create_factor(self, context: TermContext) -> Factor:
        raise InputError("Refiner runs only in refine, once, and has no gradient. Remove it from this CRF's terms.")
