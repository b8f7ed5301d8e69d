"""The classes that a mask's ids stand for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from crispseg.core.limits import MAX_LABELS, check_limit
from crispseg.utils.errors import InputError

Color = tuple[int, int, int]


def get_default_ignore_index(num_labels: int) -> int:
    """Return the id of unlabeled pixels: 255, or the maximum of a wider dtype if 255 is a class."""
    return next(candidate for candidate in (255, 65535, 2**31 - 1) if candidate >= num_labels)


@dataclass(frozen=True, init=False)
class LabelSet:
    """Names and colors of the classes 0..L-1.

    Parameters
    ----------
    names : sequence of str
        One per class, in the order of their ids.
    colors : sequence of (r, g, b), optional
        For visualization. Without them, the default palette is used.
    background : sequence of int
        The ids that bokeh dims. They may include `ignore`.
    ignore : int, optional
        The id of unlabeled pixels, which metrics and losses skip. 255, or 65535 with more than 255 classes.

    Examples
    --------
    >>> labels = LabelSet(["road", "car", "bus"])
    >>> len(labels), labels.id_of("Car"), labels.ignore
    (3, 1, 255)
    >>> LabelSet.from_dict(labels.to_dict()) == labels
    True
    """

    names: tuple[str, ...]
    colors: tuple[Color, ...] | None
    background: tuple[int, ...]
    ignore: int

    def __init__(
        self,
        names: Iterable[str],
        colors: Iterable[Sequence[int]] | np.ndarray | None = None,
        background: Iterable[int] = (0,),
        ignore: int | None = None,
    ) -> None:
        if isinstance(names, str):
            raise InputError(f"names must be a list with one name per class, but it is the string {names!r}.")
        names = tuple(str(name) for name in names)
        fields = {
            "names": names,
            "colors": None if colors is None else tuple(tuple(int(level) for level in color) for color in colors),
            "background": tuple(int(label) for label in background),
            "ignore": get_default_ignore_index(len(names)) if ignore is None else int(ignore),
        }
        for field, value in fields.items():
            object.__setattr__(self, field, value)
        self._validate()

    def _validate(self) -> None:
        count = len(self)
        if not count:
            raise InputError("A label set needs at least one class, but names is empty.")
        check_limit(count, MAX_LABELS, "classes", "Merge rare classes.")
        if duplicates := [name for name, use_count in Counter(self.names).items() if use_count > 1]:
            raise InputError(f"Class names must be unique, but {duplicates[0]!r} is used more than once.")
        if self.ignore < count:
            raise InputError(f"ignore is {self.ignore}, but it must be {count} or more, above every class's id.")
        if invalid_ids := [label for label in self.background if label != self.ignore and not 0 <= label < count]:
            raise InputError(f"background holds {invalid_ids[0]}, but the classes are 0 to {count - 1}.")
        if self.colors is None:
            return
        if len(self.colors) != count:
            raise InputError(f"Got {len(self.colors)} colors for {count} classes. Pass one color per class, or none.")
        if invalid_colors := [color for color in self.colors if len(color) != 3 or min(color) < 0 or max(color) > 255]:
            raise InputError(f"A color must be three levels from 0 to 255, but got {invalid_colors[0]}.")

    @classmethod
    def numbered(cls, num_labels: int) -> "LabelSet":
        """Create classes that are named after their ids."""
        return cls(f"class {label}" for label in range(num_labels))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def dtype(self) -> np.dtype:
        """The smallest dtype that holds every id, `ignore` included."""
        return np.min_scalar_type(self.ignore)

    def id_of(self, label: str | int) -> int:
        """Return the id of a class, given its name (case-insensitive) or its id."""
        if isinstance(label, str):
            if label in self.names:
                return self.names.index(label)
            lowercase_names = [name.casefold() for name in self.names]
            if label.strip().casefold() in lowercase_names:
                return lowercase_names.index(label.strip().casefold())
        if str(label).strip().isdecimal() and int(label) < len(self):
            return int(label)
        close_matches = get_close_matches(str(label), self.names, n=1)
        listed_names = ", ".join(self.names[:30]) + (", ..." if len(self) > 30 else "")
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise InputError(f"There is no class {label!r}.{hint} The classes are: {listed_names}.")

    def regroup(
        self,
        groups: Mapping[str, Iterable[str | int] | str] | None = None,
        *,
        rest: str | None = None,
        ignore: Iterable[str | int] = (),
    ) -> tuple["LabelSet", np.ndarray]:
        """Merge and drop classes. Returns the new labels, and a table that maps an old id to the new one.

        Parameters
        ----------
        groups : {new name: old classes}
            Each group becomes one class.
        rest : str, optional
            Merge all other classes under this name, as class 0 and background. Without it they are kept.
        ignore : classes
            Their pixels become unlabeled.

        Examples
        --------
        >>> merged, table = LabelSet(["road", "car", "sky", "bus"]).regroup({"vehicle": ["car", "bus"]}, rest="other")
        >>> merged.names, table[[0, 1, 2, 3, 255]].tolist()
        (('other', 'vehicle'), [0, 1, 0, 1, 255])
        """
        groups = groups or {}
        targets: dict[int, str | None] = {}
        for name, members in [(None, ignore), *groups.items()]:
            for member in [members] if isinstance(members, str) else members:
                if targets.setdefault(self.id_of(member), name) != name:
                    raise InputError(f"The class {member!r} is listed twice. List it in one group, or in ignore.")
        new_names = [targets.get(label, name if rest is None else rest) for label, name in enumerate(self.names)]
        order = new_names if rest is None else [rest, *groups]
        names = [name for name in dict.fromkeys(order) if name is not None and name in new_names]
        if not names:
            raise InputError("Every class is ignored. Keep at least one.")

        new_ignore = get_default_ignore_index(len(names))
        new_ids = {name: label for label, name in enumerate(names)}
        table = np.full(self.ignore + 1, new_ignore, np.min_scalar_type(new_ignore))
        table[: len(self)] = [new_ignore if name is None else new_ids[name] for name in new_names]
        colors = None
        if self.colors is not None:
            colors = [(0, 0, 0) if name == rest else self.colors[new_names.index(name)] for name in names]
        background = {int(table[label]) for label in self.background}
        if rest in new_ids:
            background = {0} | (background & {new_ignore})
        return LabelSet(names, colors, sorted(background), new_ignore), table

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable dict."""
        return {
            "names": list(self.names),
            "colors": None if self.colors is None else [list(color) for color in self.colors],
            "background": list(self.background),
            "ignore": self.ignore,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "LabelSet":
        """Create a label set from the result of `to_dict`."""
        if "names" not in data:
            raise InputError(f"A label set needs the key 'names', but has only {sorted(data)}.")
        return cls(data["names"], data.get("colors"), data.get("background", (0,)), data.get("ignore"))
