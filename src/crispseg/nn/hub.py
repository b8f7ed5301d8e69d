"""Errors of pretrained weight downloads."""

from collections.abc import Iterator
from contextlib import contextmanager

from crispseg.utils.errors import CrispsegError


class DownloadError(CrispsegError):
    """Pretrained weights could not be downloaded."""


@contextmanager
def wrap_download_errors(name: str) -> Iterator[None]:
    """Convert an OSError during the download of the model `name` to a `DownloadError`."""
    try:
        yield
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(
            f"Could not download the weights of {name!r}: {reason}\n"
            "Check the name and the network connection, or pass a local directory."
        ) from error
