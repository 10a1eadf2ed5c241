"""Finding the columns that each flag names."""

import collections
import fnmatch
import re
from collections.abc import Collection, Sequence

from bellmax.errors import UserError, some, suggest
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.readers.base import looks_like_data, natural_key
from bellmax.offline.importing.tables.formulas import Formula
from bellmax.spaces.columns import plain_name

_ONE_COLUMN = ("reward", "terminated", "truncated", "propensity", "time")
_SEVERAL_COLUMNS = ("episode", "step", "cluster", "proposed", "mask", "next_obs")


class Header:
    """Finds columns by name or by pattern, ignoring case and stray spaces."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells, self.names = cells, [plain_name(cell) for cell in cells]
        self.indices: dict[str, list[int]] = collections.defaultdict(list)
        for index, name in enumerate(self.names):
            self.indices[name].append(index)

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self.indices

    def split(self, wanted: str | Sequence[str]) -> list[str]:
        """Splits a flag's value at its commas, unless the whole value is one column's name."""
        if isinstance(wanted, str):
            wanted = [wanted] if wanted in self else wanted.split(",")
        return list(filter(None, map(plain_name, wanted)))

    def match(
        self, flag: str, wanted: str | Sequence[str], taken: Collection[int] = ()
    ) -> list[int]:
        """Returns the indices of the named columns in order, without those named after a minus.

        A pattern matches only columns that are not `taken`, and sorts them with f2 before f10.
        """
        free = [name for index, name in enumerate(self.names) if name and index not in taken]
        found, excluded = [], set()
        for item in self.split(wanted):
            if item in self.indices:
                found.append(item)
            elif item.startswith("-"):
                name = item[1:]
                matches = [name] if name in self.indices else fnmatch.filter(self.names, name)
                excluded.update(matches or [self.names[self.find(flag, name)]])
            else:
                found += sorted(fnmatch.filter(free, item), key=natural_key) or [item]
        indices = [self.find(flag, name) for name in found if name not in excluded]
        if not indices and flag not in ("categorical", "next_obs"):
            raise UserError(f"--{flag} leaves no column. {self.listing()}")
        return list(dict.fromkeys(indices))

    def find(self, flag: str, wanted: str) -> int:
        """Returns the index of the one column with this name."""
        found = self.indices.get(plain_name(wanted), [])
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(f"{len(found)} columns are named {wanted!r}. --{flag} needs just one.")
        named = [cell.strip() for cell in self._cells if cell.strip()]
        hint = "" if looks_like_data(named) else suggest(plain_name(wanted), named)
        if len(named) == 1:
            hint = f"The header is one cell, {named[0][:60]!r}. Give its --separator."
        raise UserError(f"There is no column {wanted!r} for --{flag}. {hint or self.listing()}")

    def listing(self) -> str:
        text = f"The columns are {some([repr(name.strip()[:40]) for name in self._cells], 12)}."
        if looks_like_data(self._cells):
            text += " If the file has no header, add --headerless: they are then c1, c2 and so on."
        return text


def header_names(options: ImportOptions) -> list[str]:
    """Lists the names by which the header can be told from the lines around it."""
    names = re.split(r"[-+*/()`]", options.reward or "")
    for given in (options.action, options.reward, options.episode):
        # A name may itself hold a comma.
        names += [given, *given.split(",")] if isinstance(given, str) else given or []
    return names


class Roles:
    """The columns of each flag. It refuses flags that contradict each other.

    Attributes:
      columns: each flag's column indices, which are empty if the flag was not given.
      formulas: the arithmetic that a flag was given in place of a column.
      unnamed: the columns of --obs that only a pattern matched.
      used: all the columns that have to be read.
    """

    def __init__(self, header: Header, options: ImportOptions) -> None:
        for flag in ("obs", "action", "reward"):
            if not getattr(options, flag):
                raise UserError(f"A table needs --{flag}. {header.listing()}")
        self.columns: dict[str, list[int]] = {}
        self.formulas: dict[str, Formula] = {}
        columns, taken = self.columns, set[int]()
        for flag in ("action", *_ONE_COLUMN, *_SEVERAL_COLUMNS):
            if (wanted := getattr(options, flag)) is None:
                columns[flag] = []
            elif flag not in _ONE_COLUMN:
                columns[flag] = header.match(flag, wanted, taken)
            elif flag in ("reward", "propensity") and wanted not in header:
                self.formulas[flag] = Formula(flag, str(wanted), header.names, header.find)
                columns[flag] = list(self.formulas[flag].variables.values())
            else:
                columns[flag] = [header.find(flag, str(wanted))]
            # In a reward such as `after - before`, one of the columns may well be a feature.
            if flag not in _ONE_COLUMN or len(columns[flag]) == 1:
                taken.update(columns[flag])
        obs = columns["obs"] = header.match("obs", options.obs or (), taken)
        named, next_obs = set(header.split(options.obs or ())), columns["next_obs"]
        self.unnamed = {index for index in obs if header.names[index] not in named}
        self.used = sorted(set().union(*columns.values()))
        columns["categorical"] = header.match("categorical", options.categorical or ())
        for flag in ("action", "reward", "terminated"):
            if taken.intersection(columns[flag], obs):
                raise UserError(f"--obs holds the {flag} column, which comes too late. Remove it.")
        if stray := set(columns["categorical"]) - {*obs, *next_obs, *columns["action"]}:
            raise UserError(f"--categorical names {header.names[min(stray)]!r}. Add it to --obs.")
        if next_obs and len(next_obs) != len(obs):
            raise UserError(f"--next_obs needs {len(obs)} column(s), one for each of --obs.")
