"""What a user says about a table, and finding the columns that they mean."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from bellmax.columns import plain_name
from bellmax.errors import UserError, some, suggest
from bellmax.settings import Settings, setting

_SINGLE = ("action", "reward", "episode", "step", "terminated", "truncated", "propensity")


class TableOptions(Settings):
    """How a table is read. Each field is also a flag of `bellmax data import`."""

    obs: str | list | None = setting(None, "The observation's columns, such as 'age,f_*'.")
    action: str | None = setting(None, "The column of actions: numbers or labels.")
    reward: str | None = setting(None, "The column of the rewards that followed them.")
    episode: str | None = setting(None, "The episode's id; none makes each row an episode.")
    step: str | None = setting(None, "Numbers or times that order an episode's rows.")
    terminated: str | None = setting(None, "Flags the rows after which nothing follows.")
    truncated: str | None = setting(None, "Flags the rows after which the log was cut off.")
    propensity: str | None = setting(None, "The chance that the logged action had.")
    categorical: str | list | None = setting(None, "Columns whose numbers are labels.")
    next_obs: str | list | None = setting(None, "The next observation's columns, as in --obs.")
    missing_reward: Literal["zero", "drop"] | None = setting(
        None, "What an empty reward means; none drops a few such rows, and refuses many."
    )
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark; none finds it.")
    encoding: str | None = setting(None, "A text file's encoding; none finds it.")


class Roles(NamedTuple):
    """Positions in the header."""

    single: dict[str, int]
    obs: list[int]
    next_obs: list[int]
    categorical: list[int]

    @property
    def used(self) -> list[int]:
        return sorted({*self.single.values(), *self.obs, *self.next_obs})


def find_roles(header: Sequence[str], options: TableOptions) -> Roles:
    names = [plain_name(name) for name in header]
    for flag in ("obs", "action", "reward"):
        if not getattr(options, flag):
            raise UserError(f"A table needs --{flag}. {_listing(header)}")
    single = {
        flag: _place(flag, wanted, header, names)
        for flag in _SINGLE
        if (wanted := getattr(options, flag)) is not None
    }
    taken = set(single.values())
    next_obs = _match("next_obs", options.next_obs, header, names, taken)
    obs = _match("obs", options.obs, header, names, taken | set(next_obs))
    categorical = _match("categorical", options.categorical, header, names, set())
    for flag in ("action", "reward", "terminated"):
        if single.get(flag) in obs:
            raise UserError(
                f"--obs holds the {flag} column, which a policy cannot know yet. Leave it out."
            )
    if stray := [i for i in categorical if i not in {*obs, *next_obs, single["action"]}]:
        raise UserError(f"--categorical names {header[stray[0]]!r}. Add that column to --obs.")
    if next_obs and len(next_obs) != len(obs):
        raise UserError(
            f"--next_obs has {len(next_obs)} column(s) and --obs has {len(obs)}. Give one for each."
        )
    return Roles(single, obs, next_obs, categorical)


def _place(flag: str, wanted: str, header: Sequence[str], names: list[str]) -> int:
    if (count := names.count(name := plain_name(wanted))) == 1:
        return names.index(name)
    if count:
        raise UserError(f"{count} columns are named {wanted!r}. Rename all but the --{flag} one.")
    hint = suggest(name, filter(None, map(str.strip, header))) or _listing(header)
    raise UserError(f"There is no column {wanted!r} for --{flag}. {hint}")


def _match(
    flag: str, wanted: str | list | None, header: Sequence[str], names: list[str], taken: set[int]
) -> list[int]:
    """Names stay in their order. A pattern gives its free columns sorted, with f2 before f10."""
    if isinstance(wanted, str):
        wanted = [wanted] if plain_name(wanted) in names else wanted.split(",")
    found: list[int] = []
    for item in filter(None, map(plain_name, wanted or ())):
        matches = [item]
        if item not in names:
            free = [name for place, name in enumerate(names) if name and place not in taken]
            matches = sorted(fnmatch.filter(free, item), key=_natural) or matches
        found += [_place(flag, name, header, names) for name in matches]
    return list(dict.fromkeys(found))


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _listing(header: Sequence[str]) -> str:
    return f"The columns are {some([repr(name.strip()[:40]) for name in header], 12)}."
