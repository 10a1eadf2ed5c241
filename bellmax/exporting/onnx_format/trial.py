"""Trying an ONNX model before it is handed over."""

from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from bellmax.exporting.onnx_format import interface
from bellmax.exporting.trial import BATCH_SIZES, make_up, require_close
from bellmax.policies.batches import read_observations
from bellmax.policies.policy import Policy
from bellmax.spaces.acting import choose_actions
from bellmax.spaces.spec import Spec

_ROWS = max(BATCH_SIZES)
_TOLERANCE = 1e-3  # Of an output's largest value.
_FATAL = 4  # ONNX Runtime would print each error that it raises.


def compare(model: bytes, policy: Policy, inputs: list[interface.Input]) -> None:
    """Runs `model` in ONNX Runtime at several batch sizes, and `policy` on the same observations.

    Raises:
      ValueError: if they disagree. ONNX's checker and ONNX Runtime raise errors of their own.
    """
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    spec, rng = policy.learner.spec, np.random.default_rng(0)
    obs = make_up(spec, _ROWS, rng)
    given = _feed(spec, obs, inputs, rng)
    legal = _legal(spec, obs, given.get(interface.MASK))
    unmasked: Any = [None] * _ROWS  # Says so, which spares a warning.
    memory = None
    for _ in range(2):  # A recurrent policy's second step starts from the first one's memory.
        expected = policy.predict(obs, mask=unmasked, levels=interface.LEVELS, memory=memory)
        for size in BATCH_SIZES:
            rows = {entry.name: given[entry.name][:size] for entry in inputs}
            found = dict(zip(names, session.run(names, rows), strict=True))
            for name in ("scores", "q_values", "disagreement", "quantiles", "memory"):
                if (values := getattr(expected, name)) is not None:
                    require_close(name, found.get(name), values, size, _TOLERANCE)
            _require_best(spec, found, legal[:size])
        if expected.memory is None:
            break
        given[interface.MEMORY] = expected.memory
        memory = policy.remember(given[interface.REWARD], expected.memory)


def _feed(
    spec: Spec, obs: Any, inputs: list[interface.Input], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each input at an episode's start, for raw observations, and rewards."""
    leaves = [
        [column.index(value) for value in obs[column.name]] if column.labels else obs[column.name]
        for column in spec.columns
    ] or [field.find(obs) for field in spec.fields]
    given = {
        entry.name: np.asarray(leaf, entry.dtype)
        for entry, leaf in zip(interface.observation_inputs(spec), leaves, strict=True)
    }
    for entry in inputs:
        if entry.name == interface.MASK:
            given[entry.name] = rng.random((_ROWS, *entry.shape)) < 0.6
        if entry.name == interface.MEMORY:
            given[entry.name] = np.array([entry.notes["first"]] * _ROWS, entry.dtype)
    return given | {interface.REWARD: rng.standard_normal(_ROWS, np.float32)}


def _legal(spec: Spec, obs: Any, mask: np.ndarray | None) -> np.ndarray:
    """The actions that the model may choose among, [B, A]."""
    if spec.mask_path:
        mask = spec.masks_in(read_observations(spec, obs).pack(slice(0, _ROWS)))
    if mask is None:
        return np.ones((_ROWS, sum(spec.choices)), bool)
    return mask | ~spec.allows_any(mask)[:, None]


def _require_best(spec: Spec, found: dict[str, np.ndarray], legal: np.ndarray) -> None:
    """Goes by the model's own scores, since rounding may reorder two that are almost equal."""
    indices = choose_actions(found["scores"], legal, 0, np.zeros((2, len(legal))), spec.choices)
    expected: Any = spec.action_array(indices)
    if spec.action_labels and interface.numeric_labels(spec) is None:
        expected = indices
    if spec.action_parts:
        expected = [np.hstack([part.ravel() for part in _parts(action)]) for action in expected]
    if not np.array_equal(found["action"], expected):
        raise ValueError(f"its actions are not the best legal ones, in a batch of {len(legal)}")


def _parts(action: tuple[Any, ...]) -> list[np.ndarray]:
    return [np.asarray(part) for part in jax.tree.leaves(action)]
