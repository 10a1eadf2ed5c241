"""Checks an export of any format against the policy, on random observations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bellmax.policies.base import BasePolicy
from bellmax.policies.policy import Policy
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field, nest
from bellmax.spaces.spec import Spec

OUTPUTS = ("scores", "q_values", "disagreement", "quantiles", "memory")
_BATCH_SIZES = (1, 2, 9)  # `predict` pads each of these to a different size.
# The share of quantiles that may differ: rounding can move a categorical one by a whole atom.
_STRAY_QUANTILES = 0.1


def compare(
    policy: Policy, run: Callable[..., dict[str, Any]], levels: Sequence[float], tolerance: float
) -> None:
    """Runs an export at several batch sizes, and `policy` on one observation at a time.

    Args:
      policy: the policy that was exported.
      run: computes the export's outputs by name, from B raw observations, the memory of the last
        step (None in the first step) and that step's rewards.
      levels: the levels of the export's quantiles.
      tolerance: the error that is allowed, as a share of each output's largest value.

    Raises:
      ValueError: if they disagree. The export itself may raise anything.
    """
    rng, size = np.random.default_rng(0), max(_BATCH_SIZES)
    obs, memory = _random_observations(policy.learner.spec, size, rng), None
    for _ in range(2):  # The second step checks that a policy uses the memory of the first.
        inputs = obs, memory, rng.standard_normal(size, np.float32)
        rows = [_take(inputs, slice(row, row + 1)) for row in range(size)]
        alone = [predict_step(policy, levels, *row) for row in rows]
        expected = jax.tree.map(lambda *arrays: np.concatenate(arrays), *alone)
        for count in _BATCH_SIZES:
            found = run(*_take(inputs, slice(count)))
            for name in OUTPUTS:
                if expected[name] is not None:
                    _require_close(name, found.get(name), expected[name], count, tolerance)
        if (memory := expected["memory"]) is None:
            break


def predict_step(
    policy: BasePolicy, levels: Sequence[float], obs: Any, memory: Any, reward: np.ndarray
) -> dict[str, Any]:
    """Returns a policy's `OUTPUTS` by name, for the arguments that `compare` gives to `run`."""
    if memory is not None:
        memory = policy.remember(reward, memory)
    prediction = policy.predict(obs, mask="all", levels=levels, memory=memory)
    return {name: vars(prediction)[name] for name in OUTPUTS}


def _take(arrays: Any, rows: slice) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


def _require_close(
    name: str, found: np.ndarray | None, expected: np.ndarray, size: int, tolerance: float
) -> None:
    """Raises ValueError unless `found` is close to the first `size` rows of `expected`."""
    if found is None or found.shape != expected[:size].shape:
        raise ValueError(f"its {name} are missing, or have the wrong shape")
    margin = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
    strays = ~np.isclose(found, expected[:size], rtol=0, atol=margin, equal_nan=True)
    allowed = np.ceil(_STRAY_QUANTILES * strays.size) if name == "quantiles" else 0
    if strays.sum() > allowed:
        raise ValueError(f"its {name} differ from the policy's, in a batch of {size}")


def _random_observations(spec: Spec, size: int, rng: np.random.Generator) -> Any:
    """Draws raw observations, as a table's columns or in the form of a vector environment."""
    if spec.columns:
        return {column.name: _random_column(column, size, rng) for column in spec.columns}
    return nest({field.path: _random_field(field, size, rng) for field in spec.fields})


def _random_column(column: Column, size: int, rng: np.random.Generator) -> np.ndarray:
    if column.labels:
        return rng.choice(np.array(column.labels, object), size)
    numbers = (column.filler or 0) + rng.standard_normal(size)
    if column.span:
        numbers = rng.uniform(*column.span, size)
    has_gaps = column.filler is None
    return np.where(has_gaps & (rng.random(size) < 0.3), np.nan, numbers)


def _random_field(field: Field, size: int, rng: np.random.Generator) -> np.ndarray:
    shape = (size, *field.shape)
    if field.kind == "category":
        return (rng.integers(field.sizes, size=(size, field.size)) + field.starts).reshape(shape)
    if field.kind == "image":
        pixels = rng.random(shape, np.float32) * field.scale
        return (pixels.round() if field.dtype == "uint8" else pixels).astype(field.dtype)
    return rng.integers(2, size=shape) if field.kind == "binary" else rng.standard_normal(shape)
