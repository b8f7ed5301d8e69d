import pytest
import timm
import torch

from crispseg import InputError
from crispseg.nn import create_network
from crispseg.nn.factory import rebuild_network
from crispseg.nn.networks.backbones import PINNED_TAGS, VGG16, VGG16_BN
from crispseg.nn.networks.base import NetworkSpec
from crispseg.nn.networks.vgg import VggPyramid


def test_vgg_pyramid_extracts_pooled_maps_and_matches_timm_keys():
    network = create_network("fcn8s", 4, backbone="vgg16_bn").eval()
    with torch.no_grad():
        assert [maps.shape[1:3] for maps in network.backbone(torch.rand(1, 3, 64, 64))] == [
            (512, 2),
            (512, 4),
            (256, 8),
        ]
        assert network(torch.rand(1, 3, 37, 53)).shape == (1, 4, 37, 53)
    with torch.device("meta"):
        expected = timm.create_model("vgg16_bn").features.state_dict()
        actual = VggPyramid(VGG16_BN, [32], pretrained=False, channels=3).features.state_dict()
    assert {key: value.shape for key, value in actual.items()} == {key: value.shape for key, value in expected.items()}


def test_vgg16_fcn_reproduces_pretrained_classifier_at_center_cell():
    network = create_network("fcn32s", 1000, backbone="vgg16", pretrained=True).eval()
    classifier = timm.create_model(VGG16, pretrained=True).eval()
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        network.score.weight.copy_(classifier.head.fc.weight[..., None, None])
        network.score.bias.copy_(classifier.head.fc.bias)
        (scores,) = network.compute_score_maps(images)
        assert scores.shape == (1, 1000, 7, 7)
        torch.testing.assert_close(scores[..., 3, 3], classifier(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["vgg16", VGG16])
def test_vgg16_spec_without_head_option_rebuilds_conv_head(backbone):
    spec = NetworkSpec(name="fcn8s", num_labels=3, backbone=backbone, options={"stride": 8, "upsampling": "bilinear"})
    with torch.device("meta"):
        weights = rebuild_network(spec).state_dict()
    assert (weights["head.0.0.weight"].shape, weights["score.weight"].shape) == ((512, 512, 3, 3), (3, 512, 1, 1))
    assert "backbone.model.features_0.weight" in weights


def test_fcn_accepts_channels_last_backbone():
    with torch.device("meta"):
        network = create_network("fcn8s", 4, backbone="mambaout_femto").eval()
        assert network(torch.rand(1, 3, 64, 96)).shape == (1, 4, 64, 96)


@pytest.mark.parametrize("tag", PINNED_TAGS.values())
def test_default_weights_allow_commercial_use(tag):
    assert timm.get_pretrained_cfg(tag).license in ("apache-2.0", "bsd-3-clause")


@pytest.mark.parametrize(
    ("name", "backbone", "size_multiple", "is_tiled"),
    [
        ("fcn8s", "swin_tiny_patch4_window7_224", 32, False),
        ("bisenet", "maxvit_pico_rw_256", 256, False),
        ("fcn16s", "coatnet_pico_rw_224", 224, True),
    ],
)
def test_fixed_size_backbone_trains_on_any_size(name, backbone, size_multiple, is_tiled):
    network = create_network(name, 3, backbone=backbone).to(memory_format=torch.channels_last)
    assert (network.size_multiple, network.backbone.is_tiled) == (size_multiple, is_tiled)
    logits = network(torch.rand(network.min_batch_size, 3, 37, 230).contiguous(memory_format=torch.channels_last))
    assert logits.shape[1:] == (3, 37, 230)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.backbone.parameters())


def test_create_network_rejects_backbone_with_misaligned_feature_maps():
    with torch.device("meta"), pytest.raises(InputError, match="incompatible with fcn8s"):
        create_network("fcn8s", 3, backbone="inception_v3")
