"""How a network's W outputs correspond to the task's A actions."""

from typing import Any

import jax
from jax import Array

from bellmax.losses.actions import select
from bellmax.networks import Torso
from bellmax.networks.value import ValueNetwork
from bellmax.spaces.spec import Spec


class Layout:
    """The usual layout, with one output for each action. `branching.py` has the others.

    Backups and action rules run on `rows`. Here a row is a step of the batch. With branching it is
    one of a step's D action dimensions.

    Attributes:
      width: W, the length of the network's action axis.
      branches: the size of each action dimension that the network scores separately.
    """

    branches: tuple[int, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self.width = spec.num_actions

    def module(self, torso: Torso, **options: Any) -> ValueNetwork:
        """Makes a `ValueNetwork` with these outputs and `options`."""
        return ValueNetwork(torso, self.width, branches=self.branches, **options)

    def read(self, outputs: Array) -> Array:
        """Converts the network's outputs, [B, W, ...], to the form that the other methods take."""
        return outputs

    def rows(self, scores: Array, mask: Array | None) -> tuple[Array, Array | None]:
        """Reshapes scores and their mask from [..., B, W] to rows, [..., B * D, A']."""
        return scores, mask

    def split_actions(self, action: Array) -> Array:
        """Converts action indices, [..., B], to the choice in each row, [..., B * D]."""
        return action

    def join_actions(self, choices: Array) -> Array:
        """Inverts `split_actions`."""
        return choices

    def total(self, terms: Array) -> Array:
        """Sums one term per row into one per step, [..., B]."""
        return terms

    def select(self, outputs: Array, action: Array) -> Array:
        """Picks the outputs of the actions taken: [..., W, *rest] and [...] give [..., *rest]."""
        return select(outputs, action)

    def for_target(self, outputs: Array, policy: Array) -> tuple[Array, Array]:
        """Converts outputs, [B, W, N], and the rows' probabilities to those of a `Target`."""
        return outputs, policy

    def one_hot(self, action: Array) -> Array:
        """Marks the outputs that belong to each action, [..., W]."""
        return jax.nn.one_hot(action, self.width)
