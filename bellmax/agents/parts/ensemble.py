"""Ensembles: several value functions that disagree where the data leaves room for it."""

import abc

import jax
from jax import Array

from bellmax.settings import Part, setting
from bellmax.settings.base import MOST_COPIES


class Ensemble(Part):
    """Members that each learn from their own targets, of which one acts in each episode.

    Member k's values are `f_k + prior_scale * p_k`, where p_k is a random network that is never
    trained (Osband et al., 2018, https://arxiv.org/abs/1806.03335). A finished policy takes their
    mean. A subclass defines `weights`.
    """

    members: int = setting(10, "How many there are.", at_least=2, at_most=MOST_COPIES)
    prior_scale: float = setting(
        3.0,
        "The spread of the priors, in rewards; with normalize_returns, in typical rewards. 0 has "
        "no priors.",
        at_least=0,
    )
    shared: bool = setting(True, "The members share the torso, up to its last hidden layer.")

    @abc.abstractmethod
    def weights(self, key: Array, size: int) -> Array:
        """How much each member will learn from new steps. They are drawn once, and stored.

        Args:
          key: a JAX random key.
          size: the number of steps, E.

        Returns:
          Weights with a mean of 1, [E, members].
        """


class Bootstrap(Ensemble, name="bootstrap"):
    """Each member learns from a random share of the steps (Osband et al., 2016)."""

    mask_chance: float = setting(0.5, "That share.", above=0, at_most=1, role="hyperparameter")

    def weights(self, key: Array, size: int) -> Array:
        return jax.random.bernoulli(key, self.mask_chance, (size, self.members)) / self.mask_chance
