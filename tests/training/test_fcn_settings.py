from types import SimpleNamespace

import pytest
import torch

from crispseg.nn import create_network
from crispseg.training import TrainConfig
from crispseg.training.checkpoint import RunState, write_run_state
from crispseg.training.fcn_settings import limit_backbone_lr, resolve_fcn_architecture, serialize_fcn_architecture


def create_meta_network(**arguments):
    with torch.device("meta"):
        return create_network("fcn8s", 3, **arguments)


def resolve_network(out, init=None, restart=False, **settings):
    session = SimpleNamespace(config=TrainConfig(out=out, network="fcn8s", **settings), restart=restart)
    network = create_meta_network(**{"backbone": session.config.backbone} | resolve_fcn_architecture(session, init))
    return network.spec.backbone.partition(".")[0], network.spec.options["head"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("resnet18", "conv")),
        ({"backbone": "vgg16"}, ("vgg16", "classifier")),
        ({"recipe": "fcn8s"}, ("vgg16", "classifier")),
        ({"recipe": "bokeh-voc"}, ("vgg16_bn", "conv")),
        ({"recipe": "fcn8s", "backbone": "resnet18"}, ("resnet18", "conv")),
    ],
)
def test_new_run_uses_backbone_of_recipe(settings, expected, tmp_path):
    assert resolve_network(tmp_path, **settings) == expected


@pytest.mark.parametrize(("backbone", "expected"), [(None, "vgg16_bn"), ("vgg16", "vgg16")])
def test_version_0_2_checkpoint_keeps_its_architecture(backbone, expected, tmp_path):
    write_run_state(tmp_path, RunState({"network": "fcn8s", "backbone": backbone}, steps=2, step=1))
    assert resolve_network(tmp_path, backbone=backbone) == (expected, "conv")
    assert resolve_network(tmp_path, backbone=backbone, restart=True) != (expected, "conv")


def test_checkpoint_keeps_recorded_architecture(tmp_path):
    identity = {"network": "fcn8s", "backbone": None} | serialize_fcn_architecture(create_meta_network())
    write_run_state(tmp_path, RunState(identity, steps=2, step=1))
    assert resolve_network(tmp_path) == ("resnet18", "conv")


@pytest.mark.parametrize("head", ["conv", "classifier"])
def test_run_inherits_head_of_init(head, tmp_path):
    init = SimpleNamespace(network=create_meta_network(backbone="vgg16", head=head))
    assert resolve_network(tmp_path, init, backbone=init.network.spec.backbone) == ("vgg16", head)


def test_default_backbone_lr_is_limited_for_vgg16_only():
    vgg16, config = create_meta_network(backbone="vgg16"), TrainConfig()
    assert config.lr * limit_backbone_lr(config, vgg16).backbone_lr == pytest.approx(1e-4)
    assert limit_backbone_lr(config.replace(backbone_lr=0.5), vgg16).backbone_lr == 0.5
    assert limit_backbone_lr(config, create_meta_network()) == config
