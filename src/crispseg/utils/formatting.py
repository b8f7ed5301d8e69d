"""One-line error messages, for the command line and for the list of failed files."""

from crispseg.utils.errors import CrispsegError


def is_expected_error(error: BaseException) -> bool:
    """Whether `error` is caused by the input or the system, and is not a bug in crispseg."""
    return isinstance(error, CrispsegError | OSError | MemoryError)


def format_error(error: BaseException) -> str:
    """Describe `error` without a traceback.

    >>> format_error(PermissionError(13, "Permission denied", "out.png"))
    'Permission denied: out.png'
    """
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{error.strerror}: {path}" if path else error.strerror
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}".strip()
    return str(error) if is_expected_error(error) else f"{type(error).__name__}: {error}"
