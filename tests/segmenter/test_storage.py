import errno
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from crispseg.bokeh import Bokeh
from crispseg.crf.model import CRF
from crispseg.nn import NETWORKS
from crispseg.segmenter import Preprocessing, Segmenter
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    LABELS,
    create_sample,
    create_tiny_network,
    create_tiny_segmenter,
)

IMAGE, MASK = create_sample(0, (37, 53))


@pytest.mark.parametrize("name", NETWORKS)
def test_saved_model_reproduces_logits(name, tmp_path):
    segmenter = create_tiny_segmenter(name)
    segmenter.save(tmp_path)
    loaded = Segmenter.load(tmp_path, precision="fp32")
    np.testing.assert_array_equal(loaded.logits(IMAGE), segmenter.logits(IMAGE))
    assert loaded.digest == segmenter.digest
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_save_stores_all_components_and_deletes_stale_weights(tmp_path):
    components = {
        "bokeh": Bokeh(0.7, (0, 255), shrink=True, fusion=True),
        "crf": CRF.preset("deeplab"),
        "preprocessing": Preprocessing(value_range=(3, 900), max_side=40),
        "info": {"who": "é"},
    }
    segmenter = create_tiny_segmenter(coarse=create_tiny_network("bisenet"), **components)
    segmenter.save(tmp_path)
    loaded = Segmenter.load(tmp_path, precision="fp32")
    assert {name: getattr(loaded, name) for name in components} == components
    np.testing.assert_array_equal(loaded.predict(IMAGE), segmenter.predict(IMAGE))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(IMAGE), segmenter.predict(IMAGE))
    (tmp_path / "network-mine.safetensors").touch()
    Segmenter(create_tiny_network(seed=1), LABELS).save(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index, _: index.update(version=99), "Upgrade"),
        (lambda index, _: index.pop("labels"), "missing or invalid"),
        (lambda index, _: index["networks"]["network"]["spec"].update(num_labels=4), "do not fit"),
        (lambda _, weights: weights.unlink(), "entire model directory"),
        (lambda _, weights: weights.write_bytes(weights.read_bytes()[:5000]), "corrupt"),
    ],
)
def test_load_rejects_corrupt_directory(edit, message, tmp_path):
    create_tiny_segmenter().save(tmp_path)
    index = json.loads((tmp_path / "segmenter.json").read_text())
    edit(index, next(tmp_path.glob("*.safetensors")))
    (tmp_path / "segmenter.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=message):
        Segmenter.load(tmp_path)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("contents", ['{"threshold": 0.5}', "not JSON"])
def test_save_keeps_foreign_index_file(contents, tmp_path):
    (tmp_path / "segmenter.json").write_text(contents)
    with pytest.raises(InputError, match="would replace it"):
        create_tiny_segmenter().save(tmp_path)
    assert read_files(tmp_path) == {"segmenter.json": contents.encode()}


@pytest.mark.parametrize("seed", [0, 1], ids=["same weights", "other weights"])
@pytest.mark.parametrize("method", ["write_bytes", "write_text"])
def test_failed_save_leaves_directory_unchanged(method, seed, tmp_path, monkeypatch):
    def fail_write(path, *_, **__):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    create_tiny_segmenter().save(tmp_path)
    expected = read_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, fail_write)
        with pytest.raises(OSError, match="No space"):
            Segmenter(create_tiny_network(seed=seed), LABELS).save(tmp_path)
    assert read_files(tmp_path) == expected
