"""The overwrite check. It protects inputs and, without `force`, every file that crispseg did not write."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from crispseg.utils.atomic_write import ReplaceHook, replace_hooks
from crispseg.utils.errors import InputError
from crispseg.utils.fingerprint import EMPTY_DIGESTS, compute_file_digest, read_file_status
from crispseg.utils.output_log import JOURNAL_NAME, MANIFEST_NAME, OutputLog
from crispseg.utils.partial_files import clean_partial_files

type OptionalPaths = Iterable[str | os.PathLike[str] | None]


def check_output_paths(outputs: OptionalPaths, inputs: OptionalPaths) -> None:
    """Raise InputError if an output is an input, a directory or another output, however its path is spelled."""
    inputs_by_identity = {_get_identity(path): path for path in _to_paths(inputs)}
    output_identities: set[Hashable] = set()
    for path in _to_paths(outputs):
        identity = _get_identity(path)
        if identity in inputs_by_identity:
            raise InputError(
                f"Writing {path} would overwrite the input {inputs_by_identity[identity]}. Choose another output path."
            )
        if identity in output_identities:
            raise InputError(f"Two outputs would overwrite each other at {path}. Give each a different path.")
        if path.is_dir():
            raise InputError(f"The output {path} is a directory, but must be a file. Add a file name.")
        output_identities.add(identity)


@contextmanager
def protect_outputs(outputs: OptionalPaths, inputs: OptionalPaths = (), *, force: bool = False) -> Iterator[None]:
    """Check that `outputs` may be replaced, and record what the block writes to them with `write_atomically`.

    Without `force`, an existing output must be empty or have contents that crispseg wrote to that path. This is
    checked on entry and again before the file is replaced. An output that an enclosing block protects or authorizes
    is not checked on entry.
    """
    paths = _to_paths(outputs)
    check_output_paths(paths, inputs)
    outer_hooks = replace_hooks.get()
    unchecked_paths = [path for path in paths if path.absolute() not in outer_hooks]
    if not force:
        for path in unchecked_paths:
            _check_replaceable(path)
    hooks = {
        path.absolute(): outer_hooks.get(path.absolute()) or _create_hook(path, force, path in unchecked_paths)
        for path in paths
    }
    with clean_partial_files(unchecked_paths), _install_hooks(hooks):
        yield


@contextmanager
def authorize_outputs(outputs: Iterable[Path]) -> Iterator[None]:
    """Tell `protect_outputs` in the block that the caller has checked `outputs` and will record them."""
    with _install_hooks({path.absolute(): None for path in outputs}):
        yield


def create_overwrite_error(path: Path) -> InputError:
    """Return the error for an existing output with contents that crispseg did not write."""
    return InputError(
        f"{path} already exists and was not written by crispseg, or was modified since. "
        "Move it, choose another output path, or replace it with force=True.",
        parameter="force",
    )


@contextmanager
def _install_hooks(hooks: Mapping[Path, ReplaceHook | None]) -> Iterator[None]:
    token = replace_hooks.set({**replace_hooks.get(), **hooks})
    try:
        yield
    finally:
        replace_hooks.reset(token)


def _create_hook(path: Path, force: bool, is_recorded: bool) -> ReplaceHook:
    initial_status = read_file_status(path)

    def check_and_record(temporary: Path) -> None:
        if not force and read_file_status(path) != initial_status:
            _check_replaceable(path)
        if is_recorded:
            # Recording precedes the rename, so that a kill cannot leave an unrecorded output.
            manifest = OutputLog(path.with_name(MANIFEST_NAME))
            with suppress(PermissionError):  # In a shared directory, the manifest may belong to another user.
                manifest.append_entries([manifest.create_digest_entry(path, compute_file_digest(temporary))])

    return check_and_record


def _check_replaceable(path: Path) -> None:
    if (digest := compute_file_digest(path)) in EMPTY_DIGESTS:
        return
    journal_paths = (directory / JOURNAL_NAME for directory in path.absolute().parents)
    logs = map(OutputLog, (path.with_name(MANIFEST_NAME), *journal_paths))
    if not any(log.contains_entry(log.create_digest_entry(path, digest)) for log in logs):
        raise create_overwrite_error(path)


def _to_paths(paths: OptionalPaths) -> list[Path]:
    return [Path(path) for path in paths if path is not None]


def _get_identity(path: Path) -> Hashable:
    with suppress(OSError):
        if (status := path.stat()).st_ino:  # Some network file systems have no inode numbers.
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))
