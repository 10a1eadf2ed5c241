"""Everything that an ONNX model computes, as a JAX function of one raw observation."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, Weights
from bellmax.exporting.onnx_format import interface
from bellmax.policies.forward import forward, has_output, observe
from bellmax.policies.memory import with_rewards
from bellmax.spaces.fields import nest
from bellmax.spaces.spec import Spec

_LARGEST = np.finfo(np.float32).max


class FloatSpec(Spec):
    """Packs an image and other fields as floats, since ONNX cannot reinterpret bytes as floats."""

    @classmethod
    def of(cls, spec: Spec) -> "FloatSpec":
        """Converts an ordinary spec."""
        fields = tuple(dataclasses.replace(field, dtype="float32") for field in spec.fields)
        kept = {entry.name: getattr(spec, entry.name) for entry in dataclasses.fields(spec)}
        return dataclasses.replace(cls(**kept), fields=fields)

    @cached_property
    def obs_shape(self) -> tuple[int, ...]:
        return (sum(field.size for field in self.fields),)

    @cached_property
    def obs_dtype(self) -> np.dtype:
        return np.dtype("float32")


def step(learner: Learner, weights: Weights, given: dict[str, Array]) -> dict[str, Array]:
    """Computes one row of each output from one row of each input, both by name.

    `action` is int32. If the actions have labels, it is the index of the label.
    """
    spec = learner.spec
    stored = _stored_values(spec, given)
    obs = jnp.concatenate(stored).reshape(1, *spec.obs_shape)
    memory = given[interface.MEMORY][None] if interface.MEMORY in given else None
    if learner.reads_rewards:
        memory = with_rewards(memory, given[interface.REWARD][None], jnp)
    has_values = has_output(learner, weights, "q_values")
    levels = jnp.array(interface.LEVELS) if has_output(learner, weights, "quantiles") else None

    found = forward(learner, weights, obs, memory, has_values, levels)
    outputs = {name: array[0] for name, array in found.items() if array is not None}
    mask = _mask_in(spec, stored) if spec.mask_path else given.get(interface.MASK)
    scores = outputs["scores"]
    if interface.NOISE in given:  # The Gumbel-max trick: the best noisy logit is a sample.
        legal = None if mask is None else (mask | ~spec.allows_any(mask))[None]
        state = observe(learner, weights, obs, memory)
        scores = learner.logits(weights, obs, mask=legal, memory=state)[0] + given[interface.NOISE]
    return {
        "action": _best_action(spec, scores, mask),
        **outputs,
        "valid": _is_valid(spec, stored, mask),
    }


def _is_valid(spec: Spec, stored: list[Array], mask: Array | None) -> Array:
    """Checks that each number is finite, each category is known, and some action is legal."""
    faults = [] if mask is None else [~spec.allows_any(mask)]
    for index, value in enumerate(stored):
        sizes: Any
        if spec.columns:  # In a table, NaN is a missing value.
            sizes, has_gaps = len(spec.columns[index].labels), True
        else:
            sizes, has_gaps = np.array(spec.fields[index].sizes), spec.fields[index].gaps
        if np.any(sizes):
            faults.append((value < 0) | (value >= np.float32(sizes)))
        elif value.dtype.kind == "f":
            faults.append(jnp.abs(value) > _LARGEST if has_gaps else ~(jnp.abs(value) < _LARGEST))
    return sum((fault.astype(jnp.float32).sum() for fault in faults), jnp.zeros(())) < 0.5


def _stored_values(spec: Spec, given: dict[str, Array]) -> list[Array]:
    """Converts each column or field to the flat form in which `Spec.pack` stores it."""
    values = [given[name].ravel() for name in interface.observation_inputs(spec)]
    for index, column in enumerate(spec.columns):
        if column.filler is not None:
            values[index] = jnp.where(jnp.isnan(values[index]), column.filler, values[index])
    for index, field in enumerate(() if spec.columns else spec.fields):
        if field.kind == "category":
            values[index] -= np.array(field.starts, np.int32)
    return [value.astype(spec.obs_dtype) for value in values]


def _mask_in(spec: Spec, stored: list[Array]) -> Array:
    """Reads the mask in one observation, [A], as `Spec.masks_in` does with NumPy."""
    leaves = {
        field.path[len(spec.mask_path) :]: jnp.ceil(value.clip(0)).astype(int).reshape(field.shape)
        for field, value in zip(spec.fields, stored, strict=True)
        if spec.holds_mask(field)
    }
    return spec.read_mask(nest(leaves), jnp)


def _best_action(spec: Spec, scores: Array, mask: Array | None) -> Array:
    """Returns the first of the best legal actions. A mask that allows no action is ignored."""
    if mask is not None:
        scores = jnp.where(mask | ~spec.allows_any(mask), scores, -jnp.inf)
    if spec.action_labels:
        return scores.argmax()
    sizes = np.array(spec.action_sizes, np.int32)
    if spec.lists_actions:
        strides = spec.num_actions // sizes.cumprod(dtype=np.int32)
        quotients = jax.lax.div(jnp.full(len(sizes), scores.argmax()), strides)
        digits = quotients - sizes * jax.lax.div(quotients, sizes)  # The converter fails on `%`.
    else:
        digits = jnp.stack([part.argmax() for part in jnp.split(scores, sizes.cumsum()[:-1])])
    elements = digits + np.array(spec.action_starts, np.int32)
    return elements if spec.action_parts else elements.reshape(spec.action_shape)
