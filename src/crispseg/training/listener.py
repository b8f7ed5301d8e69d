"""Progress reporting of a training run."""

from collections.abc import Callable
from functools import partial


class Listener:
    """Receives a run's progress and messages, and ignores them. Subclass it to show a progress bar or write a log."""

    def advance(self, stage: str, done: int, total: int) -> None:
        """Report that `done` of the `total` units of `stage` are finished."""

    def note(self, message: str) -> None:
        """Report a decision or a result to the user."""

    def counter(self, stage: str) -> Callable[[int, int], None]:
        """Return a `progress(done, total)` callback for `stage`."""
        return partial(self.advance, stage)
