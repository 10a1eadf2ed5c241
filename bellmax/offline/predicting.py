"""Scoring a table of new rows with a policy that learned from a table."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from bellmax.analysis.tables import to_csv
from bellmax.columns import plain_name
from bellmax.datasets import Dataset, Episodes
from bellmax.errors import UserError, some
from bellmax.offline.evaluation import support
from bellmax.offline.importing.tables.reading import read_masks, read_table
from bellmax.policies.frames import pack_table
from bellmax.policies.prediction import Prediction
from bellmax.runs.reading import Trained
from bellmax.settings import Settings, override, setting
from bellmax.spec import Spec
from bellmax.storage import files

_RESULTS = ("action", "value", "lead", "next_best", "supported", "why_not")

_log = logging.getLogger("bellmax")


class PredictOptions(Settings):
    """How new rows are read. Each field is also a flag of `bellmax predict`."""

    data: str | None = setting(None, "The logs that the run learned from, if they have moved.")
    mask: str | list | None = setting(
        None, "The columns of allowed actions; none takes those of the logs, and 'all' allows all."
    )
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark; none finds it.")
    encoding: str | None = setting(None, "A text file's encoding; none finds it.")
    sheet: str | None = setting(None, "A workbook's sheet; none takes the one with the columns.")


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

    Returns:
      Lists by name, in the rows' order: the table's columns that are no features, such as ids; and
      the `action`, its `value`, its `lead` over the `next_best`, whether the logs have `supported`
      it ("yes", "no" or "unknown"), and `why_not`. An agent without values leaves those None.

    Raises:
      UserError: if the table lacks a column, or a cell cannot be read.
    """
    given = {"data": data, "mask": mask, "decimal": decimal, "encoding": encoding, "sheet": sheet}
    options, trained = override(PredictOptions(), given), Trained.open(run)
    path, spec = None if out is None else _checked_path(out), trained.spec
    if not spec.columns:
        raise UserError(f"{run} did not learn from a table. Use bellmax.load(run).predict(obs).")
    policy = trained.policy(trained.config())
    if policy.learner.initial_memory(1) is not None:
        raise UserError(
            f"{run} has a memory, so its rows depend on each other. With policy = "
            "bellmax.load(run), call policy.reset() for each episode, and policy.act(row) in order."
        )
    table = read_table(
        rows,
        expected=[column.name for column in spec.columns],
        numbers=[column.name for column in spec.columns if not column.labels],
        decimal=options.decimal,
        encoding=options.encoding,
        sheet=options.sheet,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        obs = pack_table(spec.columns, table)
    for warning in caught:
        _log.warning("%s", warning.message)
    allowed = _allowed(table, options.mask, trained)
    is_stuck = allowed.sum(axis=1) == 0
    allowed[is_stuck] = True
    with warnings.catch_warnings(action="ignore"):
        found = policy.predict(table, mask=allowed, seed=0)

    why_not = np.where(is_stuck, "no action is allowed", _strange_cells(spec, obs))
    if (logs := _training_episodes(trained, options.data)) is not None:
        doubts = support.doubts(logs, obs, found.indices)
        why_not = np.where(why_not == "", doubts, why_not)
    decisions = {
        name: [None if stuck else cell for cell, stuck in zip(cells, is_stuck, strict=True)]
        for name, cells in _decisions(spec, found, allowed).items()
    }
    supported = np.where(why_not != "", "no", "unknown" if logs is None else "yes")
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
            if not file.readline().rstrip().endswith(",".join(_RESULTS).encode()):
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


def _training_episodes(trained: Trained, data: str | None) -> Episodes | None:
    record = trained.header["config"]
    settings = record["settings"]
    try:
        dataset = Dataset(data or settings["data"])
        if dataset.fingerprint != record["fingerprint"]:
            raise UserError(f"{dataset.path} is not the data that the policy learned from.")
    except UserError as error:
        if data:
            raise
        _log.warning("%s Without it, `supported` is unknown. Name it with --data.", error)
        return None
    return dataset.split(settings["holdout"], fold=settings.get("fold", 0))[0]


def _decisions(spec: Spec, found: Prediction, allowed: np.ndarray) -> dict[str, list[Any]]:
    each = np.arange(len(allowed))
    others = np.where(allowed, found.scores, -np.inf)
    others[each, found.indices] = -np.inf
    second, has_second = others.argmax(axis=1), allowed.sum(axis=1) > 1
    value = lead = np.full(len(each), np.nan)
    if found.q_values is not None:
        value = found.q_values[each, found.indices]
        lead = np.where(has_second, value - found.q_values[each, second], np.nan)
    return {
        "action": found.actions.tolist(),
        "value": _rounded(value),
        "lead": _rounded(lead),
        "next_best": [
            spec.action(index) if exists else None
            for index, exists in zip(second.tolist(), has_second, strict=True)
        ],
    }


def _rounded(numbers: np.ndarray) -> list[float | None]:
    return [None if np.isnan(number) else float(f"{number:.6g}") for number in numbers.tolist()]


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
