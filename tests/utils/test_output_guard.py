import shutil

import pytest

from crispseg import InputError
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.output_guard import check_output_paths, protect_outputs


def write_text(path, text):
    with write_atomically(path) as temporary:
        temporary.write_text(text)


def write_protected(path, text, force=False):
    with protect_outputs([path, None], force=force):
        write_text(path, text)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/mask.txt"


def test_protect_outputs_replaces_own_output_after_directory_moves(output, tmp_path):
    write_protected(output, "first")
    write_protected(output, "second")
    moved_output = shutil.move(output.parent, tmp_path / "moved") / output.name
    write_protected(moved_output, "third")
    assert moved_output.read_text() == "third"


def test_protect_outputs_replaces_empty_file(output):
    output.touch()
    write_protected(output, "result")
    assert output.read_text() == "result"


@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_protect_outputs_keeps_user_file_unless_forced(output, has_earlier_output):
    if has_earlier_output:
        write_protected(output, "result")
    output.write_text("edited")
    with pytest.raises(InputError, match="force=True") as error, protect_outputs([output]):
        pytest.fail("The block must not start.")
    assert (output.read_text(), error.value.parameter) == ("edited", "force")
    write_protected(output, "forced", force=True)
    write_protected(output, "again")


def test_protect_outputs_keeps_copy_of_output_under_another_name(output):
    write_protected(output, "result")
    with pytest.raises(InputError, match="already exists"):
        write_protected(shutil.copy(output, output.with_name("truth.txt")), "other")


def test_protect_outputs_keeps_file_edited_during_block(output):
    write_protected(output, "result")
    with protect_outputs([output]):
        output.write_text("edited by the user")
        with pytest.raises(InputError, match="modified"):
            write_text(output, "late result")
    assert output.read_text() == "edited by the user"


def test_protect_outputs_records_output_before_later_failure(output):
    with protect_outputs([output]):
        write_text(output, "result")
        write_protected(output, "nested")
        with pytest.raises(ZeroDivisionError), write_atomically(output):
            _ = 1 / 0
    write_protected(output, "again")
    assert output.read_text() == "again"


def test_check_output_paths_detects_input_under_any_name(output, tmp_path):
    output.write_text("input")
    (tmp_path / "link.txt").hardlink_to(output)
    for alias in (tmp_path / "link.txt", tmp_path / "out/../out/mask.txt"):
        with pytest.raises(InputError, match="overwrite the input"):
            check_output_paths([alias], [output])


def test_check_output_paths_rejects_duplicate_and_directory(output):
    with pytest.raises(InputError, match="Two outputs"):
        check_output_paths([output, output.parent / ".." / "out" / output.name], [])
    with pytest.raises(InputError, match="is a directory"):
        check_output_paths([output.parent], [])
