import pytest

from crispseg.training import TrainConfig
from crispseg.utils.errors import InputError


def test_load_reads_toml_with_bom_and_crlf(tmp_path):
    text = (
        "data = 'my data'\r\nrecipe = 'bokeh-voc'\r\nbatch-size = 4\r\ncrop = 96\r\n[data_options]\r\nprotocol = '12'"
    )
    (tmp_path / "run.toml").write_text(text, encoding="utf-8-sig")
    config = TrainConfig.load(tmp_path / "run.toml", steps=5)
    assert (config.data, config.batch_size, config.crop) == (tmp_path / "my data", 4, (96, 96))
    assert (config.steps, config.epochs, config.halve_every) == (5, None, 50)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 4}, "Did you mean 'batch_size'"),
        ({"lr": -1}, "lr is -1"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"recipe": "best"}, "Choose one of: modern"),
        ({"steps": 5, "epochs": 5}, "either steps or epochs"),
        ({"shrink": True}, "Set bokeh too"),
    ],
)
def test_config_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        TrainConfig(**settings)
