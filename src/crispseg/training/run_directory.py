"""The output directory of a run: locking, and the checks that decide whether its checkpoint can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from crispseg.segmenter.storage import INDEX_FILENAME, delete_model, find_model_directory
from crispseg.training.checkpoint import RunState, read_run_state, write_run_state
from crispseg.utils.errors import InputError

FIRST_PASS_DIRECTORY = "plain"
"""The subdirectory in which a run with bokeh trains its first pass."""
DETECTOR_DIRECTORY = "detector"
"""The subdirectory in which a run trains the detector for its CRF."""
MODEL_DIRECTORIES = ("best", "last")
LOG_DIRECTORY = "logs"
LOG_SUFFIX = ".crispseg"
"""Marks the TensorBoard event files that a restart may delete."""


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Exclude concurrent runs. The operating system releases the lock if the process is killed."""
    if directory.is_file():
        raise InputError(f"out={directory} is a file, but must be a directory.", parameter="out")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is training in {directory}. Wait for it, or choose another out=.", parameter="out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_source_models(directory: Path, *sources: str | Path | None) -> None:
    """Refuse a run in `directory` that would overwrite one of the models that it loads."""
    outputs = [(directory / name).resolve() for name in MODEL_DIRECTORIES]
    for source in filter(None, sources):
        if (model_directory := find_model_directory(Path(source))) and model_directory.resolve() in outputs:
            raise InputError(
                f"This run would overwrite {source}, a model that it starts from. Choose another out=.", parameter="out"
            )


def prepare_run_directory(directory: Path, initial_state: RunState, *, restart: bool) -> None:
    """Keep the checkpoint in `directory` if it matches `initial_state`, or write `initial_state` for a new run."""
    # The checkpoint is read even for a restart, which must not replace another program's file of the same name.
    state, model_directory = read_run_state(directory), find_model_directory(directory)
    if (directory / INDEX_FILENAME).exists() or (model_directory and state is None):
        raise InputError(
            f"{model_directory} contains a model that training would hide or overwrite. Choose another out=.",
            parameter="out",
        )
    if state is not None and not restart and (state.step or model_directory):
        _check_resumable(directory, state, initial_state)
        if state.finished and model_directory is None:
            raise InputError(
                f"The run in {directory} is finished, but its models are missing. Train it again with restart=True.",
                parameter="restart",
            )
    if state is None or restart or not state.step:
        write_run_state(directory, initial_state)
        for name in MODEL_DIRECTORIES:
            delete_model(directory / name)
        for path in directory.glob(f"{LOG_DIRECTORY}/events.out.tfevents.*{LOG_SUFFIX}"):
            path.unlink()
    # The lock is held, so these temporary files belong to killed runs.
    for pattern in (".partial-*.safetensors", *(f"{name}/.partial-*" for name in MODEL_DIRECTORIES)):
        for path in directory.glob(pattern):
            path.unlink()


def _check_resumable(directory: Path, state: RunState, initial_state: RunState) -> None:
    # A key that the checkpoint lacks was introduced by a later release, and cannot be compared.
    differences = [
        f"{key.rpartition('_')[0]}: different contents"
        if key.endswith(("_digest", "_contents"))
        else f"{key}: {initial_state.identity[key]} instead of {value}"
        for key, value in state.identity.items()
        if initial_state.identity.get(key, value) != value
    ]
    if differences:
        raise InputError(
            f"{directory} contains a run that differs from this one ({'; '.join(differences)}). Choose another out=, "
            f"or delete that run with restart=True. To continue training its model, start a new run with "
            f"init={directory}.",
            parameter=("out", "restart", "init"),
        )
