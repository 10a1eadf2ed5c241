"""All that an ONNX model computes, as a JAX function of one raw observation."""

import dataclasses
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, Weights
from bellmax.exporting.onnx_format import interface
from bellmax.policies.forward import forward, has_output
from bellmax.policies.memory import with_rewards
from bellmax.spaces.fields import nest
from bellmax.spaces.spec import Spec


class FloatSpec(Spec):
    """Packs a picture and other fields as floats, since ONNX cannot read floats among bytes."""

    @classmethod
    def of(cls, spec: Spec) -> "FloatSpec":
        """The one for the same task."""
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
    """One row of each output by name, from one row of each input.

    `action` is int32, and for an action with a label it is the index.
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
    return {"action": _best_action(spec, outputs["scores"], mask), **outputs}


def _stored_values(spec: Spec, given: dict[str, Array]) -> list[Array]:
    """Each column or field, flat, as `Spec.pack` stores it."""
    values = [given[entry.name].ravel() for entry in interface.observation_inputs(spec)]
    for place, column in enumerate(spec.columns):
        if column.filler is not None:
            values[place] = jnp.where(jnp.isnan(values[place]), column.filler, values[place])
    for place, field in enumerate(() if spec.columns else spec.fields):
        if field.kind == "category":
            values[place] -= np.array(field.starts, np.int32)
    return [value.astype(spec.obs_dtype) for value in values]


def _mask_in(spec: Spec, stored: list[Array]) -> Array:
    """`Spec.masks_in` for one observation, [A]."""
    leaves = {
        field.path[len(spec.mask_path) :]: jnp.ceil(value.clip(0)).astype(int).reshape(field.shape)
        for field, value in zip(spec.fields, stored, strict=True)
        if spec.holds_mask(field)
    }
    return spec.read_mask(nest(leaves), jnp)


def _best_action(spec: Spec, scores: Array, mask: Array | None) -> Array:
    """The first of the best legal actions. A mask that allows none is ignored."""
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
