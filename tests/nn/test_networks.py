import hashlib

import pytest
import torch

from crispseg.nn import NETWORKS, create_network
from crispseg.utils.errors import InputError
from tests.training.helpers import create_tiny_network


@pytest.mark.parametrize(
    ("name", "num_labels", "options", "parameter_count"),
    [
        ("fcn32s", 21, {"backbone": "vgg16_bn"}, 19_906_133),
        ("fcn16s", 21, {"backbone": "vgg16_bn"}, 19_579_982),
        ("fcn8s", 21, {"backbone": "vgg16_bn"}, 19_502_471),
        ("fcn32s", 21, {"backbone": "vgg16"}, 134_346_581),
        ("fcn16s", 21, {"backbone": "vgg16"}, 134_357_354),
        ("fcn8s", 21, {"backbone": "vgg16"}, 134_362_751),
        ("bisenet", 12, {}, 13_490_724),
        ("bisenet", 12, {"auxiliary": False}, 12_893_708),
        ("hyperseg-s", 12, {}, 9_949_064),
        ("hyperseg-l", 12, {}, 9_969_104),
        ("hyperseg-l", 21, {"backbone": "efficientnet_b3", "layout": "voc"}, 39_680_458),
    ],
)
def test_parameter_counts_match_published_values(name, num_labels, options, parameter_count):
    with torch.device("meta"):
        network = create_network(name, num_labels, **options)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count


@pytest.mark.parametrize(
    ("name", "options", "digest"),
    [
        ("fcn8s", {"backbone": "vgg16_bn"}, "2d459162a294"),
        ("fcn8s", {}, "84a927d3cffd"),
        ("bisenet", {}, "6ce8fc6a64f9"),
        ("hyperseg-s", {}, "46d6443e0f6d"),
        ("hyperseg-l", {"layout": "voc"}, "aa512fb03e4a"),
    ],
)
def test_state_dict_layout_is_stable(name, options, digest):
    with torch.device("meta"):
        weights = create_network(name, 3, **options).get_stored_weights()
    layout = repr(sorted((key, list(tensor.shape)) for key, tensor in weights.items()))
    assert hashlib.sha256(layout.encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NETWORKS),
        ("hyperseg-l", {"layout": "voc"}),
        ("fcn8s", {"upsampling": "learned", "decoder": True}),
    ],
)
def test_network_accepts_any_size_and_trains_every_parameter(name, options):
    network = create_tiny_network(name, 5, **options).eval()
    with torch.no_grad():
        for shape in [(1, 1), (37, 53), (275, 800)]:
            logits = network(torch.rand(1, 3, *shape))
            assert (logits.shape, logits.dtype) == ((1, 5, *shape), torch.float32)
            assert logits.isfinite().all()
        images = torch.rand(2, 3, 40, 70)
        before = images.clone()
        torch.testing.assert_close(network(images)[1:], network(images[1:]), rtol=1e-4, atol=1e-5)
        assert torch.equal(images, before)
    # Distributed training fails if a parameter gets no gradient.
    sum(logits.square().mean() for logits, _ in network.train().compute_all_logits(images)).backward()
    assert not [key for key, weight in network.named_parameters() if weight.requires_grad and weight.grad is None]


@pytest.mark.parametrize("name", ["fcn32s", "bisenet", "hyperseg-s", "hyperseg-l"])
@pytest.mark.parametrize("stride", [3, 5])
def test_strided_logits_match_subsampled_logits(name, stride):
    network, images = create_tiny_network(name).eval(), torch.rand(1, 3, 64, 101)
    with torch.no_grad():
        expected = network(images)[..., stride // 2 :: stride, stride // 2 :: stride][
            ..., : 64 // stride, : 101 // stride
        ]
        torch.testing.assert_close(network.compute_all_logits(images, stride), [(expected, stride)])


@pytest.mark.parametrize("name", ["fcn16s", "bisenet", "hyperseg-l"])
def test_network_accepts_any_channel_count(name):
    assert create_tiny_network(name, channels=5).eval()(torch.rand(1, 5, 33, 20)).shape == (1, 3, 33, 20)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unet", {}, "Choose one of: fcn32s"),
        ("fcn8s", {"backbone": "resnet19"}, "not a timm model"),
        ("fcn8s", {"backbone": "resnet18.best"}, "resnet18.a1_in1k"),
        ("fcn8s", {"backbone": "test_vit"}, "strides"),
        ("fcn8s", {"layout": "voc"}, "no option 'layout'"),
        ("fcn8s", {"head": "classifier"}, "for backbone='vgg16'"),
        ("hyperseg-s", {"backbone": "test_resnet"}, "needs an EfficientNet"),
        ("dinov2-linear", {"channels": 4}, "4 channels"),
    ],
)
def test_create_network_rejects_invalid_arguments(name, options, message):
    with pytest.raises(InputError, match=message):
        create_network(name, 3, **options)
