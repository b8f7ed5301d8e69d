"""The initial CRF of joint training."""

import json

from crispseg.crf.model import CRF
from crispseg.crf.terms import Affinity, Balance, Contrast, LookAlikes, ObjectCues, Superpixels
from crispseg.segmenter import Segmenter
from crispseg.training.config import TrainConfig
from crispseg.training.recipes import PAPER_CRF_RECIPE
from crispseg.training.session import TrainingSession, read_resumed_state

_GUIDE_FEATURE_COUNT = 7


def create_recipe_crf(*, with_object_cues: bool = True) -> CRF:
    terms = (Affinity(), LookAlikes(10, 8, 0.7), Balance(12, 1.5), Contrast(0.1, floor=0))
    cues = ObjectCues(min_score=0.1, score_bias=3)
    return CRF((*terms, cues) if with_object_cues else terms, iterations=2)


def create_paper_crf(*, with_object_cues: bool = True) -> CRF:
    """Create the model of the CRF-FCN paper: its equations 6 and 9, and detections."""
    terms = (Contrast(), Superpixels(200, 0.7, "potts"))
    return CRF((*terms, ObjectCues()) if with_object_cues else terms)


def get_initial_crf(session: TrainingSession, init: Segmenter | None, channels: int) -> CRF:
    """Return the CRF of a run without `config.crf`: the paper's, that of `init` or the checkpoint, or ours."""
    with_object_cues = session.config.detector != "none"
    if session.config.recipe == PAPER_CRF_RECIPE:
        return create_paper_crf(with_object_cues=with_object_cues)
    if init is not None and isinstance(init.crf, CRF) and init.labels.names == session.data.training.labels.names:
        return init.crf
    if (state := read_resumed_state(session.config, session.restart)) is None:
        return create_recipe_crf(with_object_cues=with_object_cues)
    if "layer_contents" in state.identity:
        return CRF.from_dict(json.loads(state.identity["layer_contents"]))
    return _create_version_0_1_crf(channels, with_object_cues)


def serialize_layer(segmenter: Segmenter) -> dict[str, str]:
    """Return the entry of the resume signature that records the initial CRF."""
    assert isinstance(segmenter.crf, CRF)
    return {"layer_contents": json.dumps(segmenter.crf.to_dict())}


def get_guide_options(config: TrainConfig, init: Segmenter | None, crf: CRF | str) -> dict[str, int]:
    """Return the network options that add a guide head, if the network is an FCN and the CRF has `Affinity`."""
    has_affinity = any(isinstance(term, Affinity) for term in getattr(crf, "terms", ()))
    if not (has_affinity and config.network.startswith("fcn")):
        return {}
    return {"guide": (init and init.network.spec.options.get("guide")) or _GUIDE_FEATURE_COUNT}


def _create_version_0_1_crf(channels: int, with_object_cues: bool) -> CRF:
    """Return the CRF of a crispseg 0.1.0 checkpoint, which stores the layer's weights but not its settings."""
    contrast = Contrast(0.15, radius=2, floor=0).with_guide(bands=channels)
    terms = (contrast, LookAlikes(10, 8, 1.5), Balance(15, 1.5), Superpixels(200, 0.5))
    return CRF((*terms, ObjectCues()) if with_object_cues else terms)
