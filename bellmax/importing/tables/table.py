"""From a table's columns to a data set."""

import dataclasses
import itertools
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.columns import Column, plain_name
from bellmax.datasets import layout
from bellmax.errors import UserError, some
from bellmax.importing.tables import rows, times
from bellmax.importing.tables.base import Table
from bellmax.importing.tables.cells import Cells, find_decimal_mark, flags_of
from bellmax.importing.tables.options import TableOptions
from bellmax.importing.tables.rows import reasons
from bellmax.spec import Field, Spec

_VOID_WORDS = ("null", "nan", "n/a", "#n/a", "\\n")
MOST_ACTIONS = 10_000
MOST_CATEGORIES = 20_000  # Over all columns.


def write(table: Table, options: TableOptions, folder: Path) -> None:
    _Importer(table, options).write(folder)


def read_actions(cells: Cells) -> tuple[np.ndarray, dict[str, Any]]:
    """Each cell's action index, or -1 for none, and what a Spec says of the actions."""
    cure = "Actions must be discrete: group them, or check the column."
    codes, labels = cells.labels(MOST_ACTIONS, cure)
    if labels[-1:] == [None]:
        codes[codes == len(labels) - 1] = -1
        labels.pop()
    if sum(isinstance(label, float) for label in labels) > max(20, len(codes) // 10):
        raise UserError(f"Column {cells.name!r} holds continuous numbers. {cure}")
    named = () if labels == list(range(len(labels))) else tuple(labels)
    return codes, {"action_sizes": (len(labels),), "action_labels": named}


def read_propensities(cells: Cells) -> np.ndarray:
    values = cells.numbers()
    cells.refuse((values <= 0) | (values > 1 + 1e-6), "is not a chance above 0 and up to 1.")
    return values


class _Importer:
    """Reads each column in the file's order, and then puts its values in the episodes' order."""

    def __init__(self, table: Table, options: TableOptions) -> None:
        self._table, self._single = table, table.roles.single
        read = len(table.row_numbers) + sum(table.skipped.values())
        self._report = rows.Report("table", read, dict(table.skipped))
        self._kept = np.ones(len(table.row_numbers), bool)
        self._decimal, self._missing_reward = None, options.missing_reward
        numeric = [self._single[flag] for flag in ("reward", "propensity") if flag in self._single]
        self._decimal = options.decimal or find_decimal_mark(
            self._cells(place) for place in (*numeric, *table.roles.obs)
        )

    def write(self, folder: Path) -> None:
        self._drop_non_rows()
        order, first, repeats = self._order()
        obs, next_obs, columns = self._observations(order)
        action, actions = read_actions(self._role("action"))
        reward = self._rewards(action >= 0)
        values = {"obs": obs, "action": action[order], "reward": reward[order]}
        if "propensity" in self._single:
            values["propensity"] = read_propensities(self._role("propensity"))[order].astype("f4")
        flags = {
            flag: self._role(flag).flags()[order] if flag in self._single else np.zeros_like(first)
            for flag in ("terminated", "truncated")
        }
        found = rows.Rows(values=values, first=first, next_obs=next_obs, **flags)
        if repeats.any():
            found = self._without_repeats(found, repeats, order)
        self._settle_ends(found, order)
        spec = Spec(fields=_fields(columns), columns=tuple(columns), **actions)
        self._doubt_labels(self._table.header[self._single["action"]].strip(), spec.action_labels)
        rows.write(found, spec, self._report, folder)

    def _cells(self, place: int) -> Cells:
        table = self._table
        cells = Cells(
            table.header[place].strip(), table.read(place), table.row_numbers, self._decimal
        )
        return cells.where(self._kept)

    def _role(self, flag: str) -> Cells:
        return self._cells(self._single[flag])

    def _drop(self, reason: str, which: np.ndarray) -> None:
        self._report.drop(reason, which.sum())
        self._kept[self._kept] = ~which
        if not self._kept.any():
            why = reasons(self._report.dropped)
            raise UserError(f"The table has no row that can be used ({why}).")

    def _drop_non_rows(self) -> None:
        blank = self._role("action").empty.copy()
        for place in self._table.roles.used:
            if blank.any():
                blank &= self._cells(place).empty
        self._drop("blank", blank)
        action, reward = (
            flags_of(pc.equal(pc.utf8_lower(cells.text), cells.name.lower().lstrip("\ufeff")))
            for cells in map(self._role, ("action", "reward"))
        )
        self._drop("a repeated header", action & reward)
        if "episode" in self._single:
            self._drop("no episode", self._role("episode").empty)
            if "step" in self._single:
                self._drop("no step", self._role("step").missing)

    def _order(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The order, and in it the rows that begin an episode and that repeat a step."""
        count = int(self._kept.sum())
        if "episode" not in self._single:
            self._report.notes.append("There is no --episode, so each row is a one-step episode.")
            return np.arange(count), np.ones(count, bool), np.zeros(count, bool)
        episode, _ = self._role("episode").codes()
        if "step" in self._single:
            order, repeats = times.order_rows(episode, self._role("step"))
        else:
            order, repeats = episode.argsort(kind="stable"), np.zeros(count, bool)
            self._report.notes.append("There is no --step, so rows keep their order in the file.")
        return order, np.append(True, np.diff(episode[order]) != 0), repeats

    def _observations(self, order: np.ndarray) -> tuple[np.ndarray, Any, list[Column]]:
        roles, count = self._table.roles, len(order)
        arrays = np.empty((1 + bool(roles.next_obs), count, len(roles.obs)), np.float32)
        columns: list[Column] = []
        for index, (place, later) in enumerate(itertools.zip_longest(roles.obs, roles.next_obs)):
            cells = self._cells(place)
            if later is not None:
                cells = _joined(cells, self._cells(later))
            room = MOST_CATEGORIES - sum(len(column.labels) for column in columns)
            values, column = _feature(cells, room, categorical=place in roles.categorical)
            arrays[..., index] = values.reshape(-1, count)[:, order]
            columns.append(column)
            self._doubt_labels(cells.name, column.labels)
            if not column.labels and (far := _outliers(values)).any():
                self._report.warnings.append(
                    f"Column {cells.name!r} has {far.sum():,} value(s) far from the rest, such as "
                    f"{values[far.argmax()]:g} in row {cells.rows[far.argmax()]}. They can drown "
                    "the column: if they stand for 'unknown', empty those cells."
                )
        if named := [f"{c.name} ({len(c.labels):,})" for c in columns if c.labels]:
            self._report.notes.append(f"Read as categories: {some(named)}.")
        return arrays[0], arrays[1] if roles.next_obs else None, columns

    def _rewards(self, acted: np.ndarray) -> np.ndarray:
        cells = self._role("reward")
        reward = cells.numbers().astype(np.float32)
        absent = np.isnan(reward) & acted
        if self._missing_reward == "zero":
            reward[absent] = 0
        elif not self._missing_reward and absent.sum() > max(50, acted.sum() / 5):
            cells.refuse(
                absent,
                f"is one of {absent.sum():,} empty rewards, which may mean zero or unknown. "
                "Add --missing_reward=zero or drop.",
            )
        return reward

    def _doubt_labels(self, name: str, labels: tuple[Any, ...]) -> None:
        if twins := _twins(labels):
            self._report.warnings.append(
                f"In column {name!r}, these count as different labels: {some(twins, 3)}. "
                "If they mean the same, spell them alike."
            )
        if voids := [
            repr(label) for label in labels if str(label).lower() in _VOID_WORDS and label
        ]:
            self._report.notes.append(
                f"In column {name!r}, {voids[0]} is a label. If it means no value, empty its cells."
            )

    def _without_repeats(
        self, found: rows.Rows, repeats: np.ndarray, order: np.ndarray
    ) -> rows.Rows:
        later = np.flatnonzero(repeats)
        content = [*found.values.values(), found.terminated, found.truncated]
        hashes = [layout.hash_rows(*(x[at] for x in content)) for at in (later - 1, later)]
        if len(clashes := later[hashes[0] != hashes[1]]):
            step, marked = self._role("step"), np.zeros(len(order), bool)
            marked[order[clashes[0]]] = True
            step.refuse(
                marked,
                f"is also the step of row {step.rows[order[clashes[0] - 1]]}, in the same "
                "episode. Give --step a column that orders them.",
            )
        self._report.drop("a copy of another row", len(later))
        kept = ~repeats
        flags = {name: getattr(found, name)[kept] for name in ("first", "terminated", "truncated")}
        return rows.Rows(
            values={name: x[kept] for name, x in found.values.items()},
            next_obs=None if found.next_obs is None else found.next_obs[kept],
            **flags,
        )

    def _settle_ends(self, found: rows.Rows, order: np.ndarray) -> None:
        report, last = self._report, np.append(found.first[1:], True)
        if not self._single.keys() & {"terminated", "truncated"}:
            found.terminated = last
            if "episode" in self._single:
                report.notes.append("There is no end column, so each episode's last row ends it.")
        elif "episode" in self._single:
            early = (found.terminated | found.truncated) & ~last
            report.note(
                early.sum(), "{} end flag(s) are followed by more rows: each starts an episode."
            )
        elif found.next_obs is None and not found.terminated.all():
            cells = self._role("terminated" if "terminated" in self._single else "truncated")
            cells.refuse(
                ~found.terminated,
                "leaves the episode open, with no next state. Give --episode or --next_obs.",
            )


def _joined(now: Cells, later: Cells) -> Cells:
    """A feature and its successor as one column, so that they are read alike."""
    parts = (now.raw, later.raw) if now.raw.type == later.raw.type else (now.text, later.text)
    raw = pa.chunked_array([*parts[0].chunks, *parts[1].chunks])
    return dataclasses.replace(now, raw=raw, rows=np.tile(now.rows, 2))


def _feature(cells: Cells, room: int, *, categorical: bool) -> tuple[np.ndarray, Column]:
    name, cure = plain_name(cells.name), "Correct it, empty the cell, or use --categorical."
    values = None if categorical else cells.numbers_unless_text(cure)
    if values is None:
        cure = f"All columns together may have {MOST_CATEGORIES:,}. Leave it out, or group them."
        codes, labels = cells.labels(room, cure)
        return codes, Column(name=name, labels=tuple(labels))
    filler = None if np.isnan(values).any() else float(f"{values.mean():.6g}")
    return values, Column(name=name, filler=filler)


def _outliers(values: np.ndarray) -> np.ndarray:
    """The values that lie a hundred times further out than the middle 96% spans."""
    sample = values[:: len(values) // 100_000 + 1]
    known = sample[~np.isnan(sample)]
    low, high = np.percentile(known, [2, 98]) if len(known) else (0, 0)
    return (high > low) & (np.abs(values - (low + high) / 2) > 100 * (high - low))


def _twins(labels: tuple[Any, ...]) -> list[str]:
    """Labels that differ only in case, width, spaces or a full stop."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        if isinstance(label, str):
            key = plain_name(unicodedata.normalize("NFKC", label)).rstrip(".")
            groups.setdefault(key, []).append(repr(label))
    return [" and ".join(group) for group in groups.values() if len(group) > 1]


def _fields(columns: list[Column]) -> tuple[Field, ...]:
    """One for each run of columns of the same kind."""
    fields = []
    for (labelled, gaps), run in itertools.groupby(
        columns, lambda column: (bool(column.labels), column.filler is None)
    ):
        sizes = tuple(len(column.labels) for column in run)
        shape = (len(sizes),)
        category = Field(kind="category", shape=shape, starts=(0,) * len(sizes), sizes=sizes)
        fields.append(category if labelled else Field(shape=shape, gaps=gaps))
    return tuple(fields)
