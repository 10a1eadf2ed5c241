"""Scoring a table of new rows with a policy that learned from a table."""

import contextlib
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.offline import calibration, support
from bellmax.offline.importing.options import Columns, FileOptions
from bellmax.offline.new_rows import NewRows
from bellmax.runs.reading import Trained
from bellmax.settings import override, setting
from bellmax.spaces.columns import plain_name
from bellmax.storage import files
from bellmax.storage.spreadsheets import to_csv

_RESULTS = ("action", *calibration.RESULTS, "next_best", "supported", "why_not")


class PredictOptions(FileOptions):
    """How new rows are read. Each field is also a flag of `bellmax predict`."""

    data: str | None = setting(None, "The logs that the run learned from, if they have moved.")
    mask: Columns = setting(None, "The allowed actions' columns, or 'all'; none takes the logs'.")
    episode: str | None = setting(None, "A recurrent agent's id column; none takes the logs'.")
    step: str | None = setting(None, "The column that orders an episode; none takes the logs'.")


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
      mask: the columns of allowed actions, as in `import_data`; by default the same as in the logs.
        `"all"` allows every action.
      decimal: the decimal mark, `"point"` or `"comma"`; by default it is detected.
      encoding: a text file's encoding; by default it is detected.
      sheet: a workbook's sheet; by default the one with the features.
      episode: for a recurrent agent, the column of episode ids; by default the same as in the logs.
        Each row is scored after the earlier rows of its episode.
      step: the column that orders those rows; by default the logs', or else the table's order.
      **reading: `separator`, `headerless` and `files`, as in `import_data`.

    Returns:
      A list for each column, in the rows' order. First come the table's columns that are not
      features, such as ids. Then come the `action`, its `value`, its `lead` over the `next_best`
      with a 95% interval from `lead_low` to `lead_high`, whether the logs have `supported` it
      ("yes", "no" or "unknown"), and `why_not`. Values and leads are calibrated on the run's
      held-out episodes, and are None without those or for an agent that has no values.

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
            f"{run} acts on the rewards so far, which new rows lack. With policy = "
            "bellmax.load(run), call policy.reset(), then policy.act(row) and "
            "policy.remember(reward) in turn."
        )
    policy._caveat = None  # That warning is about uncalibrated values.
    dataset = _training_data(trained, options.data)
    with contextlib.closing(NewRows(rows, options, spec)) as table:
        obs, allowed = table.observations(), table.allowed(options.mask, trained.data_origin)
        order, lengths = np.arange(len(obs)), np.ones(len(obs), int)
        if policy.learner.initial_memory(1) is not None:
            origin = {} if dataset is None else dataset.origin
            order, lengths = table.episodes(options.episode, options.step, origin)
        result = _without_clashes(table.other_columns()) or {"row": list(range(1, len(obs) + 1))}
    has_no_action = ~allowed.any(axis=1)
    allowed[has_no_action] = True
    scores = calibration.score_rows(policy, obs, allowed, order, lengths)

    why_not = np.where(has_no_action, "no action is allowed", support.unusual_cells(spec, obs))
    numbers = dict.fromkeys(calibration.RESULTS, np.full(len(obs), np.nan))
    if dataset is not None:
        record = trained.header["config"]
        training = dataset.episodes.where(~dataset.held_out_by(record["settings"]))
        why_not = np.where(why_not == "", support.why_not(training, obs, scores.action), why_not)
        numbers |= calibration.calibrate(policy, record, dataset, scores)
    labels = [*map(spec.action, range(spec.num_actions)), None]  # The index -1 gives None.
    decisions = {"action": [labels[index] for index in scores.action]}
    for name, column in numbers.items():
        decisions[name] = [None if math.isnan(x) else float(f"{x:.6g}") for x in column.tolist()]
    decisions["next_best"] = [labels[index] for index in scores.second]
    for row in np.flatnonzero(has_no_action).tolist():
        for cells in decisions.values():
            cells[row] = None
    supported = np.where(why_not != "", "no", "unknown" if dataset is None else "yes")
    result |= decisions | {"supported": supported.tolist(), "why_not": why_not.tolist()}
    if path:
        text = to_csv([list(result), *zip(*result.values(), strict=True)])
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, text.encode("utf-8-sig"))
    return result


def _checked_path(out: str | os.PathLike[str]) -> Path:
    """Refuses an output path that holds anything but an earlier result."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError("--out must be a CSV file, such as actions.csv.")
    if path.exists():
        with path.open("rb") as file:
            if not file.readline().rstrip().endswith(",".join(_RESULTS[-3:]).encode()):
                raise UserError(f"{out} already holds something else. Use another --out.")
    return path


def _training_data(trained: Trained, data: str | None) -> Dataset | None:
    record = trained.header["config"]
    try:
        dataset = Dataset(data or record["settings"]["data"])
        if dataset.fingerprint != record["fingerprint"]:
            raise UserError(f"{dataset.path} is not the data that the policy learned from.")
    except UserError as error:
        if data:
            raise
        message = f"{error} Without it, values, leads and support are unknown. Use --data."
        logging.getLogger("bellmax").warning(message)
        return None
    return dataset


def _without_clashes(columns: list[tuple[str, list[Any]]]) -> dict[str, list[Any]]:
    """Puts `input_` before each copied column's name that is taken."""
    found = {}
    for name, cells in columns:
        while plain_name(name) in _RESULTS or name in found:
            name = f"input_{name}"
        found[name] = cells
    return found
