"""The base class of terms: validated settings from which `create_factor` builds a factor for one image."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import log
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, Backend
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.guide_image import GuideImage
from crispseg.crf.factor import Factor
from crispseg.crf.settings import Replaceable
from crispseg.utils.errors import InputError

LearnableFields = Mapping[str, Literal["number", "positive", "per_label", "matrix", "matrices"]]


class TermContext(NamedTuple):
    guide_image: GuideImage
    backend: Backend
    label_ids: NDArray[Any]
    """The ids of all labels."""
    active_labels: NDArray[Any]
    """The indices into `label_ids` of the labels left after pruning, in channel order."""
    exact: bool = False
    learned: Mapping[str, Array] = {}
    """Trainable arrays that override the term's settings of the same names."""

    def get_parameter(self, name: str, value: Any) -> Array:
        """Return the setting `name`, or its trainable override, as an array of the backend."""
        return self.backend.asarray(self.learned.get(name, value))

    def get_gain(self, name: str, value: float | tuple[float, ...]) -> Array:
        """Return a scalar or per-label setting as one value per channel."""
        values = self.get_parameter(name, value)
        if values.ndim:
            return self.backend.pad_to_row_width(self.select_active_labels(values, name))
        return self.backend.pad_to_row_width(self.backend.xp.broadcast_to(values, (len(self.active_labels),)))

    def select_active_labels(self, values: Array, name: str) -> Array:
        """Return the active labels' entries of the per-label setting `name`, along each of its axes."""
        indices = find_label_indices(self.label_ids, len(values), name)[self.active_labels]
        if len(indices) == len(values):  # Indexing a tensor would upload the indices.
            return values
        return values[indices] if values.ndim == 1 else values[indices][:, indices]


def find_label_indices(label_ids: NDArray[Any], entry_count: int, name: str) -> NDArray[Any]:
    """Return each label's index in a per-label setting: by position if the counts match, and otherwise by id."""
    if entry_count == len(label_ids):
        return np.arange(entry_count)
    if label_ids[0] >= 0 and label_ids[-1] < entry_count:
        return label_ids.astype(int)
    raise InputError(
        f"The CRF's {name} covers {entry_count} labels, but the input has {len(label_ids)}, "
        f"with ids up to {label_ids[-1]}. "
        "Use settings that were made for these labels."
    )


class Term(Replaceable, ABC):
    learned: ClassVar[LearnableFields] = {}
    """The settings that `CRFLayer` trains, and the kind of value of each."""
    auxiliary_input: ClassVar[str | None] = None
    """The optional attribute of `GuideImage` that the term reads: "detections", "segments" or "guide"."""

    has_data_dependent_table: ClassVar[bool] = False
    """Whether `estimate_memory` uses `sizes.vertex_density`, which is then measured on sample patches."""

    can_batch: ClassVar[bool] = True
    """Whether `create_factor` accepts several images, with `colors` and `valid` on their device."""

    @abstractmethod
    def create_factor(self, context: TermContext) -> Factor:
        """Validate the input, and instantiate the term for it."""

    @abstractmethod
    def estimate_memory(self, sizes: MemorySizes) -> float:
        """Return an upper bound of the bytes per pixel that the factor needs on the CPU, temporaries included."""

    @property
    @abstractmethod
    def halo(self) -> float:
        """The range of the term's influence, in the units of `spacing`. Tiles overlap by this much."""

    def compute_halo_pixels(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        """Return the halo in pixels along each axis."""
        return self.halo / np.array(spacing)

    @property
    @abstractmethod
    def max_message_gain(self) -> float:
        """The approximate maximum logit that the term adds per unit of a label's nearby probability, or infinity.

        It determines the pruning margin and the active set's tolerance.
        """


def compute_pruning_margin(terms: Sequence[Term]) -> float:
    """Return the logit margin that `terms` cannot overcome: a label gains about `max_message_gain * exp(-margin)`."""
    return max(2.0, log(1 + sum(term.max_message_gain for term in terms)))


def compute_active_set_tolerance(terms: Sequence[Term]) -> float:
    """Return the largest error of an inactive pixel's marginals that `terms` do not amplify between iterations."""
    return min(0.02, max(1e-4, 0.25 / (1e-9 + sum(term.max_message_gain for term in terms))))


def check_grid_input(guide_image: GuideImage, term_name: str) -> None:
    if guide_image.points is not None:
        raise InputError(f"{term_name} needs an image or a volume, but the input is a set of points. Remove the term.")


def broadcast_sigmas(
    sigmas: float | tuple[float, ...], entry_count: int, name: str, axis_description: str
) -> tuple[float, ...]:
    if not isinstance(sigmas, tuple):
        return (sigmas,) * entry_count
    if len(sigmas) != entry_count:
        raise InputError(
            f"{name} has {len(sigmas)} values, but the input has {entry_count} {axis_description}. "
            f"Pass 1 or {entry_count} values."
        )
    return sigmas
