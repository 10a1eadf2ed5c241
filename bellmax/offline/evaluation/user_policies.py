"""Asking a user's own function or model for its actions in logged states."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.datasets import Dataset
from bellmax.errors import UserError, describe_in_place, some
from bellmax.networks.inputs import structure
from bellmax.spaces.columns import Column, plain_name
from bellmax.spaces.spec import Spec

_TAKES_ALL = ("rows", "df")  # A function whose first parameter is so named gets all rows at once.
_CHUNK_NUMBERS = 1 << 24

_log = logging.getLogger("bellmax")


class _Row(dict):
    """A table's row. Its names ignore case, as the importer does."""

    def __missing__(self, name: Any) -> Any:
        if plain_name(name) == name:
            raise KeyError(name)
        return self[plain_name(name)]

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(plain_name(name), default)


def actions(policy: Any, name: str, dataset: Dataset, rows: np.ndarray, seed: int) -> np.ndarray:
    """Returns the index of the policy's action in each row, or -1. Probabilities are sampled."""
    spec, episodes = dataset.spec, dataset.episodes
    rng = np.random.default_rng(seed)
    size = max(1, _CHUNK_NUMBERS // int(np.prod(spec.obs_shape)))
    found = []
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        obs, mask = episodes.obs(part), episodes.mask(part)
        try:
            answers = _ask(policy, dataset, obs, mask)
        except UserError:
            raise
        except Exception as error:
            names = some([column.name for column in spec.columns])
            raise UserError(
                f"{name} failed: {describe_in_place(error)}. A function gets one row, or all of "
                "them if its parameter is named rows." + (f" They hold {names}." if names else "")
            ) from error
        if len(answers) != len(obs):
            raise UserError(f"{name} gave {len(answers):,} actions for {len(obs):,} rows.")
        found += [_hashable(_draw(one, name, rng)) for one in answers]
    labels = tuple(_hashable(spec.action(index)) for index in range(spec.num_actions))
    if not isinstance(labels[0], tuple) and any(isinstance(one, tuple) for one in found):
        raise UserError(
            f"{name} returned several numbers for a row, without their actions. Return an action "
            f"such as {spec.action(0)!r}, or their probabilities: a dict for a row, or a data "
            "frame for all."
        )
    column = Column(name="action", labels=labels)  # It also finds other spellings of a label.
    indices = {label: index for index, label in enumerate(labels)}
    indices |= {label: column.index(label) for label in set(found) - indices.keys()}
    chosen = np.array([indices[label] for label in found])
    if spec.columns and hasattr(policy, "predict") and not np.ptp(chosen):
        example = next(_each_row(spec, _columns(spec, episodes.obs(rows[:1]))))
        _log.warning(f"{name} takes one action in every row. Does it expect {example!s:.200}?")
    if examples := some(sorted(repr(label) for label, at in indices.items() if at < 0), 3):
        if (chosen < 0).all():
            raise UserError(
                f"{name} returns {examples}, and the logs have no such action. Return one such as "
                f"{spec.action(0)!r}."
            )
        _log.warning("%s returns %s, which the logs never took.", name, examples)
    return chosen


def _ask(policy: Any, dataset: Dataset, obs: Any, mask: np.ndarray | None) -> list[Any]:
    spec = dataset.spec
    raw = _columns(spec, obs) if spec.columns else jax.device_get(structure(spec, obs))
    if hasattr(policy, "predict"):
        return _as_list(policy.predict(_model_inputs(policy, raw) if spec.columns else raw))
    parameters: list[str] = []
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        parameters = list(inspect.signature(policy).parameters)
    wants_mask = "mask" in parameters[1:]
    if mask is None and wants_mask:
        mask = np.ones((len(obs), spec.num_actions), bool)
    if parameters and parameters[0] in _TAKES_ALL:
        if spec.columns:
            headers = dataset.origin.get("keys", {}).get("obs", list(raw))
            raw = _frame(dict(zip(headers, raw.values(), strict=True)))
        return _as_list(policy(raw, **({"mask": mask} if wants_mask else {})))
    if mask is not None and wants_mask:
        return [policy(row, mask=own) for row, own in zip(_each_row(spec, raw), mask, strict=True)]
    return [policy(row) for row in _each_row(spec, raw)]


def _columns(spec: Spec, obs: np.ndarray) -> dict[str, np.ndarray]:
    """Converts packed observations back to the table's own values, by column name."""
    found = {}
    for column, values in zip(spec.columns, obs.T, strict=True):
        if column.labels:
            found[column.name] = np.array(column.labels, object)[values.astype(int)]
        else:  # Converting through text keeps 0.1 from becoming 0.10000000149.
            found[column.name] = values.astype(str).astype(float)
    return found


def _each_row(spec: Spec, raw: Any) -> Iterator[Any]:
    if spec.columns:
        for values in zip(*(column.tolist() for column in raw.values()), strict=True):
            yield _Row(zip(raw, values, strict=True))
    else:
        leaves, shape = jax.tree.flatten(raw)
        for row in zip(*leaves, strict=True):
            yield jax.tree.unflatten(shape, row)


def _model_inputs(model: Any, columns: dict[str, np.ndarray]) -> Any:
    """Returns the columns that a scikit-learn model was fitted on, or else all as one array."""
    if not hasattr(model, "feature_names_in_"):
        return np.column_stack(list(columns.values()))
    if absent := [name for name in model.feature_names_in_ if plain_name(name) not in columns]:
        raise UserError(f"The model needs {some(absent)}. Import the logs with that among --obs.")
    return _frame({name: columns[plain_name(name)] for name in model.feature_names_in_})


def _frame(columns: dict[str, np.ndarray]) -> Any:
    import pandas

    return pandas.DataFrame(columns).infer_objects()


def _as_list(answers: Any) -> list[Any]:
    """Returns one answer for each row. A data frame of probabilities becomes dicts."""
    if hasattr(answers, "sort_index") and set(answers.index) == set(range(len(answers))):
        answers = answers.sort_index()  # Sorting or grouping has moved the rows, with their index.
    if hasattr(answers, "columns"):
        return answers.to_dict("records")
    return np.atleast_1d(np.asarray(answers, object)).tolist()


def _draw(answer: Any, name: str, rng: np.random.Generator) -> Any:
    """Samples an action from a dict of probabilities. Any other answer is an action already."""
    if not isinstance(answer, Mapping):
        return answer
    numbers = np.array(list(answer.values()), float)
    if not ((numbers >= 0).all() and abs(numbers.sum() - 1) < 0.01):
        raise UserError(f"{name}'s probabilities do not add up to 1: {answer!r:.60}")
    return list(answer)[(numbers.cumsum()[:-1] <= rng.random() * numbers.sum()).sum()]


def _hashable(value: Any) -> Any:
    """Converts NumPy values to Python ones, and arrays to tuples."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
