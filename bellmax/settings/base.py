"""The base classes of all settings, and `setting`, which declares one."""

import dataclasses
import functools
import inspect
import operator
import reprlib
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar, dataclass_transform

from bellmax.errors import UserError, suggest
from bellmax.settings import values
from bellmax.settings.references import Ref

T = TypeVar("T")

Role: TypeAlias = Literal[
    "hyperparameter", "network", "objective", "task", "budget", "stopping", "reporting", "hardware"
]
Need: TypeAlias = Literal["online", "offline", "replay", "host"]

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_INHERITED = ("role", "after_training")  # From a base class's field, or from the enclosing part.

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


class SettingError(UserError):
    """A setting has a bad value. Each enclosing part adds its prefix to `name`."""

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
    role: Role | None = None,
    formerly: Any = dataclasses.MISSING,
    after_training: bool | None = None,
    identifies_run: bool = False,
    needs: tuple[Need, ...] = (),
    reward_power: int | None = None,
) -> T:
    """Declares a field of a `Settings` class, which also makes it a flag.

    The `role` decides what happens to the setting when a run resumes, and whether `start_from`
    copies it from the source run. A part's settings have the part's role unless they declare one.

    | Role | When a run resumes | `start_from` copies it |
    |---|---|---|
    | `hyperparameter`, the default | Fixed | No |
    | `network`: the weights depend on it | Fixed | Yes |
    | `objective`: what the agent optimizes | Fixed | If the agent is the same |
    | `task`: the environment | Fixed | Unless `env` is given |
    | `budget` | May grow | No |
    | `stopping`, `reporting`, `hardware` | May change | No |

    Args:
      default: the value that is used unless another is given.
      help: the text that `--help` shows.
      at_least: the lowest value allowed. Bounds apply to each item of a list.
      above: the value must be greater than this.
      at_most: the highest value allowed.
      below: the value must be less than this.
      role: what the setting is for, from the table above.
      formerly: the value to assume for a run that was saved before the setting existed, as
        `flatten` would list it. It is `default` unless given.
      after_training: whether it may be changed when a trained policy is evaluated.
      identifies_run: whether a resumed run must be given it again, as it must its `seed`. Other
        settings that are left out keep their saved values.
      needs: the kinds of run in which a field of `Config` applies.
      reward_power: its unit, as a power of the reward's: 1 for a temperature, and -1 for its
        inverse. If the user gives the value, the part gets it in the network's unit, as an array.

    Returns:
      A dataclass field, to assign to an annotated name.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    optional: dict[str, Any] = {**bounds, "role": role, "after_training": after_training}
    optional["reward_power"] = reward_power
    metadata = {name: value for name, value in optional.items() if value is not None}
    metadata |= {"help": help, "identifies_run": identifies_run, "needs": needs}
    metadata["formerly"] = default if formerly is dataclasses.MISSING else formerly
    if isinstance(default, dict):
        return typing.cast(T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


class FieldInfo(NamedTuple):
    """A field's type and default, the arguments of its `setting` call, and the declaring class."""

    kind: Any
    default: Any
    metadata: Mapping[str, Any]
    owner: type

    @property
    def family(self) -> "type[Part] | None":
        """The family of parts that this field selects from, or None for a plain value."""
        for option in values.members(self.kind):
            if isinstance(option, type) and issubclass(option, Part):
                return option
        return None

    @property
    def optional(self) -> bool:
        """Whether the field accepts None."""
        return type(None) in values.members(self.kind)

    @property
    def words(self) -> tuple[str, ...]:
        """The allowed values of a `Literal` field."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is typing.Literal else ()

    @property
    def role(self) -> Role:
        """What the setting is for. `setting` lists the roles."""
        return self.metadata.get("role", "hyperparameter")

    @property
    def may_change_on_resume(self) -> bool:
        """Whether a resumed run accepts any new value."""
        return self.role in ("stopping", "reporting", "hardware")

    @property
    def formerly(self) -> Any:
        """The value, as JSON, that a saved run had if its record lacks this setting."""
        value = self.metadata.get("formerly", self.default)
        return value.choice_name if isinstance(value, Part) else values.to_json(value)

    def inherit(self, parent: Mapping[str, Any]) -> "FieldInfo":
        """Returns a copy that takes its role from the metadata `parent`, unless it has its own."""
        inherited = {key: parent[key] for key in _INHERITED if key in parent}
        return self._replace(metadata={**inherited, **self.metadata}) if inherited else self

    def convert(self, name: str, value: Any) -> Any:
        """Converts `value` to this field's type, and checks its bounds."""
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
        """Returns the part, or the class of part, that `value` names. `none` gives None."""
        if self.optional and value in (None, "none", "None"):
            return None
        if value is None or isinstance(value, str):
            text = str(value).strip()
            if text.lower() in family.choices:
                return family.choices[text.lower()]
            if ":" not in text:
                raise SettingError(name, self._explain_unknown_choice(name, family, text))
            value = _DEFINED.get(text) or Ref(text).get()
        cls = value if isinstance(value, type) else type(value)
        if issubclass(cls, family):
            if inspect.isabstract(cls):
                missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
                raise SettingError(name, f"cannot be {cls.__name__} until it defines {missing}.")
            return value
        if (adopted := family.adopt(value)) is None:
            accepted = f"a name or a subclass of {family.__name__}{family._also_takes}"
            raise SettingError(name, f"takes {accepted}, not {value!r}.")
        return adopted

    def _explain_unknown_choice(self, name: str, family: "type[Part]", text: str) -> str:
        hint = suggest(text, [*family.choices, "none"] if self.optional else family.choices)
        if text.startswith("--"):
            return f"needs a value, as in --{name}=NAME. {hint}"
        if text.isdigit():
            hint += f" Give a number to one of its settings, as --{name}.NAME."
        if "." in text or not family.choices:
            hint = "Name one of your own as module:Name, with a colon."
        return f"has no choice {text!r}. {hint}"


