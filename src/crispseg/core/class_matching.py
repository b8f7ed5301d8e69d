"""Matching the classes of a detector or a model to labels by name."""

import re
from collections.abc import Mapping, Sequence

from crispseg.core.labels import LabelSet
from crispseg.utils.errors import InputError

ClassNames = Mapping[int, str] | Sequence[str]
LabelNames = LabelSet | Sequence[str]
ClassAliases = Mapping[str, str | None]

# Names of the same class in COCO, VOC, Cityscapes and CamVid.
_SYNONYMS = (
    ("airplane", "aeroplane", "plane"),
    ("motorcycle", "motorbike"),
    ("couch", "sofa"),
    ("tv", "tvmonitor", "television"),
    ("person", "pedestrian"),
)
_MAX_LISTED_NAMES = 12


def normalize_class_name(name: str) -> str:
    """Return `name` in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).casefold() or str(name)


def match_class_names(names: Sequence[str], label_names: Sequence[str]) -> list[int | None]:
    """Return the index in `label_names` of each of `names`, or None where it has no match.

    An identical name takes precedence over an equal normalized name, and that over a synonym.

    >>> match_class_names(["traffic light", "person", "truck"], ["Pedestrian", "Traffic_Light"])
    [1, 0, None]
    """
    exact_indices = {name: index for index, name in reversed(list(enumerate(label_names)))}
    indices: dict[str, int | None] = {normalize_class_name(name): index for name, index in exact_indices.items()}
    for group in _SYNONYMS:
        indices = dict.fromkeys(group, next((indices[name] for name in group if name in indices), None)) | indices
    return [exact_indices.get(name, indices.get(normalize_class_name(name))) for name in names]


def match_classes(classes: ClassNames, labels: LabelNames, aliases: ClassAliases | None = None) -> dict[int, int]:
    """Return the label id of each detector class that has one. "background" is not an object, and has none.

    >>> match_classes(["N/A", "person", "truck", "traffic light"], ["Car", "Pedestrian"], {"truck": "Car"})
    {1: 1, 2: 0}
    """
    if isinstance(classes, str):
        raise InputError(
            f"classes= must hold one name per detector class id, but it is the string {classes!r}.", parameter="classes"
        )
    names_by_id = dict(classes.items() if isinstance(classes, Mapping) else enumerate(classes))
    names = list(names_by_id.values())
    normalized_names = list(map(normalize_class_name, names))
    labels = labels if isinstance(labels, LabelSet) else LabelSet(labels)
    overrides: dict[str, int | None] = {"background": None}
    for name, target in (aliases or {}).items():
        if normalize_class_name(name) not in normalized_names:
            raise InputError(f"The detector has no class {name!r}. Its classes are: {format_class_names(names)}.")
        overrides[normalize_class_name(name)] = None if target is None else labels.id_of(target)
    label_ids = map(overrides.get, normalized_names, match_class_names(names, labels.names))
    matches = {
        int(class_id): label for class_id, label in zip(names_by_id, label_ids, strict=True) if label is not None
    }
    if names and not matches:
        raise InputError(
            f"None of the detector's classes ({format_class_names(names)}) is named like a label "
            f"({format_class_names(labels.names)}). Map them with an alias such as truck=Car."
        )
    return matches


def format_class_names(names: Sequence[str]) -> str:
    """Join the first few `names` for an error message."""
    return ", ".join(map(str, names[:_MAX_LISTED_NAMES])) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
