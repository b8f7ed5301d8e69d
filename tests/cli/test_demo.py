from pathlib import Path

from crispseg.cli.app import main
from crispseg.io import read_image


def test_demo_draws_before_and_after_and_keeps_user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("crispseg-demo.png").write_text("not an output")
    assert main(["demo"]) == 1
    assert main(["demo", "--force"]) == main(["demo"]) == 0
    image = read_image("crispseg-demo.png")
    before, after = image[44:-12, 12:524], image[44:-12, 536:-12]
    assert 0.01 < (before != after).any(axis=-1).mean() < 0.3
