import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import label, zoom

from crispseg import InputError, refine, refine_instances
from crispseg.cli.app import main
from crispseg.io import read_mask
from crispseg.refinement.sam.corrector import SamCorrector

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


def draw_disk(row, column, radius):
    rows, columns = np.indices((128, 192))
    return (rows - row) ** 2 + (columns - column) ** 2 < radius**2


TRUTH = (3 * draw_disk(50, 45, 32) + 7 * draw_disk(80, 140, 30)).astype(np.uint8)
ROUGH = (3 * draw_disk(56, 51, 32) + 7 * draw_disk(74, 134, 30)).astype(np.uint8)
IMAGE = np.uint8([[30, 90, 40], [220, 60, 50], [240, 220, 90]])[TRUTH // 3]
IMAGE = IMAGE + np.random.default_rng(0).integers(0, 12, IMAGE.shape, np.uint8)


class FakePredictor:
    """Answers with the object of `objects` under the first point."""

    def __init__(self, objects):
        self.objects, self.call_count = objects, 0

    def predict_candidates(self, points, box):
        self.call_count += 1
        column, row = (points[0] * self.objects.shape[::-1]).astype(int)
        logits = np.where(self.objects == self.objects[row, column], np.float32(8), np.float32(-8))
        return np.stack([np.full_like(logits, -8), logits, np.full_like(logits, 8)])


@pytest.fixture(scope="module")
def tiny_model():
    torch.manual_seed(0)
    backbone = {
        "hidden_size": 8,
        "image_size": [128, 128],
        "blocks_per_stage": [1, 1, 1, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "num_attention_heads_per_stage": [1, 1, 1, 1],
        "window_size_per_stage": [8, 4, 4, 2],
        "global_attention_blocks": [],
    }
    vision = {
        "backbone_config": transformers.Sam2HieraDetConfig(**backbone),
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
        "fpn_hidden_size": 32,
    }
    config = transformers.Sam2Config(
        vision_config=transformers.Sam2VisionConfig(**vision),
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 1},
    )
    return transformers.Sam2Model(config).eval()


@pytest.fixture
def install_predictor(monkeypatch):
    def install(objects):
        monkeypatch.setattr(SamCorrector, "_predictor", predictor := FakePredictor(objects))
        return predictor

    return install


@pytest.mark.parametrize("scale", [1, 3])
def test_each_component_is_corrected_and_keeps_its_id(tiny_model, install_predictor, scale):
    install_predictor(TRUTH)
    image, rough = zoom(IMAGE, (scale, scale, 1), order=0), zoom(ROUGH, scale, order=0)
    result = refine(image, labels=rough, sam=tiny_model, crf="none")
    assert result.labels.dtype == np.uint8
    assert_array_equal(result.labels[scale // 2 :: scale, scale // 2 :: scale], TRUTH)
    assert_array_equal(result.before, rough)


def test_soft_tensor_scores_keep_their_labels_and_type(tiny_model, install_predictor):
    install_predictor(TRUTH)
    logits = torch.tensor(4.0 * (np.arange(9)[:, None, None] == ROUGH))
    result = refine(IMAGE, logits=logits, sam=tiny_model)
    assert result.probs.shape == logits.shape
    assert result.labels.dtype == result.before.dtype == torch.int64
    assert np.mean(result.labels.numpy() != TRUTH) < 0.002
    assert_array_equal(result.before, ROUGH)
    assert_array_equal(refine(IMAGE, logits=logits, sam=tiny_model, crf=result.crf).labels, result.labels)


def test_wild_disagreement_gives_the_result_without_sam(tiny_model, install_predictor):
    predictor = install_predictor(np.indices(TRUTH.shape)[0] // 10)
    assert_array_equal(refine(IMAGE, labels=ROUGH, sam=tiny_model).labels, refine(IMAGE, labels=ROUGH).labels)
    assert predictor.call_count == 4


def test_accurate_mask_is_not_replaced_by_a_part(tiny_model, install_predictor):
    install_predictor(np.where(np.indices(TRUTH.shape)[0] < 36, 0, TRUTH))
    assert_array_equal(refine(IMAGE, labels=TRUTH, sam=tiny_model, crf="none").labels, TRUTH)


def test_small_objects_and_nodata_keep_their_labels(tiny_model, install_predictor):
    install_predictor(TRUTH)
    rough, nodata = ROUGH.copy(), np.indices(TRUTH.shape)[1] > 160
    rough[30:33, 30:33] = 9
    expected = np.where(nodata | (rough == 9), rough, TRUTH)
    assert_array_equal(refine(IMAGE, labels=rough, nodata=nodata, sam=tiny_model, crf="none").labels, expected)


def test_empty_mask_does_not_run_the_encoder(tiny_model, monkeypatch):
    monkeypatch.setattr(tiny_model, "get_image_embeddings", None)
    assert not refine(IMAGE, labels=np.zeros_like(TRUTH), sam=tiny_model).labels.any()


def test_instances_are_corrected_in_order(tiny_model, install_predictor):
    install_predictor(TRUTH)
    ids = np.array([7, 1, 3])[:, None, None]
    result = refine_instances(IMAGE, masks=ids == ROUGH, sam=tiny_model, crf="none")
    assert_array_equal(result.masks, ids == TRUTH)
    assert_array_equal(result.before, ids == ROUGH)


def test_image_is_encoded_once_whatever_its_type(tiny_model, monkeypatch):
    calls, encode = [], tiny_model.get_image_embeddings
    monkeypatch.setattr(tiny_model, "get_image_embeddings", lambda pixels: calls.append(pixels.shape) or encode(pixels))
    refine(IMAGE[..., 0] * np.uint16(200), labels=ROUGH, sam=tiny_model)
    assert calls == [(1, 3, 128, 128)]


def test_command_loads_a_saved_model(tiny_model, install_predictor, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_model.save_pretrained("model")
    Image.fromarray(IMAGE).save("photo.png")
    Image.fromarray(ROUGH).save("rough.png")
    install_predictor(TRUTH)
    command = ["refine", "photo.png", "--labels", "rough.png", "--crf", "none", "--sam-model", "model"]
    assert main(command) == 0
    assert_array_equal(read_mask("photo-mask.png"), TRUTH)
    assert main([*command, "--tile", "64"]) == 1
    assert "--sam needs the whole image" in capsys.readouterr().err


def test_invalid_arguments_are_refused(tiny_model, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    for arguments, message in (
        ({"sam": 3}, "must be True"),
        ({"sam": tmp_path}, "not a SAM 2 model"),
        ({"sam": tmp_path / "config.json"}, "not a SAM 2 model"),
        ({"sam": tiny_model, "max_boundary_error": 4}, "Omit one of them"),
    ):
        with pytest.raises(InputError, match=message):
            refine(IMAGE, labels=ROUGH, **arguments)
    with pytest.raises(InputError, match="needs a 2-D image"):
        refine(np.zeros((8, 8, 8)), labels=np.zeros((8, 8, 8), int), spacing=(1, 1, 1), sam=tiny_model)


def test_torch_is_not_imported_without_sam():
    code = "import sys; from crispseg import refine, refine_instances, refine_video; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pretrained_model_corrects_large_errors():
    labels = refine(IMAGE, labels=ROUGH, sam=True, crf="none").labels
    assert np.count_nonzero(labels != TRUTH) < 0.1 * np.count_nonzero(ROUGH != TRUTH)
    assert label(labels)[1] == 2
