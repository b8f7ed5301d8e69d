"""Showing a library error in the terms of the running command."""

import re
from collections.abc import Collection, Iterable

from crispseg.utils.formatting import format_error

_DELIMITERS = "()\"'"
_RENAMED_OPTIONS = {"masks": "--true-masks", "format": "--data-format"}


class DirectoryRunError(Exception):
    """Some files of a directory run failed. `errors` has the error of each, by the path of its image."""

    def __init__(self, summary: str, errors: dict[str, Exception]) -> None:
        super().__init__(summary)
        self.errors = errors


def format_command_error(error: BaseException, options: Collection[str]) -> str:
    """Return the message of `error`, with each parameter in `error.parameter` spelled as its option in `options`.

    >>> from crispseg import InputError
    >>> error = InputError("Pass value_range=(0, 255), force=True or one_hot=.", parameter=("value_range", "force"))
    >>> format_command_error(error, ["--value-range", "--force"])
    'Pass --value-range 0,255, --force or one_hot=.'
    """
    parameters = getattr(error, "parameter", None) or ()
    parameters = (parameters,) if isinstance(parameters, str) else parameters
    message = format_error(error)
    for name in parameters:
        # A renamed option takes precedence over the parameter's own spelling.
        for option in (option for option in (_get_option(name), f"--{name}") if option in options):
            message = _replace_parameter(message, name, option)
    return message


def replace_parameters(message: str, parameters: Iterable[str]) -> str:
    """Spell each `name=` or `name=value` in `message` as a command-line option, for the names in `parameters`."""
    for parameter in parameters:
        message = _replace_parameter(message, parameter, _get_option(parameter))
    return message


def _get_option(parameter: str) -> str:
    return _RENAMED_OPTIONS.get(parameter, f"--{parameter.replace('_', '-')}")


def _replace_parameter(message: str, parameter: str, option: str) -> str:
    def format_option(match: re.Match[str]) -> str:
        value = match["value"] or ""
        if value == "False":
            return f"--no-{option.removeprefix('--')}"
        value = {"True": "", "None": "none", "np.nan": "nan"}.get(value, value)
        return f"{option} {value.strip(_DELIMITERS).replace(', ', ',')}".rstrip()

    # The parameter must start a word, so that a path that contains its name is not changed.
    value_pattern = r"""\([^()]*\)|"[^"]*"|'[^']*'|-?\w+(?:[.-]\w+)*"""
    return re.sub(rf"(?<![^\s(]){parameter}=(?P<value>{value_pattern})?", format_option, message)
