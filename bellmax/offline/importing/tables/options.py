"""What a user says about a table, and finding the columns that they mean."""

import fnmatch
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from bellmax.columns import plain_name
from bellmax.errors import UserError, some, suggest
from bellmax.offline.importing.readers.base import natural_key
from bellmax.settings import Settings, setting

_SINGLE = ("reward", "terminated", "truncated", "propensity")
_SEVERAL = ("action", "episode", "step", "proposed", "mask")


class TableOptions(Settings):
    """How a table is read. Each field is also a flag of `bellmax data import`."""

    obs: str | list | None = setting(
        None, "The observation's columns, such as 'age,f_*', or '*,-sold' for all but one."
    )
    action: str | list | None = setting(None, "The column or columns of the actions.")
    reward: str | None = setting(None, "The column of the rewards that followed them.")
    episode: str | list | None = setting(
        None, "The column or columns of the episode's id; none makes each row an episode."
    )
    step: str | list | None = setting(None, "Numbers or times that order an episode's rows.")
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
    sheet: str | None = setting(None, "A workbook's sheet; none takes the one with the columns.")
    mask: str | list | None = setting(
        None, "The allowed actions: a column of lists such as call|email, or a flag for each."
    )
    proposed: str | list | None = setting(None, "Other actions, for `ope` to judge.")
    missing_action: Literal["drop", "keep"] = setting(
        "drop", "What becomes of a row without an action; keep makes it the action 'none'."
    )

    def key_names(self) -> frozenset[str]:
        """The names by which the header is told from the rows around it."""
        names: list[str] = []
        for given in (self.action, self.reward, self.episode):
            # A name may itself hold a comma.
            names += [given, *given.split(",")] if isinstance(given, str) else given or []
        return frozenset(map(plain_name, names))


class Roles(NamedTuple):
    """Positions in the header.

    Attributes:
      given: the columns of each flag that was given, other than the next three.
      swept: those of `obs` that only a pattern took in.
    """

    given: dict[str, list[int]]
    obs: list[int]
    next_obs: list[int]
    categorical: list[int]
    swept: list[int]

    @property
    def used(self) -> list[int]:
        given = (place for places in self.given.values() for place in places)
        return sorted({*given, *self.obs, *self.next_obs})


def find_roles(header: Sequence[str], options: TableOptions) -> Roles:
    for flag in ("obs", "action", "reward"):
        if not getattr(options, flag):
            raise UserError(f"A table needs --{flag}. {_listing(header)}")
    given: dict[str, list[int]] = {}
    taken: set[int] = set()
    for flag in ("action", *_SINGLE, *_SEVERAL[1:]):
        if (wanted := getattr(options, flag)) is not None:
            is_single = flag in _SINGLE
            given[flag] = (
                [_place(flag, wanted, header)] if is_single else match(flag, wanted, header, taken)
            )
            taken |= set(given[flag])
    next_obs = match("next_obs", options.next_obs, header, taken)
    obs = match("obs", options.obs, header, taken | set(next_obs))
    categorical = match("categorical", options.categorical, header)
    for flag in ("action", "reward", "terminated"):
        if set(given.get(flag, ())) & set(obs):
            raise UserError(
                f"--obs holds the {flag} column, which a policy cannot know yet. Leave it out."
            )
    if stray := [i for i in categorical if i not in {*obs, *next_obs, *given["action"]}]:
        raise UserError(f"--categorical names {header[stray[0]]!r}. Add that column to --obs.")
    if next_obs and len(next_obs) != len(obs):
        raise UserError(
            f"--next_obs has {len(next_obs)} column(s) and --obs has {len(obs)}. Give one for each."
        )
    named = _items(options.obs, header)
    swept = [place for place in obs if plain_name(header[place]) not in named]
    return Roles(given, obs, next_obs, categorical, swept)


def match(
    flag: str,
    wanted: str | Sequence[str] | None,
    header: Sequence[str],
    taken: Collection[int] = (),
) -> list[int]:
    """Names stay in their order. A pattern gives its free columns sorted, with f2 before f10.

    A name or a pattern that starts with a minus takes its columns out again.
    """
    names = [plain_name(name) for name in header]
    free = [name for place, name in enumerate(names) if name and place not in taken]
    found, unwanted = [], []
    for item in _items(wanted, header):
        if item in names:
            found.append(item)
        elif item.startswith("-"):
            matches = [item[1:]] if item[1:] in names else fnmatch.filter(names, item[1:])
            unwanted += matches or [names[_place(flag, item[1:], header)]]
        else:
            found += sorted(fnmatch.filter(free, item), key=natural_key) or [item]
    places = [_place(flag, name, header, names) for name in found if name not in unwanted]
    if wanted is not None and not places and flag in ("obs", *_SEVERAL):
        raise UserError(f"--{flag} leaves no column. {_listing(header)}")
    return list(dict.fromkeys(places))


def _items(wanted: str | Sequence[str] | None, header: Sequence[str]) -> list[str]:
    if isinstance(wanted, str):
        is_one_name = plain_name(wanted) in map(plain_name, header)
        wanted = [wanted] if is_one_name else wanted.split(",")
    return list(filter(None, map(plain_name, wanted or ())))


def _place(flag: str, wanted: str, header: Sequence[str], names: list[str] | None = None) -> int:
    """`names` are the header's plain ones, if those are at hand."""
    names = names or [plain_name(name) for name in header]
    if (count := names.count(name := plain_name(wanted))) == 1:
        return names.index(name)
    if count:
        raise UserError(f"{count} columns are named {wanted!r}. Rename all but the --{flag} one.")
    hint = suggest(name, filter(None, map(str.strip, header))) or _listing(header)
    raise UserError(f"There is no column {wanted!r} for --{flag}. {hint}")


def _listing(header: Sequence[str]) -> str:
    return f"The columns are {some([repr(name.strip()[:40]) for name in header], 12)}."
