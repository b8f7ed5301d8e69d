"""What all commands share: messages, progress bars, and the --force option."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Annotated

from cyclopts import Parameter

ForceFlag = Annotated[
    bool,
    Parameter(
        negative=(),
        show_default=False,
        help="Replace existing outputs that crispseg did not write, or that were modified since.",
    ),
]

_LOG_INTERVAL_SECONDS = 15


def escape_control_characters(text: str) -> str:
    """Escape the control characters in a file's name or contents, so that a terminal does not interpret them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def list_changed_options(*groups: object) -> list[str]:
    """List the options of the dataclasses `groups` that differ from their defaults."""
    return [
        f"--{name.replace('_', '-')}"
        for group in groups
        for name, default in vars(type(group)()).items()
        if getattr(group, name) != default
    ]


def print_message(message: str) -> None:
    """Print `message` to standard error, with control characters escaped."""
    print("\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr, flush=True)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. A terminal shows a bar from the first call on, and a log gets a periodic line."""
    if not sys.stderr.isatty():
        yield _create_progress_logger(description)
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    task_id = bar.add_task(description)

    def update_bar(completed_count: int, total_count: int) -> None:
        bar.update(task_id, completed=completed_count, total=total_count)
        bar.start()

    try:
        yield update_bar
    finally:
        if bar.live.is_started:
            bar.stop()


def _create_progress_logger(description: str) -> Callable[[int, int], None]:
    last_log_time = monotonic()

    def log_progress(completed_count: int, total_count: int) -> None:
        nonlocal last_log_time
        if monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = monotonic()
            print_message(f"{description}: {completed_count:,} of {total_count:,}")

    return log_progress
