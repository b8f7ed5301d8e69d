import shutil

from crispseg.utils.atomic_write import get_partial_path
from crispseg.utils.partial_files import clean_partial_files, create_scratch_directory


def test_clean_partial_files_removes_only_unlocked_scratch(tmp_path):
    with create_scratch_directory(tmp_path) as scratch_paths:
        (live_path := next(scratch_paths)).write_text("live")
        abandoned_directory = tmp_path / ".partial-abandoned"
        shutil.copytree(live_path.parent, abandoned_directory, ignore=shutil.ignore_patterns("lock"))
        with clean_partial_files([tmp_path / "mask.png"]):
            assert not abandoned_directory.exists()
        assert live_path.read_text() == "live"
    assert not list(tmp_path.iterdir())


def test_clean_partial_files_keeps_files_of_other_writers(tmp_path):
    output = tmp_path / "mask.png"
    abandoned_path, growing_path = get_partial_path(output, "1.png"), get_partial_path(output, "2.png")
    (tmp_path / ".partial-notes").mkdir()
    unrelated_paths = [
        get_partial_path(tmp_path / "large.tif", "3.tif"),
        tmp_path / ".partial-notes/todo.txt",
        tmp_path / ".partial-results.csv",
    ]
    for path in (abandoned_path, growing_path, *unrelated_paths):
        path.write_text("half")
    with clean_partial_files([output]):
        growing_path.write_text("three quarters")
    assert not abandoned_path.exists()
    assert all(path.exists() for path in (growing_path, *unrelated_paths))
