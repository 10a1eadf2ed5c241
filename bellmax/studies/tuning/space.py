"""What a search may try: ranges and choices, by the dotted names of settings."""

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
from bellmax.studies.plan import listed

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?({_NUMBER})(%?)\.\.({_NUMBER})\3")
_FORMS = "LOW..HIGH, log:LOW..HIGH, or choices such as 1,3,5"
# These decide what a score means, so trials that differed in them could not be compared.
_YARDSTICK = ("agent", "preset", "env", "data", "seed", "steps", "episodes", "updates")
_DIGITS = 3


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    whole: bool = False
    share: bool = False  # Whether they are percentages of the run.

    def __str__(self) -> str:
        ends = (f"{end:.12g}{'%' * self.share}" for end in (self.low, self.high))
        return "log:" * self.log + "..".join(ends)

    @property
    def extremes(self) -> list[Any]:
        return [self.value_at(self.low), self.value_at(self.high)]

    def value_at(self, place: float) -> Any:
        """The setting's value at a number in the range, with no more digits than matter."""
        if self.whole:
            return round(place)
        size = max(abs(self.low), abs(self.high))
        digits = _DIGITS + max(0, round(math.log10(size / (self.high - self.low))))
        number = float(min(max(float(f"{place:.{digits}g}"), self.low), self.high))
        return f"{decimal.Decimal(f'{number:.12g}'):f}%" if self.share else number

    def place_of(self, value: Any) -> float | None:
        """The number that a value stands for, or None if it is outside the range."""
        with contextlib.suppress(TypeError, ValueError):
            number = float(str(value).removesuffix("%"))
            if str(value).endswith("%") == self.share and self.low <= number <= self.high:
                return round(number) if self.whole else number
        return None


class Choice(NamedTuple):
    """One of a few values, in the types of JSON. Numbers are in rising order."""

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

    def value_at(self, place: float) -> Any:
        return self.values[int(place)]

    def place_of(self, value: Any) -> float | None:
        return self.values.index(value) if value in self.values else None


Space: TypeAlias = dict[str, Range | Choice]


def parse(wishes: Mapping[str, Any], given: Mapping[str, Any]) -> Space:
    """A user's own space, checked against the settings of a run that is `given` these flags."""
    known = presets.expand(given)
    base = presets.base_config(known)
    known.pop("agent", None)
    fields = {entry.name: entry.field for entry in walk(base, known)}
    space: Space = {}
    for name in sorted(wishes):  # A part comes before its own settings.
        if name in (*_YARDSTICK, *names_with_role("stopping"), "track") or name.startswith("eval_"):
            raise UserError(
                f"--{name} cannot be searched, since the trials' scores would not be comparable. "
                "Use `bellmax sweep` for it."
            )
        field = fields.get(name)
        if field is None and not name.startswith("env."):
            presets.configure({**given, name: 0})  # Says why, unless it stands for other settings.
        try:
            space[name] = _dimension(name, wishes[name], field, given)
        except UserError as error:
            raise UserError(f"In --search.{name}: {error}") from error
        if field and field.family:
            for choice in space[name].extremes:
                fields |= {e.name: e.field for e in walk(base, known | {name: choice})}
    return space


def _dimension(
    name: str, wish: Any, field: FieldInfo | None, given: Mapping[str, Any]
) -> Range | Choice:
    if isinstance(wish, tuple) and len(wish) == 2:
        raise UserError('A pair is ambiguous. Give a range as "LOW..HIGH", or choices as a list.')
    if not isinstance(wish, Iterable):
        raise UserError(f"Give {_FORMS}, not {wish!r}.")
    if isinstance(wish, str) and ".." in wish:
        found = _range(wish, whole=_is_whole(name, field, given))
        for end in found.extremes:
            _checked(name, end, field, given)
        return found
    values = [_checked(name, value, field, given) for value in listed(wish)]
    if len(values) < 2 or len(set(map(repr, values))) < len(values):
        raise UserError(f"Give {_FORMS}, with no value twice. --{name}=VALUE fixes the setting.")
    return Choice(sorted(values) if Choice(values).is_ordered else values)


def _range(text: str, *, whole: bool) -> Range:
    match = _RANGE.fullmatch("".join(text.split()))
    if not match or "..." in text:  # 0...1 would end at 0.1.
        raise UserError(f"Give {_FORMS}, not {text!r}.")
    log, share = bool(match[1]), bool(match[3])
    low, high = float(match[2]), float(match[4])
    if not math.isfinite(high - low) or low >= high or (log and low <= 0):
        raise UserError(f"{text} must rise{' from above 0' * log}.")
    if whole and not share and not (low.is_integer() and high.is_integer()):
        raise UserError(f"The setting takes whole numbers, so {text} must have whole ends.")
    return Range(low, high, log, whole and not share, share)


def _is_whole(name: str, field: FieldInfo | None, given: Mapping[str, Any]) -> bool:
    if field:
        return int in members(field.kind) and float not in members(field.kind)
    return type(presets.env_arguments(given).get(name.removeprefix("env."))) is int


def _checked(name: str, value: Any, field: FieldInfo | None, given: Mapping[str, Any]) -> Any:
    """A value as the setting takes it, in the types of JSON."""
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
