"""Frozen settings classes that pydantic validates, with its errors reworded as `InputError`."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Self, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from crispseg.utils.errors import InputError


def _convert_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


PositiveFloat = Annotated[float, Field(ge=1e-6, le=1e9)]
BoundedFloat = Annotated[float, Field(ge=-1e6, le=1e6)]
Sigmas = Annotated[
    PositiveFloat | Annotated[tuple[PositiveFloat, ...], Field(min_length=1)], BeforeValidator(_convert_to_list)
]
FloatVector = Annotated[tuple[BoundedFloat, ...], BeforeValidator(_convert_to_list)]
Matrix = Annotated[tuple[FloatVector, ...], BeforeValidator(_convert_to_list)]


class Replaceable:
    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass_transform(frozen_default=True)
def define_settings[T](cls: type[T]) -> type[T]:
    """Create a frozen dataclass whose constructor validates its arguments and raises `InputError`."""
    # With `defer_build`, the deferred build would restore pydantic's own constructor.
    validated_class: Any = dataclass(cls, frozen=True, config=ConfigDict(allow_inf_nan=False, extra="forbid"))
    original_init: Callable[..., None] = validated_class.__init__

    @wraps(original_init)
    def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            original_init(self, *args, **kwargs)
        except ValidationError as error:
            raise InputError(_format_validation_error(error, cls)) from None

    validated_class.__init__ = initialize
    return validated_class


def _format_validation_error(error: ValidationError, cls: Any) -> str:
    fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
    names = [field.name for field in fields]
    detail = error.errors()[0]
    if not detail["loc"]:
        return str(detail.get("ctx", {}).get("error", detail["msg"]))
    location = detail["loc"][0]
    name = names[location] if isinstance(location, int) and location < len(names) else location
    if detail["type"] == "unexpected_positional_argument":
        keyword_names = ", ".join(field.name for field in fields if field.kw_only is True)
        hint = f" Pass {keyword_names} by name." if keyword_names else ""
        return f"{cls.__name__} got too many values. Its settings are {', '.join(names)}.{hint}"
    if detail["type"].startswith("unexpected"):
        return f"{cls.__name__} has no setting {name!r}. Its settings are {', '.join(names)}."
    if detail["type"] == "missing":
        return f"{cls.__name__} needs a value for {name}."
    field_errors = [other for other in error.errors() if other["loc"][:1] == (location,)]
    detail = max(field_errors, key=lambda other: len(other["loc"]))
    return f"{cls.__name__}'s {name} cannot be {detail['input']!r:.80}. {detail['msg']}."
