import io
import sys

import pytest

from crispseg import InputError
from crispseg.cli import app
from crispseg.cli.errors import format_command_error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass labels=.", "Pass --labels."),
        ("Pass nodata=np.nan, nodata=-1.5 or nodata=None.", "Pass --nodata nan, --nodata -1.5 or --nodata none."),
        ('Use (letterbox="top-left").', "Use (--letterbox top-left)."),
        ("Pass labels=False.", "Pass --no-labels."),
        ("Cannot read data/labels=3.png as labels=.", "Cannot read data/labels=3.png as --labels."),
        ("Pass num_labels=3 or probs=.", "Pass num_labels=3 or probs=."),
    ],
)
def test_format_command_error_replaces_only_listed_parameters_with_options(message, expected):
    error = InputError(message, parameter=("labels", "nodata", "letterbox", "num_labels"))
    assert format_command_error(error, ["--labels", "--nodata", "--letterbox", "--probs"]) == expected


def test_main_escapes_characters_that_stdout_cannot_encode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(app, "_run_command", lambda arguments: print("\u9053\u8def") or 0)
    assert app.main(["inspect"]) == 0
    assert stream.buffer.getvalue().strip() == rb"\u9053\u8def"


@pytest.mark.parametrize("arguments", [["refien"], ["refine", "photo.png", "--no-such-option"]])
def test_main_returns_2_for_usage_error(arguments, capsys):
    assert app.main(arguments) == 2
    assert capsys.readouterr().err.startswith("Error: ")
