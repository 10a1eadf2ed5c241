"""Putting a trained network's weights into a fresh state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents import states
from bellmax.agents.normalization import INPUTS


class Transfer(NamedTuple):
    """A state with another network's weights, and the names of its layers by where they are from.

    Attributes:
      state: the agent's.
      taken: the layers that had the same name and shapes there.
      fresh: the others.
      keeps_scaling: whether the input scaling was taken too.
    """

    state: Any
    taken: list[str]
    fresh: list[str]
    keeps_scaling: bool


def transfer(state: Any, trained: Mapping[str, Any]) -> Transfer:
    """A fresh `state` with each layer that fits it from `trained`, which are plain weights.

    Whatever began as a copy of the weights, such as a target network, stays a copy of them.
    """
    own = states.to_plain(state.weights)
    layers: dict[str, bool] = {}
    params = _merge(own["params"], trained["params"], "", layers)
    collections = _merge(own["collections"], trained.get("collections"), "", {})
    keeps_scaling = own["scaler"] is not None and _fits(own["scaler"], trained["scaler"])
    scaler = trained["scaler"] if keeps_scaling else own["scaler"]
    if keeps_scaling and INPUTS in (collections or {}) and not collections[INPUTS]["range"].any():
        # With no range on record, every feature would seem to have just begun to vary.
        size = collections[INPUTS]["range"].shape[1]
        shift, spread = scaler["shift"][:size], 1 / scaler["scale"][:size]
        collections[INPUTS] = {"range": np.stack([shift - spread, shift + spread])}
    plain = {"params": params, "scaler": scaler, "collections": collections}
    before, after = state.weights, states.from_plain(state.weights, plain)
    for old, new in ((before.params, after.params), (before.collections, after.collections)):
        state = _replace_copies(state, old, new)
    return Transfer(
        state._replace(weights=after),
        taken=[name for name, is_taken in layers.items() if is_taken],
        fresh=[name for name, is_taken in layers.items() if not is_taken],
        keeps_scaling=keeps_scaling,
    )


def _merge(own: Any, trained: Any, path: str, layers: dict[str, bool]) -> Any:
    """A layer is the arrays of one dict, which are taken together or not at all."""
    if own is None:
        return None
    trained = trained if isinstance(trained, dict) else {}
    arrays = {name: node for name, node in own.items() if not isinstance(node, dict)}
    if arrays:
        offered = {name: trained.get(name) for name in arrays}
        layers[path] = _fits(arrays, offered)
        if layers[path]:
            arrays = jax.tree.map(lambda old, new: new.astype(old.dtype), arrays, offered)
    inner = {
        name: _merge(node, trained.get(name), f"{path}/{name}".lstrip("/"), layers)
        for name, node in own.items()
        if isinstance(node, dict)
    }
    return arrays | inner


def _fits(own: Any, other: Any) -> bool:
    return jax.tree.map(np.shape, own) == jax.tree.map(np.shape, other)


def _replace_copies(state: Any, old: Any, new: Any) -> Any:
    structure: Any = jax.tree.structure(old)
    leaves = states.to_leaves(old)

    def is_copy(node: Any) -> bool:
        if not leaves or structure != jax.tree.structure(node):
            return False
        return all(map(np.array_equal, states.to_leaves(node), leaves))

    return jax.tree.map(lambda node: new if is_copy(node) else node, state, is_leaf=is_copy)
