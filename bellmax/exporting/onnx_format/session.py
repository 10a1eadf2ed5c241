"""Runs a model in ONNX Runtime, for the check against its policy."""

from typing import Any

import jax
import numpy as np
import onnxruntime

from bellmax.exporting.onnx_format import interface
from bellmax.policies.batches import read_observations
from bellmax.spaces.acting import choose_actions
from bellmax.spaces.spec import Spec

_FATAL = 4  # At a lower log level, ONNX Runtime prints each error that it raises.


class Session:
    """A model for the task `spec`, with the `inputs` of `interface.describe_inputs`."""

    def __init__(self, model: bytes, spec: Spec, inputs: interface.Tensors) -> None:
        options, providers = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
        options.log_severity_level = _FATAL
        self._session = onnxruntime.InferenceSession(model, options, providers=providers)
        self._spec, self._inputs, self._rng = spec, inputs, np.random.default_rng(0)

    def run(self, obs: Any, memory: np.ndarray | None, reward: np.ndarray) -> dict[str, Any]:
        """Computes the outputs for `trial.compare` under a random mask, and checks the actions."""
        spec, size = self._spec, len(reward)
        if memory is None and interface.MEMORY in self._inputs:
            memory = np.tile(self._inputs[interface.MEMORY]["first"], (size, 1))
        mask = np.ones((size, sum(spec.choices)), bool)
        if interface.MASK in self._inputs:
            mask = self._rng.random(mask.shape) < 0.6
        elif spec.mask_path:
            mask = spec.masks_in(read_observations(spec, obs)[:])
        given = dict(zip(interface.observation_inputs(spec), self._leaves(obs), strict=True))
        given |= {interface.MASK: mask, interface.MEMORY: memory, interface.REWARD: reward}
        # Noise this large decides the action of a policy that samples.
        given[interface.NOISE] = 1e6 * self._rng.random(mask.shape).argsort(axis=1)
        feed = {name: np.asarray(given[name], x["dtype"]) for name, x in self._inputs.items()}
        names = [output.name for output in self._session.get_outputs()]
        found = dict(zip(names, self._session.run(names, feed), strict=True))
        # The model's own scores decide, since rounding may swap two that are almost equal.
        scores: Any = feed.get(interface.NOISE, found["scores"])
        if not np.array_equal(found["action"], self._best_actions(scores, mask)):
            raise ValueError(f"its actions are not the best legal ones, in a batch of {size}")
        return found

    def _leaves(self, obs: Any) -> list[Any]:
        """Returns the values of each field or column, with indices in place of labels."""
        if not self._spec.columns:
            return [field.find(obs) for field in self._spec.fields]
        return [
            list(map(column.index, obs[column.name])) if column.labels else obs[column.name]
            for column in self._spec.columns
        ]

    def _best_actions(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        """Computes what the output `action` should be."""
        spec = self._spec
        legal = mask | ~spec.allows_any(mask)[:, None]
        indices = choose_actions(scores, legal, 0, np.zeros((2, len(legal))), spec.choices)
        if spec.action_labels and interface.numeric_labels(spec) is None:
            return indices
        actions = spec.action_array(indices)
        if spec.action_parts:
            return [np.concatenate(jax.tree.leaves(action), axis=None) for action in actions]
        return actions
