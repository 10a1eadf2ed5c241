"""The base classes of all settings."""

import dataclasses
import functools
import inspect
import operator
import reprlib
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from bellmax.errors import UserError, suggest
from bellmax.settings import values

T = TypeVar("T")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200

# The limits of whole numbers. Within them, what does not fit in memory is refused by its size.
MOST_STEPS = 2_000_000_000  # Agents count steps in 32 bits.
MOST_ROWS = 1_000_000  # Of a layer's units, or of the batches or steps that one call takes.
MOST_COPIES = 65_536  # Of processes, or of a head's atoms, quantiles, levels and cosines.

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


class SettingError(UserError):
    """A bad value. `name` grows into the full flag on the way up the tree."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"--{name} {problem}".strip())
        self.name, self.problem = name, problem


def setting(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> T:
    """Declares a field of a `Settings` class, which is then also a flag.

    Args:
      default: its value unless another is given.
      help: what `--help` says of it.
      at_least: the lowest value allowed. Bounds apply to each item of a list.
      above: a value that it must exceed.
      at_most: the highest value allowed.
      below: a value that it must stay under.

    Returns:
      A dataclass field, to assign to an annotated name.
    """
    limits = zip(_BOUNDS, (at_least, above, at_most, below), strict=True)
    metadata = {"help": help} | {name: limit for name, limit in limits if limit is not None}
    if isinstance(default, dict):
        return typing.cast(T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


class FieldInfo(NamedTuple):
    """What a class says about one of its fields."""

    kind: Any
    default: Any
    metadata: Mapping[str, Any]
    owner: type  # The class that introduced the field.

    @property
    def family(self) -> "type[Part] | None":
        """The kind of part that this field selects, if it is a selector."""
        for option in values.members(self.kind):
            if isinstance(option, type) and issubclass(option, Part):
                return option
        return None

    @property
    def optional(self) -> bool:
        return type(None) in values.members(self.kind)

    @property
    def words(self) -> tuple[str, ...]:
        """The values of a field that takes one of a few words."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is typing.Literal else ()

    def convert(self, name: str, value: Any) -> Any:
        """`value` in this field's type and within its bounds."""
        if family := self.family:
            choice = self.select(name, family, value)
            if not isinstance(choice, type):
                return choice
            for own_name, own in fields(choice).items():
                if own.default is dataclasses.MISSING:
                    raise SettingError(f"{name}.{own_name}", "has no default: give it a value.")
            return choice()
        try:
            parsed = values.parse(value, self.kind)
        except ValueError as expected:
            raise SettingError(name, f"must be {expected}, not {_SHORT.repr(value)}.") from None
        bounds = {key: limit for key, limit in self.metadata.items() if key in _BOUNDS}
        for item in parsed if isinstance(parsed, tuple) else (parsed,):
            if isinstance(item, int | float) and not all(
                _BOUNDS[key](item, limit) for key, limit in bounds.items()
            ):
                allowed = " and ".join(f"{k.replace('_', ' ')} {v:,}" for k, v in bounds.items())
                shown = f"{item:g}" if abs(item) > 1e15 else item
                raise SettingError(name, f"must be {allowed}, not {shown}.")
        return parsed

    def select(self, name: str, family: "type[Part]", value: Any) -> Any:
        """The part, or class of part, that `value` stands for."""
        if self.optional and value in (None, "none", "None"):
            return None
        if value is None or isinstance(value, str):
            text = str(value).strip()
            if text.lower() in family.choices:
                return family.choices[text.lower()]
            if ":" not in text:
                hint = suggest(text, [*family.choices, *["none"] * self.optional])
                if text.startswith("--"):
                    raise SettingError(name, f"needs a value, as in --{name}=NAME. {hint}")
                if text.isdigit():
                    hint += f" Its numbers are the settings below it, --{name}.NAME."
                if "." in text or not family.choices:
                    hint = "Name one of your own as module:Name, with a colon."
                raise SettingError(name, f"has no choice {text!r}. {hint}")
            value = _DEFINED.get(text) or values.Ref(text).get()
        cls = value if isinstance(value, type) else type(value)
        if issubclass(cls, family):
            if inspect.isabstract(cls):
                missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
                raise SettingError(name, f"cannot be {cls.__name__} until it defines {missing}.")
            return value
        if (adopted := family.adopt(value)) is None:
            also = getattr(family, "_also_takes", "")
            raise SettingError(
                name, f"takes a name or a subclass of {family.__name__}{also}, not {value!r}."
            )
        return adopted


def fields(cls: type) -> dict[str, FieldInfo]:
    """A class's fields. One that only changes a default keeps its parent's help and bounds."""
    return _fields(cls)


@functools.cache
def _fields(cls: type) -> dict[str, FieldInfo]:
    kinds = typing.get_type_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        declared = []
        for base in cls.__mro__:
            if inherited := vars(base).get("__dataclass_fields__", {}).get(field.name):
                if inherited not in dataclasses.fields(base):
                    break  # A ClassVar has dropped it, so any earlier one is another field.
                declared.append((base, inherited))
        metadata: Mapping[str, Any] = next((f.metadata for _, f in declared if f.metadata), {})
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        found[field.name] = FieldInfo(kinds[field.name], default, metadata, declared[-1][0])
    return found


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """The base class of all settings.

    Every subclass is a frozen, keyword-only dataclass. It converts each value to its field's type,
    from text too, checks the bounds that `setting` declares, and then calls `check`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        # The methods below do the freezing, so that a user's own @dataclass does no harm.
        del cls.__setattr__, cls.__delattr__

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"Settings are frozen: copy them to change {name}.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __post_init__(self) -> None:
        for name, field in fields(type(self)).items():
            object.__setattr__(self, name, field.convert(name, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raises UserError for a combination of values that makes no sense."""

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        """The settings, by dotted name, that have no effect, each with a sentence on why.

        `chosen` holds the class of each part, and the other fields' values as they were given.
        """
        return {}


# Every part by `module:Name`, so that those of a notebook or a function are found again too.
_DEFINED: dict[str, type] = {}


class Part(Settings):
    """Settings that are one choice among several.

    A direct subclass is a family, such as the backups. Its own subclasses are the choices:
    built-in ones give a `name`, and any other is selected as `module:Name`.
    """

    choices: ClassVar[dict[str, type]]
    choice_name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if Part in cls.__bases__:
            cls.choices = {}
        cls.choice_name = name or values.Ref.to(cls).name
        (cls.choices if name else _DEFINED)[cls.choice_name] = cls

    @classmethod
    def adopt(cls, value: Any) -> "Part | type[Part] | None":
        """Wraps a foreign object as a part, or a class of them, where the family allows that."""
        return None
