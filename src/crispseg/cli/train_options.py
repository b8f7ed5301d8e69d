"""The training settings as command-line options, and the progress display of a run."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin, override

from cyclopts import Group, Parameter

from crispseg.cli.common import print_message, show_progress
from crispseg.cli.data_options import DataOptions
from crispseg.cli.detection_options import parse_aliases
from crispseg.training import Listener, TrainConfig
from crispseg.training.config import read_settings
from crispseg.training.recipes import RECIPES

# The first setting of each group in the help.
_HELP_GROUPS = {
    "out": "Run",
    "network": "Network",
    "steps": "Batches",
    "loss": "Optimizer",
    "bokeh": "Bokeh and CRF",
    "seed": "Machine",
}
_OPTION_TYPES: dict[str, Any] = {
    "crop": list[int],
    "detect": list[str],
    "aliases": list[str],
    "recipe": Literal[tuple(RECIPES)],
}
_NON_OPTION_SETTINGS = ("data", "data_options", "network_options")


def create_options_class(exclude: Collection[str] = ()) -> Any:
    """Create a dataclass with a field for each setting of `TrainConfig`, which is None unless the user sets it."""
    fields, group = [], None
    for index, (name, setting) in enumerate(TrainConfig.model_fields.items()):
        group = Group(_HELP_GROUPS[name], sort_key=index) if name in _HELP_GROUPS else group
        if name in _NON_OPTION_SETTINGS or name in exclude:
            continue
        annotation = _OPTION_TYPES.get(name) or _strip_annotation(setting.annotation)
        default = " ".join(map(str, setting.default)) if isinstance(setting.default, tuple) else setting.default
        default = None if default in ("", {}) else default
        parameter = Parameter(
            help=f"{setting.description}{'' if default is None else f' Default: {default}.'}",
            group=group,
            alias={"out": "-o", "aliases": "--alias"}.get(name),
            consume_multiple=name in ("crop", "detect"),
            negative=None if setting.default is True else (),
        )
        fields.append((name, Annotated[annotation | None, parameter], field(default=None)))
    options = make_dataclass("TrainOptions", fields, frozen=True)
    options.__module__ = __name__  # cyclopts does not flatten classes from standard library modules.
    return Parameter(name="*")(options)


def _strip_annotation(annotation: Any) -> Any:
    """Remove None and pydantic's constraints from a type. `TrainConfig` checks them, with better messages."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is None or origin is Literal:
        return annotation
    return tuple[tuple(map(_strip_annotation, members))] if origin is tuple else _strip_annotation(members[0])  # type: ignore[misc]


def read_config(source: Path, options: Any, data_options: DataOptions, **defaults: Any) -> TrainConfig:
    """Create the config from a TOML file or a data set path, and override it with the command-line options."""
    settings: dict[str, Any] = defaults | (
        read_settings(source) if source.suffix.lower() == ".toml" else {"data": source}
    )
    provided = {name: value for name, value in vars(options).items() if value is not None}
    if "aliases" in provided:
        provided["aliases"] = parse_aliases(provided["aliases"])
    if provided.keys() & {"steps", "epochs"}:
        settings = {name: value for name, value in settings.items() if name not in ("steps", "epochs")}
    if keywords := data_options.to_arguments():
        provided["data_options"] = {**settings.get("data_options", {}), **keywords}
    return TrainConfig(**settings | provided)


class ProgressDisplay(Listener):
    """Shows a progress bar for the current stage, and prints messages between the bars."""

    def __init__(self) -> None:
        self._bar = ExitStack()
        self._stage: str | None = None
        self._progress: Callable[[int, int], None] = lambda done, total: None

    @override
    def advance(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._close()
            self._stage, self._progress = stage, self._bar.enter_context(show_progress(stage))
        self._progress(done, total)

    @override
    def note(self, message: str) -> None:
        self._close()
        print_message(message)

    def _close(self) -> None:
        self._bar.close()
        self._stage = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
