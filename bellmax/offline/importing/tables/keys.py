"""The columns that place a row: its episode, its step, its cluster and its time."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.datasets import layout
from bellmax.offline.importing.tables import times
from bellmax.offline.importing.tables.cells import Cells
from bellmax.offline.importing.tables.options import Roles, TableOptions
from bellmax.offline.importing.tables.sheet import Sheet


class Placement(NamedTuple):
    """How a table's N rows form episodes. All but `order` are in the episodes' order.

    Attributes:
      order: the rows' indices, sorted by episode and step.
      first: marks the rows that begin an episode.
      repeats: marks the rows that have the episode and the step of the row before.
      extras: each row's `names`, `clusters` and `times`, where the table has them.
    """

    order: np.ndarray
    first: np.ndarray
    repeats: np.ndarray
    extras: dict[str, np.ndarray]


def place_rows(sheet: Sheet, roles: Roles, options: TableOptions) -> Placement:
    """Sorts the rows into episodes, after dropping from `sheet` those that have no place."""
    given = roles.given
    extras: dict[str, np.ndarray] = {}

    def columns(flag: str) -> list[Cells]:
        return [sheet.cells(index) for index in given.get(flag, ())]

    def drop(flag: str, which: np.ndarray) -> None:
        if options.missing_id != "drop":
            columns(flag)[0].refuse(
                which,
                f"leaves the row without its --{flag}, as in {which.sum():,} row(s) in all. Fill "
                "in those cells, or add --missing_id=drop to drop the rows.",
            )
        sheet.drop(f"no {flag}", which)
        extras.update({name: values[~which] for name, values in extras.items()})

    def episodes() -> np.ndarray:
        if "episode" not in given:
            return np.arange(len(sheet))
        # Episodes are numbered by their first rows, so the file's order holds among them.
        _, firsts, codes = np.unique(extras["names"], return_index=True, return_inverse=True)
        return firsts[codes]

    if "episode" in given:
        extras["names"], void = _hash_ids(columns("episode"))
        drop("episode", void)
    if "cluster" in given:
        extras["clusters"], void = _clusters(columns("cluster"), episodes())
        drop("cluster", void)
    for flag in ("step", "time") if "episode" in given else ("time",):
        if flag in given:
            drop(flag, np.any([cells.missing for cells in columns(flag)], axis=0))
    if "time" in given:
        (cells,) = columns("time")
        extras["times"] = times.certain(cells, times.read_steps(cells, options.date_format))[1]
    episode = episodes()
    order, repeats = episode.argsort(kind="stable"), np.zeros(len(episode), bool)
    if "episode" not in given:
        sheet.report.notes.append("There is no --episode, so each row is a one-step episode.")
    elif steps := columns("step"):
        readings = [times.read_steps(cells, options.date_format) for cells in steps]
        order, repeats = times.order_rows(episode, steps, readings)
        if len(readings[0]) == 1 and "" not in readings[0]:  # Steps that are dates are times too.
            extras.setdefault("times", *readings[0].values())
    elif "time" in given:
        order, repeats = times.order_rows(episode, [cells], [{"": extras["times"]}])
    else:
        sheet.report.notes.append("There is no --step, so rows keep their order in the file.")
    first = np.append(True, np.diff(episode[order]) != 0)
    return Placement(order, first, repeats, {name: x[order] for name, x in extras.items()})


def _hash_ids(columns: list[Cells]) -> tuple[np.ndarray, np.ndarray]:
    """Hashes each row's id, which may span several columns, and marks the rows that have none."""
    texts, void = zip(*(cells.ids() for cells in columns), strict=True)
    joined = pc.binary_join_element_wise(*texts, "\x1f").cast(pa.large_string())
    encoded = joined.combine_chunks().dictionary_encode()
    hashes = layout.hash_texts(pc.utf8_normalize(encoded.dictionary, "NFC").to_pylist())
    return hashes[np.asarray(encoded.indices)], np.any(void, axis=0)


def _clusters(columns: list[Cells], episode: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each row the one cluster of its episode, and marks the episodes that have none."""
    hashes, void = _hash_ids(columns)
    source = np.full(episode.max() + 1, len(episode))
    np.minimum.at(source, episode[~void], np.flatnonzero(~void))
    shared = hashes.take(source[episode], mode="clip")
    columns[0].refuse(
        ~void & (hashes != shared),
        "is not the cluster of its episode's earlier rows, and an episode must lie in one cluster. "
        "If ids start again in each cluster, add this column to --episode.",
    )
    return shared, source[episode] == len(episode)