def fields(cls: type) -> dict[str, FieldInfo]:
    """Returns a class's fields. A subclass that only changes a default keeps the declaration."""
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
                    break  # A ClassVar removed the field here, so any earlier one is unrelated.
                declared.append((base, inherited))
        metadata: Mapping[str, Any] = next((f.metadata for _, f in declared if f.metadata), {})
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        owner, original = declared[-1]
        info = FieldInfo(kinds[field.name], default, metadata, owner)
        found[field.name] = info.inherit(original.metadata)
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
        """Raises UserError if the combination of values makes no sense."""

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        """Returns the settings that have no effect, by dotted name, each with the reason.

        `chosen` holds the class of each part, and the other fields' values as they were given.
        """
        return {}


# Parts without a short name, by `module:Name`. This finds those from a notebook or a function too.
_DEFINED: dict[str, type["Part"]] = {}


class Part(Settings):
    """Settings that are one choice among several.

    A direct subclass is a family, such as the backups. Its own subclasses are the choices:
    built-in ones give a `name`, and any other is selected as `module:Name`.
    """

    choices: ClassVar[dict[str, type]]
    choice_name: ClassVar[str]
    _also_takes: ClassVar[str] = ""  # What `adopt` accepts, for error messages.

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if Part in cls.__bases__:
            cls.choices = {}
        cls.choice_name = name or Ref.to(cls).name
        (cls.choices if name else _DEFINED)[cls.choice_name] = cls

    @classmethod
    def adopt(cls, value: Any) -> "Part | type[Part] | None":
        """Wraps another library's object or class as a part, if the family allows that."""
        return None


def known_part(family: type[Part], name: str) -> type[Part]:
    """Looks up a part without importing anything. An unknown part gives the family's base class."""
    return family.choices.get(name) or _DEFINED.get(name) or family
