"""Asking a user's own function or model for its actions in logged states."""

import contextlib
import functools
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

_TAKES_ALL = ("rows", "df")  # A first parameter of such a name gets all the rows at once.
_CHUNK_NUMBERS = 1 << 24

_log = logging.getLogger("bellmax")


class _Row(dict):
    """A table's row, whose names ignore case as the importer does."""

    def __missing__(self, name: Any) -> Any:
        if plain_name(name) == name:
            raise KeyError(name)
        return self[plain_name(name)]

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(plain_name(name), default)


def actions(rule: Any, name: str, dataset: Dataset, rows: np.ndarray, seed: int) -> np.ndarray:
    """The index of the rule's action in each of `rows`, or -1. Chances are drawn from."""
    spec, episodes = dataset.spec, dataset.episodes
    reader = _Reader(spec, name, np.random.default_rng(seed))
    size = max(1, _CHUNK_NUMBERS // int(np.prod(spec.obs_shape)))
    found = []
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        obs, mask = episodes.obs(part), episodes.mask(part)
        try:
            answers = _ask(rule, dataset, obs, mask)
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
        found += [reader.index(answer) for answer in answers]
    chosen = np.array(found)
    if spec.columns and hasattr(rule, "predict") and not np.ptp(chosen):
        example = next(_each(spec, _columns(spec, episodes.obs(rows[:1]))))
        _log.warning(
            "%s takes one action in every row. Was it fitted on such types as %.200s?",
            name,
            example,
        )
    if reader.unknown:
        examples = some(sorted(map(repr, reader.unknown)), 3)
        if (chosen < 0).all():
            raise UserError(
                f"{name} returns {examples}, and the logs have no such action. Return one such as "
                f"{spec.action(0)!r}."
            )
        _log.warning("%s returns %s, which the logs never took.", name, examples)
    return chosen


def _ask(rule: Any, dataset: Dataset, obs: Any, mask: np.ndarray | None) -> list[Any]:
    spec = dataset.spec
    raw = _columns(spec, obs) if spec.columns else jax.device_get(structure(spec, obs))
    if hasattr(rule, "predict"):
        return _listed(rule.predict(_for_model(rule, raw) if spec.columns else raw))
    parameters: list[str] = []
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        parameters = list(inspect.signature(rule).parameters)
    wants_mask = "mask" in parameters[1:]
    if mask is None and wants_mask:
        mask = np.ones((len(obs), spec.num_actions), bool)
    if parameters and parameters[0] in _TAKES_ALL:
        if spec.columns:
            headers = dataset.origin.get("keys", {}).get("obs", list(raw))
            raw = _frame(dict(zip(headers, raw.values(), strict=True)))
        return _listed(rule(raw, **({"mask": mask} if wants_mask else {})))
    if mask is not None and wants_mask:
        return [rule(row, mask=own) for row, own in zip(_each(spec, raw), mask, strict=True)]
    return [rule(row) for row in _each(spec, raw)]


def _columns(spec: Spec, obs: np.ndarray) -> dict[str, np.ndarray]:
    """A table's own values, by name."""
    found = {}
    for column, values in zip(spec.columns, obs.T, strict=True):
        if column.labels:
            found[column.name] = np.array(column.labels, object)[values.astype(int)]
        else:  # Through text, so that 0.1 is not 0.10000000149.
            found[column.name] = values.astype(str).astype(float)
    return found


def _each(spec: Spec, raw: Any) -> Iterator[Any]:
    if spec.columns:
        for values in zip(*(column.tolist() for column in raw.values()), strict=True):
            yield _Row(zip(raw, values, strict=True))
    else:
        leaves, shape = jax.tree.flatten(raw)
        for row in zip(*leaves, strict=True):
            yield jax.tree.unflatten(shape, row)


def _for_model(model: Any, columns: dict[str, np.ndarray]) -> Any:
    """The columns that a scikit-learn model was fitted on, or else all of them, as an array."""
    if not hasattr(model, "feature_names_in_"):
        return np.column_stack(list(columns.values()))
    if absent := [name for name in model.feature_names_in_ if plain_name(name) not in columns]:
        raise UserError(f"The model needs {some(absent)}. Import the logs with that among --obs.")
    return _frame({name: columns[plain_name(name)] for name in model.feature_names_in_})


def _frame(columns: dict[str, np.ndarray]) -> Any:
    import pandas

    return pandas.DataFrame(columns).infer_objects()


def _listed(answers: Any) -> list[Any]:
    """A data frame of chances becomes a dict for each row."""
    if hasattr(answers, "sort_index") and set(answers.index) == set(range(len(answers))):
        answers = answers.sort_index()  # Sorting or grouping has moved the rows, with their index.
    if hasattr(answers, "columns"):
        return answers.to_dict("records")
    return np.atleast_1d(np.asarray(answers, object)).tolist()


class _Reader:
    """From what a rule returned for one row to an index.

    Attributes:
      unknown: the actions met so far that the logs lack.
    """

    def __init__(self, spec: Spec, name: str, rng: np.random.Generator) -> None:
        self._spec, self._name, self._rng = spec, name, rng
        self.unknown: set[Any] = set()
        labels = tuple(_plain(spec.action(index)) for index in range(spec.num_actions))
        self._places = {label: index for index, label in enumerate(labels)}
        self._respelt = functools.cache(Column(name="action", labels=labels).index)
        self._is_composite = isinstance(labels[0], tuple)

    def index(self, answer: Any) -> int:
        if isinstance(answer, Mapping):
            return self.index(list(answer)[self._draw(list(answer.values()))])
        answer = _plain(answer)
        if isinstance(answer, tuple) and not self._is_composite:
            raise UserError(
                f"{self._name} returned several numbers for a row, without their actions. "
                f"Return an action such as {self._spec.action(0)!r}, or chances by action: a dict "
                "for a row, or a data frame for all."
            )
        index = self._places[answer] if answer in self._places else self._respelt(answer)
        if index < 0:
            self.unknown.add(answer)
        return index

    def _draw(self, chances: list[Any]) -> int:
        numbers = np.array(chances, float)
        if not ((numbers >= 0).all() and abs(numbers.sum() - 1) < 0.01):
            raise UserError(
                f"{self._name} returned chances that do not add up to 1: {chances!r:.60}"
            )
        return int((numbers.cumsum()[:-1] <= self._rng.random() * numbers.sum()).sum())


def _plain(value: Any) -> Any:
    """Python's own values, with tuples for arrays, so that they can be looked up."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
