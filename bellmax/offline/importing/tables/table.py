"""From a table's columns to a data set."""

import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.datasets import layout
from bellmax.errors import UserError, some
from bellmax.hardware import memory
from bellmax.offline.importing.readers.base import Request
from bellmax.offline.importing.readers.sources import open_source
from bellmax.offline.importing.tables import actions, doubts, keys, rows, times
from bellmax.offline.importing.tables.cells import Cells
from bellmax.offline.importing.tables.options import Roles, RowOptions, TableOptions, find_roles
from bellmax.offline.importing.tables.sheet import Sheet
from bellmax.spaces.columns import DAY_SECONDS, Column, plain_name
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

_VOID_WORDS = ("null", "nan", "n/a", "#n/a", "\\n")
_ROW_BYTES = 250  # The importer's own arrays, and one column as text.
MOST_CATEGORIES = 20_000  # Over all columns.


def write(
    source: Any, folder: Path, *, options: TableOptions, rules: RowOptions, share: float = 1.0
) -> None:
    """Fills `folder` from a file or a folder, given as a Path, or from a data frame."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        header, load, estimate = open_source(
            source, Request(options, options.key_names(), Path(scratch))
        )
        roles = find_roles(header, options)
        _require_memory(estimate, roles)
        sheet = Sheet(header, load(roles.used))
        _require_memory(len(sheet), roles)
        found, spec = _Importer(sheet, roles, options, rules).read()
        report = sheet.report
        del sheet  # Windows cannot remove the scratch copy while it is mapped.
    rows.write(found, spec, report, folder, rules=rules, share=share)


def read_propensities(cells: Cells) -> np.ndarray:
    values = cells.numbers()
    cells.refuse((values <= 0) | (values > 1 + 1e-6), "is not a probability above 0 and up to 1.")
    return values


def _require_memory(count: float, roles: Roles) -> None:
    need = count * (_ROW_BYTES + 4 * (len(roles.obs) + len(roles.next_obs)))
    if need > (available := memory.available_bytes()):
        raise UserError(
            f"Importing about {count:,.0f} rows of {len(roles.obs)} features needs "
            f"{need / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is available. Use fewer "
            "rows or --obs columns, or a larger machine."
        )


class _Importer:
    """Reads each column in the file's order, and then puts its values in the episodes' order."""

    def __init__(
        self, sheet: Sheet, roles: Roles, options: TableOptions, rules: RowOptions
    ) -> None:
        self._sheet, self._roles, self._options, self._rules = sheet, roles, options, rules
        self._given, self._report = roles.given, sheet.report

    def read(self) -> tuple[rows.Rows, Spec]:
        given, roles = self._given, self._roles
        telling = [*given["action"], *given["reward"]]
        self._sheet.drop_non_rows([*telling, *roles.used], telling)
        numeric = [*given["reward"], *given.get("propensity", ()), *roles.obs]
        self._sheet.settle_decimal(self._options.decimal, numeric)
        order, first, repeats, extras = keys.place_rows(self._sheet, roles, self._options)
        obs, next_obs, columns = self._observations(order)
        values, labels = self._decisions()
        values = {"obs": obs} | {name: x[order] for name, x in values.items()}
        flags = {
            flag: self._role(flag).flags()[order] if flag in given else np.zeros_like(first)
            for flag in ("terminated", "truncated")
        }
        cells = self._sheet.cells(given["action"][0])
        found = rows.Rows(
            numbers=cells.rows[order],
            parts=cells.parts,
            values=values,
            first=first,
            next_obs=next_obs,
            extras=extras,
            **flags,
        )
        if repeats.any():
            found = self._without_repeats(found, repeats, order)
        self._settle_ends(found)
        self._refuse_leaks(found, columns, labels)
        facts = self._report.facts
        facts["keys"] = {flag: self._names(flag) for flag in ("episode", "step", "action")}
        facts["keys"]["obs"] = [self._sheet.header[place] for place in roles.obs]
        facts |= {flag: self._names(flag) for flag in ("mask", "proposed") if flag in given}
        if "cluster" in given:
            facts["cluster"] = ",".join(self._names("cluster"))
        if "times" in extras:
            facts["time"] = (self._names("time") or self._names("step"))[0]
        described = actions.describe_labels(labels)
        fields, masked = _fields(columns), "mask" in values
        return found, Spec(fields=fields, columns=tuple(columns), masked=masked, **described)

    def _role(self, flag: str) -> Cells:
        """Gives the column of a flag, or the result of its arithmetic."""
        if (formula := self._roles.formulas.get(flag)) is None:
            return self._sheet.cells(self._given[flag][0])
        inputs = {index: self._sheet.cells(index).numbers() for index in self._given[flag]}
        values = np.full(len(self._sheet), formula.evaluate(inputs))
        model = self._sheet.cells(self._given["action"][0])
        cells = dataclasses.replace(model, name=formula.text, raw=pa.chunked_array([values]))
        is_missing = np.any([np.isnan(x) for x in inputs.values()], axis=0)
        cells.refuse(~np.isfinite(values) & ~is_missing, "is no number. Does it divide by zero?")
        return cells

    def _columns(self, flag: str) -> list[Cells]:
        return [self._sheet.cells(place, lists=flag == "mask") for place in self._given[flag]]

    def _names(self, flag: str) -> list[str]:
        return [self._sheet.header[place] for place in self._given.get(flag, ())]

    def _refuse_leaks(self, found: rows.Rows, columns: list[Column], labels: list[Any]) -> None:
        """Stops if a pattern took in a column that seems to be known only after the action."""
        obs, swept = self._roles.obs, set(self._roles.swept)
        suspects = [index for index, place in enumerate(obs) if place in swept]
        leaks = dict(doubts.leaks(found.values, found.first, columns, suspects, labels))
        for flag in ("reward", "propensity"):
            for place in swept.intersection(self._given.get(flag, ())):
                leaks[columns[obs.index(place)].name] = f"is part of --{flag}"
        if leaks:
            named = some([f"{name!r} (which {why})" for name, why in leaks.items()])
            raise UserError(
                f"--obs takes in {named}. A policy cannot know an outcome before it acts. Add "
                f"{','.join(f'-{name}' for name in leaks)} to --obs or, for a column that is "
                "known by then, add its name without the minus."
            )
        if propensity := set(self._given.get("propensity", ())) & set(obs):
            self._report.warnings.append(
                f"--obs holds {self._sheet.header[min(propensity)]!r}, which gives the propensity. "
                "If it depends on the logged action, a policy cannot know it: leave it out."
            )

    def _decisions(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Each row's action and all that goes with it, and the actions' labels."""
        reward, keep_empty = self._role("reward").numbers(), self._rules.missing_action == "keep"
        kept = rows.kept_without_action(reward, self._rules)
        action, labels = actions.read_labels(self._columns("action"), keep_empty=kept)
        if not labels:
            raise UserError(f"Column {self._names('action')[0]!r} is empty. Check --action.")
        self._doubt_labels(",".join(self._names("action")), tuple(labels))
        values = {"action": action, "reward": reward.astype(np.float32)}
        if "propensity" in self._given:
            values["propensity"] = read_propensities(self._role("propensity")).astype(np.float32)
        if "mask" in self._given:
            values["mask"] = self._masks(action, labels)
        if "proposed" in self._given:
            values["proposed"] = self._proposals(values, labels, keep_empty=keep_empty)
        return values, labels

    def _masks(self, action: np.ndarray, labels: list[Any]) -> np.ndarray:
        columns = self._columns("mask")
        mask = actions.read_allowed(columns, labels)
        if (barred := (action >= 0) & ~mask[np.arange(len(action)), action]).any():
            row = int(barred.argmax())
            allowed = [repr(labels[index]) for index in np.flatnonzero(mask[row])]
            raise UserError(
                f"Row {columns[0].row(row)} took {labels[action[row]]!r}, but --mask allows "
                f"{some(allowed, 5) or 'nothing'} there. {barred.sum():,} row(s) are like this. "
                "A mask must give every allowed action, and so also the one that was taken."
            )
        mask[~mask.any(axis=1)] = True  # A row without an action need not have a mask.
        return mask

    def _proposals(
        self, values: dict[str, np.ndarray], labels: list[Any], *, keep_empty: bool
    ) -> np.ndarray:
        columns, acted = self._columns("proposed"), values["action"] >= 0
        proposed, unknown = actions.read_proposed(columns, labels, keep_empty=keep_empty)
        if count := (acted & (proposed < 0)).sum():
            examples = f" ({some([repr(label) for label in unknown], 5)})" * bool(unknown)
            self._report.warnings.append(
                f"In {count:,} row(s), --proposed is empty or an action that the logs never "
                f"took{examples}. The logs cannot tell what it is worth there."
            )
        if "mask" in values:
            barred = (proposed >= 0) & ~values["mask"][np.arange(len(acted)), proposed]
            if barred.any():
                self._report.warnings.append(
                    f"In {barred.sum():,} row(s), such as row {columns[0].row(barred.argmax())}, "
                    "--proposed is an action that --mask does not allow."
                )
        return proposed

    def _observations(self, order: np.ndarray) -> tuple[np.ndarray, Any, list[Column]]:
        roles, count = self._roles, len(order)
        arrays = np.empty((1 + bool(roles.next_obs), count, len(roles.obs)), np.float32)
        columns: list[Column] = []
        room, categorical = MOST_CATEGORIES, set(roles.categorical)
        for index, (place, later) in enumerate(itertools.zip_longest(roles.obs, roles.next_obs)):
            cells = self._sheet.cells(place)
            if later is not None:
                cells = _joined(cells, self._sheet.cells(later))
            values, column = _feature(
                cells, room, self._options.date_format, categorical=place in categorical
            )
            room -= len(column.labels)
            arrays[..., index] = values.reshape(-1, count)[:, order]
            columns.append(column)
            self._doubt_labels(cells.name, column.labels)
            if column.filler is None and not column.labels and np.isnan(values).all():
                self._report.warnings.append(
                    f"Column {cells.name!r} is empty in every row. If it holds formulas, have a "
                    "spreadsheet program calculate and save them."
                )
            if not column.labels and (far := doubts.outliers(values)).any():
                self._report.warnings.append(
                    f"Column {cells.name!r} has {far.sum():,} value(s) far from the rest, such as "
                    f"{values[far.argmax()]:g} in row {cells.row(far.argmax())}. They can drown "
                    "the column: if they stand for 'unknown', empty those cells."
                )
        if named := [f"{c.name} ({len(c.labels):,})" for c in columns if c.labels]:
            self._report.notes.append(f"Read as categories: {some(named)}.")
        if dated := [column.name for column in columns if column.date_format]:
            self._report.notes.append(f"Read as dates, in days since 1970: {some(dated)}.")
        if gappy := [c.name for c in columns if not c.labels and c.filler is None]:
            self._report.notes.append(f"Some numbers are missing in: {some(gappy)}.")
        return arrays[0], arrays[1] if roles.next_obs else None, columns

    def _doubt_labels(self, name: str, labels: tuple[Any, ...]) -> None:
        if twins := doubts.twins(labels):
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
            step, marked = (
                self._role("step" if "step" in self._given else "time"),
                np.zeros(len(order), bool),
            )
            marked[order[clashes[0]]] = True
            step.refuse(
                marked,
                f"is also the step of row {step.row(order[clashes[0] - 1])}, in the same "
                "episode. Give --step a column that orders them.",
            )
        if self._options.duplicates != "drop":
            found.refuse(repeats, "repeat an episode's step exactly. Add --duplicates=drop.")
        self._report.drop("a copy of another row", len(later))
        return found.where(~repeats)

    def _settle_ends(self, found: rows.Rows) -> None:
        report, last = self._report, np.append(found.first[1:], True)
        if not self._given.keys() & {"terminated", "truncated"}:
            found.terminated = last
            if "episode" in self._given:
                report.notes.append("There is no end column, so each episode's last row ends it.")
        elif "episode" in self._given:
            flagged, acts_next = found.terminated | found.truncated, found.values["action"][1:] >= 0
            per_id = np.nansum(found.values["reward"], dtype=np.float64) / found.first.sum()
            report.note(
                ((flagged & ~last)[:-1] & acts_next).sum(),
                "{} end flag(s) are followed by more rows: each starts an episode. The mean "
                f"return of a whole id is {per_id:.6g}.",
            )
        elif found.next_obs is None and not found.terminated.all():
            cells = self._role("terminated" if "terminated" in self._given else "truncated")
            cells.refuse(
                ~found.terminated,
                "leaves the episode open, with no next state. Give --episode or --next_obs.",
            )


