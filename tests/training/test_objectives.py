import pytest
import torch

from crispseg.bokeh import Bokeh
from crispseg.segmenter import Preprocessing, Segmenter
from crispseg.training import TrainConfig
from crispseg.training.crops import UNLABELED, CropLoader
from crispseg.training.objectives import apply_bokeh
from tests.training.helpers import (
    LABELS,
    NearestColorNetwork,
    create_dataset,
)


@pytest.mark.parametrize("source", ["true-masks", "predicted-masks"])
def test_apply_bokeh_uses_configured_masks(source):
    config = TrainConfig(bokeh=source, crop=64, scale=(1, 1), jitter=0, batch_size=1)
    crops = CropLoader(create_dataset(), config, Preprocessing(), 3).load_batch(0)
    predicted, unlabeled = crops.labels == 0, crops.labels == 1
    crops.labels[:] = torch.where(unlabeled, UNLABELED, 2)
    segmenter = Segmenter(NearestColorNetwork(), LABELS, bokeh=Bokeh(0.9, (0, 255)), coarse=NearestColorNetwork())
    background = unlabeled if source == "true-masks" else predicted
    expected = crops.images * (1 - 0.9 * background.float().mean() * background)
    torch.testing.assert_close(apply_bokeh(crops, segmenter, config), expected)
