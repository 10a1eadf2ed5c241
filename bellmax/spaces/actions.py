"""Numbering the actions of a space. Exported policies include a copy of this file."""

import dataclasses
import math
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.fields import Field, nest
from bellmax.spaces.limits import MOST_LISTED_ACTIONS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActionSpec:
    """The part of a `Spec` that maps indices to actions. `Spec` describes the attributes."""

    action_sizes: tuple[int, ...]
    action_starts: tuple[int, ...] = (0,)
    action_shape: tuple[int, ...] = ()
    action_labels: tuple[Any, ...] = ()
    action_dtype: str = dataclasses.field(default="int64", compare=False)
    action_parts: tuple[Field, ...] = ()

    @cached_property
    def num_actions(self) -> int:
        """A, the number of actions that an agent chooses among."""
        return math.prod(self.action_sizes)

    @cached_property
    def lists_actions(self) -> bool:
        """Whether scores and masks have one entry per action, as they do up to 100,000 actions.

        Beyond that, they have one entry per value of each action dimension, concatenated.
        """
        return self.num_actions <= MOST_LISTED_ACTIONS

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of choices in each action dimension, or (A,) if the spec `lists_actions`."""
        return (self.num_actions,) if self.lists_actions else self.action_sizes

    def require_listed(self, what: str) -> None:
        """Raises a UserError that begins with `what`, unless the spec `lists_actions`."""
        if not self.lists_actions:
            raise UserError(
                f"{what} at most {MOST_LISTED_ACTIONS:,} actions, and this task has "
                f"{self.num_actions:,}."
            )

    def action(self, index: Any, xp: ModuleType = np) -> Any:
        """Converts an action index to the environment's own action.

        Args:
          index: from 0 to A - 1. The last action dimension varies fastest.
          xp: the array library, which is `jax.numpy` under `jit`.

        Returns:
          An integer, an array of `action_shape` and `action_dtype`, a tuple of those, or a label.
        """
        if self.action_labels:
            return self.action_labels[index]
        if not self.action_shape and self.action_dtype == "int64":
            return index + self.action_starts[0]
        digits = xp.unravel_index(index, self.action_sizes) if self.action_shape else [index]
        values = xp.array(digits) + xp.array(self.action_starts)
        leaves, start = {}, 0
        for part in self._action_leaves:
            leaf = values[start : start + part.size].reshape(part.shape)
            if part.dtype != "int64":  # JAX uses its own integer type in place of int64.
                leaf = leaf.astype(part.dtype)
            leaves[part.path] = leaf[()]
            start += part.size
        return nest(leaves)

    def action_array(self, indices: np.ndarray) -> np.ndarray:
        """Converts indices [B] to an array of actions, [B, ...]. Tuple actions are B objects."""
        if self.action_labels:
            return self._label_array[indices]
        if self.action_parts:
            return np.fromiter(map(self.action, indices), object, len(indices))
        if not self.action_shape:
            return (indices + self.action_starts[0]).astype(self.action_dtype, copy=False)
        digits = np.stack(np.unravel_index(indices, self.action_sizes), axis=1)
        values = (digits + self.action_starts).astype(self.action_dtype, copy=False)
        return values.reshape(len(indices), *self.action_shape)

    @cached_property
    def _action_leaves(self) -> tuple[Field, ...]:
        return self.action_parts or (Field(shape=self.action_shape, dtype=self.action_dtype),)

    @cached_property
    def _label_array(self) -> np.ndarray:
        is_mixed = len(set(map(type, self.action_labels))) > 1
        return np.array(self.action_labels, object if is_mixed else None)