def _joined(now: Cells, later: Cells) -> Cells:
    """A feature and its successor as one column, so that they are read alike."""
    parts = (now.raw, later.raw) if now.raw.type == later.raw.type else (now.text, later.text)
    raw = pa.chunked_array([*parts[0].chunks, *parts[1].chunks])
    return dataclasses.replace(now, raw=raw, rows=np.tile(now.rows, 2))


def _feature(
    cells: Cells, room: int, date_format: str | None, *, categorical: bool
) -> tuple[np.ndarray, Column]:
    """Reads a column as numbers, as dates or, failing both, as up to `room` categories."""
    name, cure = plain_name(cells.name), "Correct it, empty the cell, or use --categorical."
    values, form = None if categorical else cells.numbers_unless_text(cure), None
    cure = "Correct it, give --date_format, or use --categorical."
    if values is None and not categorical and (dates := times.read_dates(cells, date_format, cure)):
        form, seconds = times.certain(cells, dates)
        values = seconds / DAY_SECONDS
    if values is None:
        cure = f"All columns together may have {MOST_CATEGORIES:,}. Leave it out, or group them."
        codes, labels = cells.labels(room, cure)
        return codes, Column(name=name, labels=tuple(labels))
    filler = None if np.isnan(values).any() else float(f"{values.mean():.6g}")
    return values, Column(name=name, filler=filler, date_format=form)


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
