"""Scoring a table of new rows with a policy that learned from a table."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from bellmax.datasets import Dataset
from bellmax.errors import UserError, some
from bellmax.offline import scoring, support
from bellmax.offline.importing.readers.base import FileOptions
from bellmax.offline.importing.tables.reading import read_masks, read_table
from bellmax.policies.frames import pack_table
from bellmax.runs.reading import Trained
from bellmax.settings import override, setting
from bellmax.settings.base import fields
from bellmax.spaces.columns import plain_name
from bellmax.spaces.spec import Spec
from bellmax.storage import files
from bellmax.storage.spreadsheets import to_csv

_RESULTS = ("action", "value", "lead", "lead_low", "lead_high", "next_best", "supported", "why_not")

_log = logging.getLogger("bellmax")


class PredictOptions(FileOptions):
    """How new rows are read. Each field is also a flag of `bellmax predict`."""

    data: str | None = setting(None, "The logs that the run learned from, if they have moved.")
    mask: str | list | None = setting(
        None, "The columns of allowed actions; none takes those of the logs, and 'all' allows all."
    )
    episode: str | None = setting(
        None, "For an agent with a memory, the column of episode ids; none takes that of the logs."
    )
    step: str | None = setting(
        None,
        "The column that orders an episode's rows; none takes that of the logs, if it is there.",
    )
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark; none finds it.")


def predict(
    run: str | os.PathLike[str],
    rows: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    mask: str | Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    episode: str | None = None,
    step: str | None = None,
    **reading: Any,
) -> dict[str, list[Any]]:
    """Chooses an action for each row of a table, and says how far it can be trusted.

    Args:
      run: a run that learned from a table, or its export.
      rows: any file, folder or data frame that `import_data` takes as a table.
      out: a `.csv` file for the result.
      data: the logs that the run learned from, if they have moved.
      mask: the columns of allowed actions, as in `import_data`; by default those that the logs had.
        `"all"` allows every action.
      decimal: as in `import_data`.
      encoding: likewise.
      sheet: likewise.
      episode: for an agent with a memory, the column of episode ids; by default that of the logs.
        Each row is scored after the earlier rows of its episode.
      step: the column that orders those rows; by default that of the logs, or the table's order.
      **reading: `separator`, `headerless` and `files`, as in `import_data`.

    Returns:
      Lists by name, in the rows' order: the table's columns that are no features, such as ids; and
      the `action`, its `value`, its `lead` over the `next_best` with the 95% interval from
      `lead_low` to `lead_high`, whether the logs have `supported` it ("yes", "no" or "unknown"),
      and `why_not`. Values and leads are calibrated on the run's held-out episodes. Without those,
      or for an agent without values, they are None.

    Raises:
      UserError: if the table lacks a column, or a cell cannot be read.
    """
    given = {"data": data, "mask": mask, "decimal": decimal, "encoding": encoding, "sheet": sheet}
    given |= {"episode": episode, "step": step} | reading
    options, trained = override(PredictOptions(), given), Trained.open(run)
    path, spec = None if out is None else _checked_path(out), trained.spec
    if not spec.columns:
        raise UserError(f"{run} did not learn from a table. Use bellmax.load(run).predict(obs).")
    policy = trained.policy(trained.config())
    if policy.learner.reads_rewards:
        raise UserError(
            f"{run} acts by the rewards so far, which new rows lack. With policy = "
            "bellmax.load(run), call policy.act(row) and policy.remember(reward) in turn."
        )
    policy._caveat = None  # It is about the values as they are before calibration.
    dataset = _own_data(trained, options.data)
    table = read_table(
        rows,
        expected=[column.name for column in spec.columns],
        numbers=[column.name for column in spec.columns if not column.labels],
        decimal=options.decimal,
        **{name: getattr(options, name) for name in fields(FileOptions)},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        obs = pack_table(spec.columns, table)
    for warning in caught:
        _log.warning("%s", warning.message)
    allowed = _allowed(table, options.mask, trained)
    is_stuck = allowed.sum(axis=1) == 0
    allowed[is_stuck] = True
    order, lengths = np.arange(len(table)), np.ones(len(table), int)
    if policy.learner.initial_memory(1) is not None:
        keys = dataset.origin.get("keys", {}) if dataset is not None else {}
        order, lengths = scoring.sort_into_episodes(table, options.episode, options.step, keys)
    claims = scoring.claims_for_rows(policy, obs, allowed, order, lengths)

    why_not = np.where(is_stuck, "no action is allowed", _strange_cells(spec, obs))
    numbers = dict.fromkeys(_RESULTS[1:5], np.full(len(table), np.nan))
    if dataset is not None:
        is_held_out = dataset.held_out_by(trained.header["config"]["settings"])
        doubts = support.doubts(dataset.episodes.where(~is_held_out), obs, claims.action)
        why_not = np.where(why_not == "", doubts, why_not)
        numbers |= scoring.calibrated(policy, trained, dataset, claims)
    decisions = {"action": _labels(spec, claims.action)}
    decisions |= {name: _rounded(column) for name, column in numbers.items()}
    decisions["next_best"] = _labels(spec, claims.second)
    for row in np.flatnonzero(is_stuck).tolist():
        for cells in decisions.values():
            cells[row] = None
    supported = np.where(why_not != "", "no", "unknown" if dataset is None else "yes")
    result = _other_columns(table, spec) | decisions
    result |= {"supported": supported.tolist(), "why_not": why_not.tolist()}
    if path:
        text = to_csv([list(result), *zip(*result.values(), strict=True)])
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, text.encode("utf-8-sig"))
    return result


def _checked_path(out: str | os.PathLike[str]) -> Path:
    """Only an earlier result is overwritten."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError("--out is a table. Name a file such as actions.csv.")
    if path.exists():
        with path.open("rb") as file:
            if not file.readline().rstrip().endswith(",".join(_RESULTS[-3:]).encode()):
                raise UserError(f"{out} already holds something else. Use another --out.")
    return path


