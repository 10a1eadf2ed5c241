"""A policy's actions, values and leads for the rows of a table, with its memory of each episode."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from bellmax.datasets import Bridge, Dataset, Episodes, layout
from bellmax.errors import UserError, suggest
from bellmax.offline import calibration
from bellmax.offline.calibration import Claims
from bellmax.offline.evaluation import is_random_split
from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Question
from bellmax.policies.logged import predict_at
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained
from bellmax.spaces.columns import plain_name

_log = logging.getLogger("bellmax")


def sort_into_episodes(
    table: pa.Table, episode: str | None, step: str | None, keys: Mapping[str, Sequence[str]]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in the order of their episodes and steps, and the episodes' lengths.

    `keys` holds the logs' own `episode` and `step` columns, which serve where none is named.
    """
    headers = {plain_name(name): name for name in table.column_names}
    ids = episode.split(",") if episode else keys.get("episode", [])
    steps = [step] if step else [s for s in keys.get("step", []) if plain_name(s) in headers]
    if not ids:
        raise UserError("The agent has a memory. Name the column of episode ids with --episode.")
    for name in (*ids, *steps):
        if plain_name(name) not in headers:
            raise UserError(
                f"The agent has a memory, and the table has no column {name!r} to group or order "
                f"its rows by. Use --episode or --step. {suggest(name, table.column_names)}"
            )
    frame = table.select([headers[plain_name(name)] for name in ids]).to_pandas()
    number = frame.groupby(list(frame.columns), sort=False, dropna=False).ngroup().to_numpy()
    times = [_times(table[headers[plain_name(name)]].to_pandas(), name) for name in steps]
    return np.lexsort([*reversed(times), number]), np.bincount(number)


def _times(cells: pd.Series, name: str) -> np.ndarray:
    times = pd.to_numeric(cells, errors="coerce")
    if times.isna().any():
        times = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
    if times.isna().any():
        raise UserError(
            f"The steps in {name!r} must all be numbers, or dates such as 2024-01-31. Correct "
            "them, or sort the rows and remove that column."
        )
    return times.rank().to_numpy()


def claims_for_rows(
    policy: Policy, obs: np.ndarray, allowed: np.ndarray, order: np.ndarray, lengths: np.ndarray
) -> Claims:
    """For packed observations, which in this `order` form episodes of these `lengths`."""
    index = np.zeros(len(lengths), layout.EPISODE)
    index["start"], index["length"] = lengths.cumsum() - lengths, lengths
    arrays = {"obs": obs[order], "mask": allowed[order], "reward": np.zeros(len(obs))}
    episodes = Episodes(dataclasses.replace(policy.learner.spec, masked=True), arrays, index)
    return _claims(policy, episodes, order.argsort())[0]


def calibrated(
    policy: Policy, trained: Trained, dataset: Dataset, claims: Claims
) -> dict[str, np.ndarray]:
    """The fields of `Calibrated` by name, or nothing if the policy's claims cannot be tested."""
    if np.isnan(claims.value).all():
        return {}
    record, episodes = trained.header["config"], dataset.episodes
    is_held_out = dataset.held_out_by(record["settings"])
    held_out = episodes.where(is_held_out)
    if len(np.unique(held_out.units[held_out.index["opens"]])) < calibration.FEWEST_UNITS:
        _log.warning(
            "Too few episodes are held out to tell values and leads. Use a larger --holdout."
        )
        return {}
    question = Question.of(episodes, policy.learner.agent.gamma, None)
    others = episodes.where(~is_held_out & is_random_split(record, dataset))
    estimator = Estimator.of(held_out, question, 0, others)
    own, memory = _claims(policy, held_out, estimator.logs.rows)
    return calibration.calibrate(estimator, own, memory, claims)._asdict()


def _claims(
    policy: Policy, episodes: Episodes, rows: np.ndarray
) -> tuple[Claims, np.ndarray | None]:
    """The policy's at these `rows` of `episodes`, and its memory there."""
    wanted = ["indices", "scores", "memory"] + ["q_values"] * policy.has_values
    bridge = Bridge(episodes.spec, episodes.spec, "The table")
    found = predict_at(policy, episodes, rows, bridge, wanted)
    mask = episodes.mask(rows)
    allowed = np.ones(found["scores"].shape, bool) if mask is None else mask
    return Claims.of(found["indices"], found["scores"], found.get("q_values"), allowed), found[
        "memory"
    ]
