"""One sample with its prediction, prepared once and refined with any number of settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from crispseg.core.inputs import PreparedInputs, prepare_inputs
from crispseg.crf.auxiliary_inputs import filter_model_inputs
from crispseg.crf.model import CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.data import Sample
from crispseg.metrics.counting import convert_to_ids
from crispseg.refinement import Refinement
from crispseg.refinement.solve import run_inference


class PredictedSample:
    """A sample and its arguments for `refine`.

    Parameters
    ----------
    arguments : dict
        The image, the prediction, and the auxiliary outputs of a model or detector, which a CRF may leave unused.
    options : dict
        The caller's own arguments for `refine`. They take precedence, and every CRF gets them.
    map_class_ids : function
        Takes the number of predicted labels, and returns the data set's class id for each.
    ignore : int
        The data set's id of unlabeled pixels.
    """

    def __init__(
        self,
        sample: Sample,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        map_class_ids: Callable[[int], np.ndarray],
        ignore: int,
    ) -> None:
        self.sample, self.map_class_ids, self._ignore, self._options = sample, map_class_ids, ignore, options
        self.arguments = {**arguments, **options}
        """Emptied when the inputs are prepared, so that the scores are held only once."""
        self._exact = self.arguments.pop("exact", False)
        self._max_boundary_error = self.arguments.pop("max_boundary_error", None)
        # Unlike `Refinement.before`, these keep their unlabeled pixels, which are false negatives.
        self._input_labels = None if np.ndim(self.arguments.get("letterbox", "")) else self.arguments.get("labels")
        self._inputs: PreparedInputs | None = None

    def get_inputs(self, crf: CRF | None) -> PreparedInputs:
        """Return the inputs that `crf` reads. The first call prepares them, on the thread that refines them."""
        if self._inputs is None:
            self._inputs, self.arguments = replace(prepare_inputs(**self.arguments), tensor_format=None), {}
        return filter_model_inputs(crf, self._inputs, keep=tuple(self._options))

    def refine(self, crf: CRF | None, threads: int | None = None) -> Refinement:
        """Refine with `crf`, or with the automatic settings if it is None."""
        inputs = self.get_inputs(crf)
        # Settings without terms give the baseline, which the option must not affect.
        max_boundary_error = self._max_boundary_error if crf is None or crf.terms else None
        return run_inference(inputs, resolve_crf(inputs, crf, max_boundary_error), exact=self._exact, threads=threads)

    def get_unrefined_mask(self, refinement: Refinement) -> np.ndarray:
        """Return the prediction without a CRF, in the data set's ids."""
        has_full_size_labels = self._input_labels is not None and self._input_labels.shape == self.sample.mask.shape
        return self._map_labels(self._input_labels if has_full_size_labels else refinement.before, refinement)

    def get_refined_mask(self, refinement: Refinement) -> np.ndarray:
        """Return the refined prediction, in the data set's ids."""
        return self._map_labels(refinement.labels, refinement)

    def _map_labels(self, labels: Any, refinement: Refinement) -> np.ndarray:
        ids, class_ids = convert_to_ids(labels, "labels"), self.map_class_ids(len(refinement.label_ids))
        if ids.max(initial=0) < len(class_ids) and np.array_equal(class_ids, np.arange(len(class_ids))):
            return ids
        # An id beyond the classes marks an unlabeled pixel.
        return np.append(class_ids, class_ids.dtype.type(self._ignore)).take(ids, mode="clip")