def _allowed(table: pa.Table, given: Any, trained: Trained) -> np.ndarray:
    spec, columns = trained.spec, given or trained.data_origin.get("mask")
    if columns == "all" or not (columns or spec.masked):
        return np.ones((len(table), spec.num_actions), bool)
    cure = "Name the columns of allowed actions with --mask, or give --mask=all."
    if not columns:
        raise UserError(f"The policy learned with masks. {cure}")
    present = set(map(plain_name, table.column_names))
    if not given and (absent := [name for name in columns if plain_name(name) not in present]):
        raise UserError(f"The table lacks {some(absent)}, which the logs had as a mask. {cure}")
    return read_masks(table, columns, [spec.action(i) for i in range(spec.num_actions)])


def _strange_cells(spec: Spec, obs: np.ndarray) -> np.ndarray:
    """For each row, its first cell that the training data has nothing like, or ""."""
    found = np.full(len(obs), "", object)
    for column, values in reversed(list(zip(spec.columns, obs.T, strict=True))):
        if column.labels:
            found[values < 0] = f"its {column.name} is not among the logs' categories"
        else:
            found[column.is_far(values)] = f"its {column.name} is far outside the logs"
    return found


def _own_data(trained: Trained, data: str | None) -> Dataset | None:
    record = trained.header["config"]
    try:
        dataset = Dataset(data or record["settings"]["data"])
        if dataset.fingerprint != record["fingerprint"]:
            raise UserError(f"{dataset.path} is not the data that the policy learned from.")
    except UserError as error:
        if data:
            raise
        _log.warning("%s Without it, values, leads and support are unknown. Use --data.", error)
        return None
    return dataset


def _labels(spec: Spec, indices: np.ndarray) -> list[Any]:
    labels = [*map(spec.action, range(spec.num_actions)), None]
    return [labels[index] for index in indices.tolist()]


def _rounded(numbers: np.ndarray) -> list[float | None]:
    return [None if math.isnan(number) else float(f"{number:.6g}") for number in numbers.tolist()]


def _other_columns(table: pa.Table, spec: Spec) -> dict[str, list[Any]]:
    """Those that are no features. They say whose row it is, and without any its number does."""
    features, found = {column.name for column in spec.columns}, {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if plain_name(name) not in features:
            own = name
            while plain_name(own) in _RESULTS or own in found:
                own = f"input_{own}"
            found[own] = cells.to_pylist()
    return found or {"row": list(range(1, len(table) + 1))}
