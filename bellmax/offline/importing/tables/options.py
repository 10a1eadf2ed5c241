"""What a user says about a table, and finding the columns that they mean."""

import collections
import fnmatch
import functools
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from bellmax.errors import UserError, some, suggest
from bellmax.offline.importing.readers.base import FileOptions, lacks_names, natural_key
from bellmax.offline.importing.tables import formulas
from bellmax.settings import Settings, setting
from bellmax.spaces.columns import plain_name

_SINGLE = ("reward", "terminated", "truncated", "propensity", "time")
_SEVERAL = ("action", "episode", "step", "cluster", "proposed", "mask")


class RowOptions(Settings):
    """What becomes of the rows of a table or of arrays that are no plain steps.

    Each field is also a flag of `bellmax data import`. Where one is None, such rows are refused.
    """

    last_row: Literal["step", "state"] | None = setting(
        None,
        "What an unfinished episode's last row is, if the next observation is unknown: a step that "
        "leaves the state as it was, or only a state to bootstrap from.",
    )
    missing_reward: Literal["zero", "drop"] | None = setting(None, "What an empty reward means.")
    missing_action: Literal["drop", "keep"] | None = setting(
        None, "What becomes of a row without an action; keep makes it the action 'none'."
    )
    reward_for: Literal["this", "previous"] | None = setting(
        None, "Whether a reward is for the action of its own row or of the row before."
    )
    gaps: Literal["split"] | None = setting(
        None, "Splits an episode where a next observation differs from the next row's observation."
    )
    check_propensities: bool = setting(True, "Refuses propensities that the actions contradict.")


class TableOptions(FileOptions):
    """How a table is read. Each field is also a flag of `bellmax data import`."""

    obs: str | list | None = setting(
        None, "The observation's columns, such as 'age,f_*', or '*,-sold' for all but one."
    )
    action: str | list | None = setting(None, "The column or columns of the actions.")
    reward: str | None = setting(
        None, "The rewards: a column, or arithmetic such as 'revenue - cost'."
    )
    episode: str | list | None = setting(
        None, "The column or columns of the episode's id; none makes each row an episode."
    )
    step: str | list | None = setting(None, "Numbers or times that order an episode's rows.")
    time: str | None = setting(None, "The column of each row's date or time.")
    cluster: str | list | None = setting(
        None, "The column of the unit that was randomised, such as a school, shop or customer."
    )
    terminated: str | None = setting(None, "Flags the rows after which nothing follows.")
    truncated: str | None = setting(None, "Flags the rows after which the log was cut off.")
    propensity: str | float | None = setting(
        None, "The probability of the logged action: a column, or a constant such as 0.25 or 1/3."
    )
    categorical: str | list | None = setting(None, "Columns whose numbers are labels.")
    next_obs: str | list | None = setting(None, "The next observation's columns, as in --obs.")
    missing_id: Literal["drop"] | None = setting(
        None, "Drops the rows without an episode, step, time or cluster; none refuses them."
    )
    duplicates: Literal["drop"] | None = setting(
        None, "Drops the rows that are exact copies of an episode's step; none refuses them."
    )
    date_format: str | None = setting(
        None, "How dates are written, in strptime's codes, such as %d/%m/%Y; none finds it."
    )
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark; none finds it.")
    mask: str | list | None = setting(
        None, "The allowed actions: a column of lists such as call|email, or a flag for each."
    )
    proposed: str | list | None = setting(None, "Other actions, for `ope` to judge.")

    def key_names(self) -> frozenset[str]:
        """The names by which the header is told from the rows around it."""
        names: list[str] = []
        for given in (self.action, self.reward, self.episode):
            # A name may itself hold a comma.
            names += [given, *given.split(",")] if isinstance(given, str) else given or []
        names += re.split(r"[-+*/()`]", self.reward or "")
        return frozenset(map(plain_name, names)) - {""}


class Roles(NamedTuple):
    """Positions in the header.

    Attributes:
      given: the columns of each flag that was given, other than the next three.
      swept: those of `obs` that only a pattern took in.
      formulas: the arithmetic of each flag that was given some in place of a column.
    """

    given: dict[str, list[int]]
    obs: list[int]
    next_obs: list[int]
    categorical: list[int]
    swept: list[int]
    formulas: dict[str, formulas.Formula]

    @property
    def used(self) -> list[int]:
        given = (place for places in self.given.values() for place in places)
        return sorted({*given, *self.obs, *self.next_obs})


