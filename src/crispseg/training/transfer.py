"""Initialization of a network from a trained model."""

from typing import Any

import torch

from crispseg.core.class_matching import match_class_names
from crispseg.core.labels import LabelSet
from crispseg.nn import Network
from crispseg.nn.networks.base import NetworkSpec
from crispseg.segmenter import Segmenter
from crispseg.training.config import LINEAR_PROBE, TrainConfig
from crispseg.utils.errors import InputError


def inherit_network(config: TrainConfig, spec: NetworkSpec) -> TrainConfig:
    """Fill the unset network, backbone and network options of `config` from the `spec` of its `init` model."""
    changes: dict[str, Any] = {}
    name = config.network if "network" in config.model_fields_set else spec.name
    if name == LINEAR_PROBE and config.recipe == "modern":
        changes["recipe"] = LINEAR_PROBE
    shares_backbone = all(network.startswith(("fcn", "bisenet")) for network in (name, spec.name))
    if config.backbone is None and (name == spec.name or shares_backbone):
        changes["backbone"] = spec.backbone
        if name == spec.name:
            # The guide head is added again only if the new run's CRF uses it.
            inherited = {key: value for key, value in spec.options.items() if key != "guide"}
            changes["network_options"] = inherited | config.network_options
            if spec.options.get("size") and "crop" not in config.model_fields_set:
                changes["crop"] = spec.options["size"]  # This model has a fixed input size.
    return config.replace(network=name, **changes)


def transfer_weights(source: Segmenter, network: Network, labels: LabelSet) -> float:
    """Copy the weights of `source` that have matching shapes, and return the fraction of `network` that they fill.

    In a layer with one row per class, the rows of the classes that `source` shares with `labels` are copied.
    """
    source_weights, source_names = source.network.state_dict(), source.labels.names
    matches = match_class_names(labels.names, source_names)
    row_pairs = [(row, source_row) for row, source_row in enumerate(matches) if source_row is not None]
    class_parameter_pointers = {
        tensor.data_ptr() for layer in network.get_class_layers() for tensor in layer.parameters()
    }
    copied_count = total_count = 0
    with torch.no_grad():
        for key, tensor in network.state_dict().items():
            total_count += tensor.numel()
            if key not in source_weights or source_weights[key].shape[1:] != tensor.shape[1:]:
                continue
            if tensor.data_ptr() in class_parameter_pointers and len(source_weights[key]) == len(source_names):
                for row, source_row in row_pairs:
                    tensor[row] = source_weights[key][source_row]
                copied_count += len(row_pairs) * tensor[0].numel()
            elif source_weights[key].shape == tensor.shape:
                tensor.copy_(source_weights[key])
                copied_count += tensor.numel()
    if copied_count < total_count / 100:
        source_spec, target_spec = source.network.spec, network.spec
        raise InputError(
            f"init= is a {source_spec.name} on {source_spec.backbone}, and none of its weights fit a "
            f"{target_spec.name} on {target_spec.backbone}. Omit network= and backbone=, or omit init=.",
            parameter=("init", "network", "backbone"),
        )
    network.spec = network.spec.model_copy(update={"origin": source.network.spec.origin})
    return copied_count / total_count
