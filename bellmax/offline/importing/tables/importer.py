"""Importing a table: each flag's columns are read in turn, and become `Rows`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.datasets import layout
from bellmax.errors import UserError, some
from bellmax.offline.importing import actions, episodes, readers
from bellmax.offline.importing.cells import Cells
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.readers.base import Table
from bellmax.offline.importing.rows import Report, Rows, require_memory
from bellmax.offline.importing.tables import features, leakage, times
from bellmax.offline.importing.tables.roles import Header, Roles, header_names
from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec

_ROW_BYTES = 250  # The importer's own arrays, and one column as text.


def write(source: Any, folder: Path, options: ImportOptions) -> None:
    """Writes a data set from a file or a folder, given as a Path, or from a data frame."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        opened = readers.open_source(source, options, header_names(options), Path(scratch))
        roles = Roles(Header(opened.header), options)
        _require_memory(opened.estimated_rows, roles)
        # No variable keeps the table, since Windows cannot remove a file that is still mapped.
        rows, spec, report = _Importer(opened.load(roles.used), roles, options).read()
    episodes.write(rows, spec, report, folder, options)


def _require_memory(count: float, roles: Roles) -> None:
    width = len(roles.columns["obs"])
    need = count * (_ROW_BYTES + 4 * (width + len(roles.columns["next_obs"])))
    advice = "Use fewer rows or --obs columns"
    require_memory(need, f"Importing about {count:,.0f} rows of {width} features", advice)


