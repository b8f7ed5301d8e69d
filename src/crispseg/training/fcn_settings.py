"""The backbone, head and backbone learning rate of an FCN run that does not set them."""

from typing import Any

from crispseg.nn import Network
from crispseg.segmenter import Segmenter
from crispseg.training.config import TrainConfig
from crispseg.training.recipes import FCN_BACKBONES
from crispseg.training.session import TrainingSession, read_resumed_state

_SIGNATURE_KEY = "fcn_architecture"


def resolve_fcn_architecture(session: TrainingSession, init: Segmenter | None) -> dict[str, Any]:
    """Return the `backbone` and `head` arguments of `create_network`: those of the checkpoint, `init` or the recipe."""
    config = session.config
    if not config.network.startswith("fcn"):
        return {}
    state = read_resumed_state(config, session.restart)
    if state is not None and all(state.identity.get(key) == getattr(config, key) for key in ("network", "backbone")):
        # A checkpoint of crispseg 0.2.0 does not store its architecture, which had these defaults.
        return state.identity.get(_SIGNATURE_KEY, {"backbone": config.backbone or "vgg16_bn", "head": "conv"})
    if init is not None and init.network.spec.backbone == config.backbone:
        return {"head": init.network.spec.options.get("head", "conv")}
    return {"backbone": config.backbone or FCN_BACKBONES.get(config.recipe)}


def serialize_fcn_architecture(network: Network) -> dict[str, Any]:
    """Return the entry of the resume signature that `resolve_fcn_architecture` reads."""
    spec = network.spec
    if not spec.name.startswith("fcn"):
        return {}
    return {_SIGNATURE_KEY: {"backbone": spec.backbone, "head": spec.options["head"]}}


def limit_backbone_lr(config: TrainConfig, network: Network) -> TrainConfig:
    """Lower the default `backbone_lr` until the backbone's peak learning rate is at most `network.max_backbone_lr`."""
    if network.max_backbone_lr is None or "backbone_lr" in config.model_fields_set:
        return config
    return config.replace(backbone_lr=min(config.backbone_lr, network.max_backbone_lr / config.lr))