def find_roles(header: Sequence[str], options: TableOptions) -> Roles:
    """Finds the columns of each flag, and refuses flags that do not fit together."""
    for flag in ("obs", "action", "reward"):
        if not getattr(options, flag):
            raise UserError(f"A table needs --{flag}. {_listing(header)}")
    columns, given, arithmetic = Header(header), {}, {}
    taken: set[int] = set()
    for flag in ("action", *_SINGLE, *_SEVERAL[1:]):
        if (wanted := getattr(options, flag)) is None:
            continue
        find = functools.partial(columns.find, flag)
        if flag in _SEVERAL:
            given[flag] = columns.match(flag, wanted, taken)
        elif flag in ("reward", "propensity") and plain_name(wanted) not in columns.positions:
            arithmetic[flag] = formulas.parse(str(wanted), columns.names, find)
            given[flag] = list(arithmetic[flag].variables.values())
        else:
            given[flag] = [find(str(wanted))]
        # Of a reward such as `after - before`, one column may well be a feature.
        if flag in _SEVERAL or len(given[flag]) == 1:
            taken |= set(given[flag])
    next_obs = columns.match("next_obs", options.next_obs, taken)
    obs = columns.match("obs", options.obs, taken | set(next_obs))
    categorical = columns.match("categorical", options.categorical)
    for flag in ("action", "reward", "terminated"):
        if set(given.get(flag, ())) & set(obs) & taken:
            raise UserError(
                f"--obs holds the {flag} column, which a policy cannot know yet. Leave it out."
            )
    if stray := set(categorical) - {*obs, *next_obs, *given["action"]}:
        raise UserError(f"--categorical names {header[min(stray)]!r}. Add that column to --obs.")
    if next_obs and len(next_obs) != len(obs):
        raise UserError(
            f"--next_obs has {len(next_obs)} column(s) and --obs has {len(obs)}. Give one for each."
        )
    named = set(columns.items(options.obs))
    swept = [index for index in obs if columns.names[index] not in named]
    return Roles(given, obs, next_obs, categorical, swept, arithmetic)


class Header:
    """Finds columns by name or by pattern, whatever their case and stray spaces."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells, self.names = cells, [plain_name(cell) for cell in cells]
        self.positions: dict[str, list[int]] = collections.defaultdict(list)
        for index, name in enumerate(self.names):
            self.positions[name].append(index)

    def match(
        self, flag: str, wanted: str | Sequence[str] | None, taken: Collection[int] = ()
    ) -> list[int]:
        """Names stay in their order. A pattern gives its free columns sorted, with f2 before f10.

        A name or a pattern that starts with a minus takes its columns out again.
        """
        free = [name for index, name in enumerate(self.names) if name and index not in taken]
        found, unwanted = [], set()
        for item in self.items(wanted):
            if item in self.positions:
                found.append(item)
            elif item.startswith("-"):
                name = item[1:]
                matches = [name] if name in self.positions else fnmatch.filter(self.names, name)
                unwanted.update(matches or [self.names[self.find(flag, name)]])
            else:
                found += sorted(fnmatch.filter(free, item), key=natural_key) or [item]
        indices = [self.find(flag, name) for name in found if name not in unwanted]
        if wanted is not None and not indices and flag in ("obs", *_SEVERAL):
            raise UserError(f"--{flag} leaves no column. {_listing(self._cells)}")
        return list(dict.fromkeys(indices))

    def items(self, wanted: str | Sequence[str] | None) -> list[str]:
        """Splits a flag's text at its commas, unless the whole text is one column's name."""
        if isinstance(wanted, str):
            wanted = [wanted] if plain_name(wanted) in self.positions else wanted.split(",")
        return list(filter(None, map(plain_name, wanted or ())))

    def find(self, flag: str, wanted: str) -> int:
        """Gives the position of the one column with this name."""
        found = self.positions.get(plain_name(wanted), [])
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(
                f"{len(found)} columns are named {wanted!r}. Rename all but the --{flag} one."
            )
        named = [cell.strip() for cell in self._cells if cell.strip()]
        hint = suggest(plain_name(wanted), named) or _listing(self._cells)
        if lacks_names(named):
            hint = _listing(self._cells)
        if len(named) == 1:
            hint = f"The header is one cell, {named[0][:60]!r}. Give its --separator."
        raise UserError(f"There is no column {wanted!r} for --{flag}. {hint}")


def _listing(header: Sequence[str]) -> str:
    listing = f"The columns are {some([repr(name.strip()[:40]) for name in header], 12)}."
    if lacks_names(header):
        listing += " If the file has no header, add --headerless: they are then c1, c2 and so on."
    return listing
