"""Copies a trained network's weights into a fresh agent state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents import states
from bellmax.agents.alignment import Alignment, Path
from bellmax.agents.normalization import INPUTS


class Transfer(NamedTuple):
    """The result of `transfer`.

    Attributes:
      state: the agent's state, with the copied weights.
      taken: the names of the layers that were copied.
      fresh: the names of the layers that keep their random initialization.
      keeps_scaling: whether the observation normalization was copied too.
    """

    state: Any
    taken: list[str]
    fresh: list[str]
    keeps_scaling: bool


def transfer(state: Any, trained: dict[str, Any], alignment: Alignment) -> Transfer:
    """Copies each layer that fits from `trained`, which `states.to_plain` made, into `state`.

    Whatever began as a copy of the weights, such as a target network, stays a copy of them.
    """
    own, trained = states.to_plain(state.weights), alignment.fit_scaling(trained)
    copied = _copy_layers(own, trained, "params", alignment)
    _copy_layers(own, trained, "collections", alignment)
    scaler, offered = own["scaler"], trained["scaler"]
    keeps_scaling = bool(scaler and offered) and _fits(scaler["shift"], offered["shift"])
    if keeps_scaling:
        scaler |= {"shift": offered["shift"], "scale": offered["scale"]}
        inputs = (own["collections"] or {}).get(INPUTS)
        if inputs and not inputs["range"].any():
            # Without a recorded range, every feature would seem to have just begun to vary.
            size = inputs["range"].shape[1]
            shift, std = scaler["shift"][:size], 1 / scaler["scale"][:size]
            inputs["range"] = np.stack([shift - std, shift + std])
    before, after = state.weights, states.from_plain(state.weights, own)
    state = _replace_copies(state, before.params, after.params)
    state = _replace_copies(state, before.collections, after.collections)
    taken = [name for name, is_copied in copied.items() if is_copied]
    fresh = [name for name, is_copied in copied.items() if not is_copied]
    return Transfer(state._replace(weights=after), taken, fresh, keeps_scaling)


def _copy_layers(
    own: Mapping[str, Any], trained: Mapping[str, Any], root: str, alignment: Alignment
) -> dict[str, bool]:
    """Overwrites the layers of `own[root]` in place, and says for each whether it was copied.

    A layer comes from the same path if it fits. Agents nest their torsos differently, so it may
    also come from another module whose first layer fits, and which therefore reads the same input.
    """
    ours, theirs = _layers(own[root]), _layers(trained.get(root))

    def fitted(path: Path, source: Path) -> dict[str, Any] | None:
        """Returns the arrays of the layer at `source`, if they fit our layer at `path`."""
        arrays, offered = _arrays(ours[path]), theirs.get(source, {})
        found = {n: alignment.fit((root, *path, n), x, offered.get(n)) for n, x in arrays.items()}
        return found if all(_fits(arrays[name], x) for name, x in found.items()) else None

    copied = {}
    for path, layer in ours.items():
        first = min(other for other in ours if other[:-1] == path[:-1])
        elsewhere = [
            other[:-1] + path[-1:]
            for other in theirs
            if other[-1:] == first[-1:] and fitted(first, other)
        ]
        match = next(filter(None, (fitted(path, source) for source in (path, *elsewhere))), {})
        copied["/".join(path)] = bool(match)
        for name, array in match.items():
            layer[name] = jax.tree.map(lambda old, new: new.astype(old.dtype), layer[name], array)
    return copied


def _layers(tree: Any, path: Path = ()) -> dict[Path, dict[str, Any]]:
    """Returns each dict within `tree` that directly holds arrays, by its path."""
    if not isinstance(tree, dict):
        return {}
    found = {path: tree} if _arrays(tree) else {}
    for name, node in tree.items():
        found |= _layers(node, (*path, name))
    return found


def _arrays(layer: dict[str, Any]) -> dict[str, Any]:
    return {name: node for name, node in layer.items() if not isinstance(node, dict)}


def _fits(own: Any, other: Any) -> bool:
    return jax.tree.map(np.shape, own) == jax.tree.map(np.shape, other)


def _replace_copies(state: Any, old: Any, new: Any) -> Any:
    """Replaces each subtree of `state` that equals `old` with `new`."""
    structure: Any = jax.tree.structure(old)
    leaves = states.to_leaves(old)

    def is_copy(node: Any) -> bool:
        if not leaves or structure != jax.tree.structure(node):
            return False
        return all(map(np.array_equal, states.to_leaves(node), leaves))

    return jax.tree.map(lambda node: new if is_copy(node) else node, state, is_leaf=is_copy)
