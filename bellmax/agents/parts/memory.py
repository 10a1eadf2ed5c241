"""Recurrent layers, and the sequences that they are trained on."""

import abc
from typing import Any

from jax import Array

from bellmax.networks.recurrent import GRU
from bellmax.settings import Part, setting
from bellmax.spaces import limits


class Memory(Part):
    """A recurrent layer after the torso, so that the agent can use an episode's whole history.

    A value agent adds a hidden layer of the same size, which reads the torso and the RNN state.
    With a replay buffer it trains on sequences as R2D2 does (Kapturowski et al., 2019), and the
    batch size counts sequences. A subclass defines `unroll`.
    """

    size: int = setting(64, "The size of the RNN state.", at_least=1, at_most=limits.MOST_UNITS)
    sequence_steps: int = setting(
        16,
        "The length of the training sequences, over which gradients flow through the RNN.",
        at_least=1,
        at_most=limits.LONGEST_WINDOW,
        role="hyperparameter",
    )
    burn_in_steps: int = setting(
        4,
        "Burn-in: earlier steps that only refresh the stored RNN state.",
        at_least=0,
        at_most=limits.LONGEST_WINDOW,
        role="hyperparameter",
    )
    correct_returns: bool = setting(
        False,
        "Correct n-step returns for exploratory actions, by adding back their estimated regret.",
        role="hyperparameter",
    )
    priority_from_max: float = setting(
        0.9,
        "The weight (eta) of a sequence's largest TD error in its priority, against the mean "
        "error.",
        at_least=0,
        at_most=1,
        role="hyperparameter",
    )

    @property
    def window_options(self) -> dict[str, Any]:
        """The options of a replay buffer that samples such sequences."""
        lengths = {"sequence_steps": self.sequence_steps, "burn_in_steps": self.burn_in_steps}
        return lengths | {"n_step": 1, "centered": True}

    @abc.abstractmethod
    def unroll(self, inputs: Array, memory: Array, done: Array, restart: Array) -> Array:
        """Runs the layer over T steps of E episodes. It runs inside a Flax module.

        Args:
          inputs: the torso's features, [T, E, F].
          memory: the RNN state before the first step, [E, size].
          done: marks the steps after which the state is replaced, [T, E].
          restart: what replaces it, [E, size].

        Returns:
          The state after each step, before any replacement, [T, E, size].
        """


class GRUMemory(Memory, name="gru"):
    """A gated recurrent unit (Cho et al., 2014)."""

    span_steps: int = setting(
        16,
        "The longest initial time constant of the GRU's units, in steps. The shortest is 2.",
        at_least=2,
        role="hyperparameter",
    )
    overwrites_zeros: bool = setting(
        True, "Let an episode's first input overwrite the whole RNN state, even in slow units."
    )

    def unroll(self, inputs: Array, memory: Array, done: Array, restart: Array) -> Array:
        return GRU(self.size, self.span_steps, self.overwrites_zeros)(inputs, memory, done, restart)
