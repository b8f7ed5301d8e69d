import torch
from torch.nn import functional as F

from crispseg.core.labels import LabelSet
from crispseg.segmenter import Preprocessing
from crispseg.training import TrainConfig, train
from crispseg.training.transfer import transfer_weights
from tests.training.helpers import (
    LABELS,
    create_dataset,
    create_tiny_network,
    create_tiny_segmenter,
)


def test_transfer_weights_preserves_coarser_fcn_scores():
    source, network = (
        create_tiny_segmenter("fcn32s", preprocessing=Preprocessing()),
        create_tiny_network("fcn16s", seed=1).eval(),
    )
    transfer_weights(source, network, LABELS)
    images = torch.rand(1, 3, 64, 64)
    coarse = source.network.eval().compute_score_maps(images)[0]
    torch.testing.assert_close(
        network.compute_score_maps(images)[0], F.interpolate(coarse, scale_factor=2, mode="bilinear")
    )


def test_added_decoder_head_starts_with_unchanged_logits():
    source, network = create_tiny_segmenter(), create_tiny_network(seed=1, decoder=True).eval()
    transfer_weights(source, network, LABELS)
    images = torch.rand(1, 3, 37, 53)
    torch.testing.assert_close(network(images), source.network.eval()(images))


def test_init_sets_network_and_copies_classes_by_name(tmp_path):
    source = create_tiny_segmenter("fcn16s")
    source.save(tmp_path / "source")
    dataset = create_dataset(labels=LabelSet(["Bar", "new", "background"]))
    config = TrainConfig(out=tmp_path / "run", init=tmp_path / "source", steps=1, lr=1e-12, batch_size=2)
    network = train(config, dataset=dataset).network
    assert (network.spec.name, network.spec.backbone) == ("fcn16s", "test_resnet")
    torch.testing.assert_close(network.score.weight[[0, 2]], source.network.score.weight[[2, 0]])
