"""Setting declarations, from which flags, validation and the stored form are derived."""

import dataclasses
import functools
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from dclmdb_ext.runtime.errors import InputError


def setting(
    default: Any,
    help: str = "",
    *,
    choices: Sequence[str] = (),
    least: float | None = None,
    most: float | None = None,
) -> Any:
    """Declares a field of a settings class. The field is both a keyword and a flag.

    Args:
        default: The default value. None means that the value is resolved later, from the data.
        help: The flag's help text.
        choices: For a string, the allowed values. For a number, strings that are also allowed.
        least: The inclusive lower bound.
        most: The inclusive upper bound.

    Returns:
        A dataclass field.
    """
    metadata = {"help": help, "choices": tuple(choices), "least": least, "most": most}
    return dataclasses.field(default=default, metadata=metadata)


class SettingField(NamedTuple):
    """The declaration of one setting. See `setting` for the fields."""

    name: str
    value_type: type
    default: Any
    help: str = ""
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None

    def validate(self, value: object) -> object:
        """Returns `value` as the declared type, or raises InputError."""
        if self._is_trivially_valid(value):
            return value
        from pydantic import ValidationError

        validator = _build_validator(self.value_type, self.choices, self.least, self.most)
        try:
            return validator(_convert_to_builtin(value))
        except ValidationError as error:
            requirement = {
                "literal_error": f"one of {', '.join(self.choices)}",
                "finite_number": "finite",
                "greater_than_equal": f"at least {self.least}",
                "less_than_equal": f"at most {self.most}",
            }.get(
                error.errors()[0]["type"],
                " or ".join([f"of type {self.value_type.__name__}", *map(repr, self.choices)]),
            )
            raise InputError(f"`{self.name}` must be {requirement}, got {value!r}") from None

    def _is_trivially_valid(self, value: object) -> bool:
        """Returns whether `value` is valid without importing pydantic, which slows startup."""
        if value is None:
            return self.default is None
        if type(value) is str and self.choices:
            return value in self.choices
        return type(value) is self.value_type and (
            self.value_type in (str, bool) or value == self.default
        )


@functools.cache
def _build_validator(
    value_type: type, choices: tuple[str, ...], minimum: float | None, maximum: float | None
) -> Callable[[object], object]:
    from pydantic import ConfigDict, Field, FiniteFloat, TypeAdapter

    annotation: Any = FiniteFloat if value_type is float else value_type
    annotation = Annotated[annotation, Field(ge=minimum, le=maximum)]
    if choices:
        annotation = Literal[choices] if value_type is str else annotation | Literal[choices]
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    return TypeAdapter(annotation, config=config).validate_python


def _convert_to_builtin(value: object) -> object:
    """Converts NumPy scalars and other mappings, which pydantic's strict mode would reject."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return dict(value) if isinstance(value, Mapping) else value


def _get_value_type(annotation: Any) -> type:
    """Returns a union's first member, without type arguments: dict for `dict[str, int] | None`."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class SettingGroup:
    """Base of settings classes. A subclass is a frozen dataclass that validates its fields."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, field in self.get_fields().items():
            object.__setattr__(self, name, field.validate(getattr(self, name)))

    @classmethod
    @functools.cache
    def get_fields(cls) -> dict[str, SettingField]:
        """Returns each setting's declaration, by name."""
        annotations = typing.get_type_hints(cls)
        return {
            field.name: SettingField(
                field.name,
                _get_value_type(annotations[field.name]),
                field.default,
                **field.metadata,
            )
            for field in dataclasses.fields(cls)  # type: ignore[arg-type]
        }

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds the group from the entries of `values` that it declares, ignoring the others."""
        return cls(**{name: values[name] for name in cls.get_fields() if name in values})

    def to_dict(self) -> dict[str, Any]:
        """Returns each setting's value, by name."""
        return {name: getattr(self, name) for name in self.get_fields()}

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with the given settings replaced."""
        return type(self)(**self.to_dict() | changes)


@functools.cache
def merge_groups(*groups: type) -> type[Any]:
    """Returns a subclass of all `groups`. If two declare the same name, the first one is used."""
    distinct = dict.fromkeys(groups)
    leaves = [a for a in distinct if not any(a is not b and issubclass(b, a) for b in distinct)]
    return type("Settings", tuple(leaves), {})
