"""The exceptions that crispseg raises for expected failures."""

from collections.abc import Iterator
from contextlib import contextmanager


class CrispsegError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(CrispsegError, ValueError):
    """An argument or a file is invalid. The message names the value, the expected value and the fix.

    Attributes
    ----------
    parameter : str, tuple of str or None
        The Python parameter or parameters that the message names. A message spells a parameter as ``name=`` or
        ``name=value``, and the command line shows the corresponding option instead.
    """

    def __init__(self, *args: object, parameter: str | tuple[str, ...] | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter


class MissingExtraError(CrispsegError, ImportError):
    """A feature needs an optional dependency that is not installed."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap imports of optional packages, so that a missing one raises an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs the package {error.name!r}, which comes with crispseg's [{extra}] extra. "
            f'In the crispseg directory, run: pip install ".[{extra}]"'
        ) from error
