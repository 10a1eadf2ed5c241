"""Search spaces: a range or a list of choices for each hyperparameter."""

import contextlib
import decimal
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from bellmax import presets
from bellmax.config import names_with_role
from bellmax.errors import UserError
from bellmax.settings.base import FieldInfo, Part
from bellmax.settings.tree import walk
from bellmax.settings.values import members, to_json, to_text
from bellmax.studies.arguments import listed

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})(%?)\.\.({_NUMBER})\3")
_FORMS = "LOW..HIGH, log:LOW..HIGH, or choices such as 1,3,5"
# Trials that differed in these settings would have scores that cannot be compared.
_NOT_SEARCHABLE = ["agent", "preset", "env", "data", "seed"]
_NOT_SEARCHABLE += names_with_role("budget", "stopping", "reporting")
_DIGITS = 3


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    percent: bool = False  # Whether the numbers are percentages of the run's steps.

    def __str__(self) -> str:
        scale, unit = "log:" if self.log else "", "%" if self.percent else ""
        return f"{scale}{self.low:.12g}{unit}..{self.high:.12g}{unit}"

    @property
    def extremes(self) -> list[Any]:
        return [self.decode(self.low), self.decode(self.high)]

    def decode(self, number: float) -> Any:
        """Turns a number in the range into a setting's value, rounded to the digits that matter."""
        if self.integer:
            return round(number)
        size = max(abs(self.low), abs(self.high))
        digits = _DIGITS + max(0, round(math.log10(size / (self.high - self.low))))
        number = float(min(max(float(f"{number:.{digits}g}"), self.low), self.high))
        return f"{decimal.Decimal(f'{number:.12g}'):f}%" if self.percent else number

    def encode(self, value: Any) -> float | None:
        """Turns a setting's value into a number, or None if the value is outside the range."""
        with contextlib.suppress(TypeError, ValueError):
            number = float(str(value).removesuffix("%"))
            if str(value).endswith("%") == self.percent and self.low <= number <= self.high:
                return round(number) if self.integer else number
        return None


class Choice(NamedTuple):
    """A few JSON values, which are encoded by their index. Numbers are in ascending order."""

    values: list[Any]

    def __str__(self) -> str:
        texts = [to_text(value) for value in self.values]
        return (";" if any("," in text for text in texts) else ",").join(texts)

    @property
    def extremes(self) -> list[Any]:
        return self.values

    @property
    def is_ordered(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    def decode(self, number: float) -> Any:
        return self.values[int(number)]

    def encode(self, value: Any) -> float | None:
        return self.values.index(value) if value in self.values else None


Space: TypeAlias = dict[str, Range | Choice]


def parse_space(search: Mapping[str, Any], given: Mapping[str, Any]) -> Space:
    """Parses the user's search space, and checks it against a run with the `given` flags."""
    known = presets.expand(given)
    base = presets.base_config(known)
    known.pop("agent", None)
    fields = {entry.name: entry.field for entry in walk(base, known)}
    space: Space = {}
    for name in sorted(search):  # Sorting puts each part before its own settings.
        if name in _NOT_SEARCHABLE or name.startswith("eval_"):
            raise UserError(
                f"--{name} cannot be searched, since the trials' scores would not be comparable. "
                "Use `bellmax sweep` for it."
            )
        field = fields.get(name)
        if field is None and not name.startswith("env."):
            presets.configure({**given, name: 0})  # Raises, except for a shortcut like `epsilon`.
        try:
            space[name] = _parse_dimension(name, search[name], field, given)
        except UserError as error:
            raise UserError(f"In --search.{name}: {error}") from error
        if field and field.family:
            for choice in space[name].extremes:
                fields |= {e.name: e.field for e in walk(base, known | {name: choice})}
    return space


def _parse_dimension(
    name: str, spec: Any, field: FieldInfo | None, given: Mapping[str, Any]
) -> Range | Choice:
    if isinstance(spec, tuple) and len(spec) == 2:
        raise UserError('A pair is ambiguous. Give a range as "LOW..HIGH", or choices as a list.')
    if not isinstance(spec, Iterable):
        raise UserError(f"Give {_FORMS}, not {spec!r}.")
    if isinstance(spec, str) and ".." in spec:
        found = _parse_range(spec, integer=_takes_integers(name, field, given))
        for end in found.extremes:
            _checked(name, end, field, given)
        return found
    values = [_checked(name, value, field, given) for value in listed(spec)]
    if len(values) < 2 or len(set(map(repr, values))) < len(values):
        raise UserError(f"Give {_FORMS}, with no value twice. --{name}=VALUE fixes the setting.")
    return Choice(sorted(values) if Choice(values).is_ordered else values)


def _parse_range(text: str, *, integer: bool) -> Range:
    match = _RANGE.fullmatch("".join(text.split()))
    if not match or "..." in text:  # 0...1 would be read as 0 to 0.1.
        raise UserError(f"Give {_FORMS}, not {text!r}.")
    log, percent = bool(match[1]), bool(match[3])
    low, high = float(match[2]), float(match[4])
    if not math.isfinite(high - low) or low >= high:
        raise UserError(f"In {text}, LOW must be below HIGH.")
    if log and low <= 0:
        raise UserError(f"In {text}, LOW must be above 0, since the scale is logarithmic.")
    if integer and not percent and not (low.is_integer() and high.is_integer()):
        raise UserError(f"The setting takes integers, so both ends of {text} must be integers.")
    return Range(low, high, log, integer and not percent, percent)


def _takes_integers(name: str, field: FieldInfo | None, given: Mapping[str, Any]) -> bool:
    if field:
        return int in members(field.kind) and float not in members(field.kind)
    return type(presets.env_arguments(given).get(name.removeprefix("env."))) is int


def _checked(name: str, value: Any, field: FieldInfo | None, given: Mapping[str, Any]) -> Any:
    """Checks a value for a setting, and converts it to a JSON value."""
    if field is None:  # An argument of the environment, or `epsilon`.
        config = presets.configure({**given, name: value})
        if name.startswith("env."):
            return to_json(config.env_args)[name.removeprefix("env.")]
        return float(value)
    if not field.family:
        return to_json(field.convert(name, value))
    if isinstance(value, Part):
        raise UserError("Give each part by its name, and its settings as flags of their own.")
    part = field.select(name, field.family, value)
    return part and part.choice_name