class _Importer:
    """Reads each column in the file's order, and then sorts its values into episodes."""

    def __init__(self, table: Table, roles: Roles, options: ImportOptions) -> None:
        _require_memory(len(table), roles)
        self._table, self._roles, self._options = table, roles, options
        self._indices = roles.columns
        self._report = Report("table", len(table) + table.dropped.total())
        self._report.dropped = table.dropped
        self._keys: dict[str, np.ndarray] = {}  # Each row's `names`, `clusters` and `times`.

    def read(self) -> tuple[Rows, Spec, Report]:
        table, indices, options = self._table, self._indices, self._options
        table.drop_non_rows(self._roles.used, [*indices["action"], *indices["reward"]])
        numeric = [*indices["reward"], *indices["propensity"], *indices["obs"]]
        table.choose_decimal_mark(options.decimal, numeric)
        self._read_keys()
        order, first, repeats = self._sort()
        obs, next_obs, columns = features.read(table, indices, order, options, self._report)
        arrays, labels = actions.read(self._columns, options, self._report)
        for name in arrays.keys() & {"reward", "propensity"}:
            arrays[name] = arrays[name].astype(np.float32)
        arrays |= self._keys | {"numbers": table.rows}
        arrays = {name: values[order] for name, values in arrays.items()}
        rows = Rows(obs=obs, next_obs=next_obs, first=first, name_row=table.name_row, **arrays)
        if repeats.any():
            rows = self._drop_duplicates(rows, repeats, order)
        self._check_ends(rows)
        self._refuse_leaks(rows, columns)
        self._record_column_names()
        entries = actions.spec_entries(labels, rows.mask)
        spec = Spec(fields=features.fields(columns), columns=tuple(columns), **entries)
        return rows, spec, self._report

    def _columns(self, flag: str) -> list[Cells]:
        """Returns a flag's columns, or the result of its arithmetic as one column."""
        if (formula := self._roles.formulas.get(flag)) is None:
            return [self._table.cells(at, lists=flag == "mask") for at in self._indices[flag]]
        inputs = {index: self._table.cells(index).numbers() for index in self._indices[flag]}
        values = np.full(len(self._table), formula.evaluate(inputs))
        cells = self._table.wrap(formula.text, pa.chunked_array([values]))
        is_missing = np.any([np.isnan(x) for x in inputs.values()], axis=0)
        cells.refuse(~np.isfinite(values) & ~is_missing, "is not finite. Does it divide by zero?")
        return [cells]

    def _read_keys(self) -> None:
        """Reads each row's episode id, cluster and time, and drops the rows that lack one."""
        indices, keys = self._indices, self._keys
        if indices["episode"]:
            keys["names"], missing = _hash_ids(self._columns("episode"))
            self._drop_missing("episode", missing)
        if indices["cluster"]:
            keys["clusters"], missing = _read_clusters(self._columns("cluster"), self._episodes())
            self._drop_missing("cluster", missing)
        for flag in ("step", "time") if indices["episode"] else ("time",):
            if indices[flag]:
                self._drop_missing(flag, np.any([x.missing for x in self._columns(flag)], axis=0))
        if indices["time"]:
            (cells,) = self._columns("time")
            readings = times.read_steps(cells, self._options.date_format)
            keys["times"] = times.only_reading(cells, readings)[1]

    def _drop_missing(self, flag: str, which: np.ndarray) -> None:
        if not self._options.missing_id:
            self._columns(flag)[0].refuse(
                which,
                f"leaves the row without its --{flag}, as in {which.sum():,} row(s) in all. Fill "
                "in those cells, or add --missing_id=drop to drop the rows.",
            )
        self._table.drop(f"no {flag}", which)
        self._keys |= {name: values[~which] for name, values in self._keys.items()}

    def _episodes(self) -> np.ndarray:
        """Numbers each row's episode by its first row, so that episodes keep the file's order."""
        if "names" not in self._keys:
            return np.arange(len(self._table))
        _, firsts, codes = np.unique(self._keys["names"], return_index=True, return_inverse=True)
        return firsts[codes]

    def _sort(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows' order, and flags in that order for first rows and repeated steps."""
        episode, keys, notes = self._episodes(), self._keys, self._report.notes
        order, repeats = episode.argsort(kind="stable"), np.zeros(len(episode), bool)
        if "names" not in keys:
            notes.append("There is no --episode, so each row is a one-step episode.")
        elif steps := self._columns("step"):
            readings = [times.read_steps(cells, self._options.date_format) for cells in steps]
            order, repeats = times.order_rows(episode, steps, readings)
            if len(readings[0]) == 1 and times.NUMBERS not in readings[0]:  # Dates are times too.
                keys.setdefault("times", *readings[0].values())
        elif "times" in keys:
            readings = [{times.NUMBERS: keys["times"]}]
            order, repeats = times.order_rows(episode, self._columns("time"), readings)
        else:
            notes.append("There is no --step, so rows keep their order in the file.")
        return order, np.append(True, np.diff(episode[order]) != 0), repeats

    def _drop_duplicates(self, rows: Rows, repeats: np.ndarray, order: np.ndarray) -> Rows:
        """Drops exact copies of a step on request, and refuses different rows with one step."""
        later = np.flatnonzero(repeats)
        content = [*rows.step_arrays().values(), rows.terminated, rows.truncated]
        hashes = [layout.hash_rows(*(x[at] for x in content)) for at in (later - 1, later)]
        if len(clashes := later[hashes[0] != hashes[1]]):
            step = (self._columns("step") or self._columns("time"))[0]
            step.refuse(
                np.arange(len(order)) == order[clashes[0]],
                f"is also the step of row {step.row(order[clashes[0] - 1])}, in the same "
                "episode. Give --step a column that orders them.",
            )
        if not self._options.duplicates:
            rows.refuse(repeats, "repeat an episode's step exactly. Add --duplicates=drop.")
        self._report.drop("a copy of another row", len(later))
        return rows.where(~repeats)

    def _check_ends(self, rows: Rows) -> None:
        """Ends each episode at its last row if no column flags the ends, or checks those flags."""
        flags = [flag for flag in ("terminated", "truncated") if self._indices[flag]]
        report = self._report
        if not flags:
            rows.terminated = rows.last
            if rows.names is not None:
                report.notes.append("There is no end column, so each episode's last row ends it.")
        elif rows.names is not None:
            ends_early = (rows.terminated | rows.truncated) & ~rows.last
            per_id = np.nansum(rows.reward, dtype=np.float64) / rows.first.sum()
            report.note(
                ends_early[:-1] & (rows.action[1:] >= 0),
                "end flag(s) are followed by more rows, which start a new episode. The mean return "
                f"of a whole id is {per_id:.6g}.",
            )
        elif rows.next_obs is None:
            self._columns(flags[0])[0].refuse(
                ~rows.terminated,
                "leaves the episode open, with no next state. Give --episode or --next_obs.",
            )

    def _refuse_leaks(self, rows: Rows, columns: list[Column]) -> None:
        """Raises if a pattern in --obs matched a column that is known only after the action."""
        obs, unnamed = self._indices["obs"], self._roles.unnamed
        leaks = leakage.find_leaks(rows, columns, [i for i, at in enumerate(obs) if at in unnamed])
        for flag in ("reward", "propensity"):
            for index in unnamed.intersection(self._indices[flag]):
                leaks[columns[obs.index(index)].name] = f"is part of --{flag}"
        if leaks:
            named = some([f"{name!r} (which {why})" for name, why in leaks.items()])
            raise UserError(
                f"--obs takes in {named}. A policy cannot know an outcome before it acts. Add "
                f"{','.join(f'-{name}' for name in leaks)} to --obs or, for a column that is "
                "known by then, add its name without the minus."
            )
        if shared := set(self._indices["propensity"]) & set(obs):
            self._report.warnings.append(
                f"--obs holds {self._table.header[min(shared)]!r}, which gives the propensity. "
                "If it depends on the logged action, a policy cannot know it: leave it out."
            )

    def _record_column_names(self) -> None:
        """Records the columns' names in the origin, where `predict` and `ope` look them up."""
        facts, header = self._report.facts, self._table.header
        names = {flag: [header[i] for i in indices] for flag, indices in self._indices.items()}
        facts["keys"] = {flag: names[flag] for flag in ("episode", "step", "action", "obs")}
        facts |= {flag: names[flag] for flag in ("mask", "proposed") if names[flag]}
        if names["cluster"]:
            facts["cluster"] = ",".join(names["cluster"])
        if "times" in self._keys:
            facts["time"] = (names["time"] or names["step"])[0]


def _hash_ids(columns: list[Cells]) -> tuple[np.ndarray, np.ndarray]:
    """Hashes each row's id, which may span several columns, and flags the rows that have none."""
    texts, missing = zip(*(cells.ids() for cells in columns), strict=True)
    joined = pc.binary_join_element_wise(*texts, "\x1f").cast(pa.large_string())
    encoded = joined.combine_chunks().dictionary_encode()
    hashes = layout.hash_texts(pc.utf8_normalize(encoded.dictionary, "NFC").to_pylist())
    return hashes[np.asarray(encoded.indices)], np.any(missing, axis=0)


def _read_clusters(columns: list[Cells], episode: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each row its episode's cluster, and flags the rows of episodes that have none."""
    hashes, missing = _hash_ids(columns)
    first_known = np.full(episode.max() + 1, len(episode))
    np.minimum.at(first_known, episode[~missing], np.flatnonzero(~missing))
    clusters = hashes.take(first_known[episode], mode="clip")
    columns[0].refuse(
        ~missing & (hashes != clusters),
        "is not the cluster of its episode's earlier rows, and an episode must lie in one cluster. "
        "If ids start again in each cluster, add this column to --episode.",
    )
    return clusters, first_known[episode] == len(episode)
