"""Memory: a recurrent layer after the torso, and the sequences that it learns from."""

import abc

from jax import Array

from bellmax.networks.recurrent import GRU
from bellmax.settings import Part, setting
from bellmax.settings.base import MOST_COPIES, MOST_ROWS


class Memory(Part):
    """A recurrent layer, so that values can depend on all the observations of an episode.

    It follows the torso. One more hidden layer of its own size reads both it and the torso. From a
    replay it learns as in R2D2 (Kapturowski et al., 2019), and a batch counts sequences. A subclass
    defines `unroll`.
    """

    size: int = setting(64, "The width of the memory.", at_least=1, at_most=MOST_ROWS)
    sequence_steps: int = setting(
        16,
        "Steps in a sequence, through which gradients flow.",
        at_least=1,
        at_most=MOST_COPIES,
        role="hyperparameter",
    )
    burn_in_steps: int = setting(
        4,
        "Earlier steps that only refresh the stored memory.",
        at_least=0,
        at_most=MOST_COPIES,
        role="hyperparameter",
    )
    correct_returns: bool = setting(
        False,
        "Add back what a window's later actions lost against the backup's own choice.",
        role="hyperparameter",
    )
    priority_from_max: float = setting(
        0.9,
        "A sequence's priority has this share of its largest error, and the rest of their mean.",
        at_least=0,
        at_most=1,
        role="hyperparameter",
    )

    @abc.abstractmethod
    def unroll(self, inputs: Array, memory: Array, done: Array, restart: Array) -> Array:
        """The layer over T steps of E episodes. It runs inside a Flax module.

        Args:
          inputs: the torso's features, [T, E, F].
          memory: from before the first step, [E, size].
          done: marks the steps after which the memory is replaced, [T, E].
          restart: what replaces it, [E, size].

        Returns:
          The memory after each step, before any replacement, [T, E, size].
        """


class GRUMemory(Memory, name="gru"):
    """A gated recurrent unit (Cho et al., 2014)."""

    span_steps: int = setting(
        16,
        "At first its units forget over spans from 2 steps up to this.",
        at_least=2,
        role="hyperparameter",
    )

    def unroll(self, inputs: Array, memory: Array, done: Array, restart: Array) -> Array:
        return GRU(self.size, self.span_steps, fills_blank=True)(inputs, memory, done, restart)
