"""Ensembles: several value functions that disagree where data is scarce."""

import abc

import jax
from jax import Array

from bellmax.settings import Part, setting
from bellmax.spaces import limits


class Ensemble(Part):
    """Members that each learn from their own targets, of which one acts in each episode.

    Member k's values are `f_k + prior_scale * p_k`, where p_k is a random network that is never
    trained (Osband et al., 2018, https://arxiv.org/abs/1806.03335). A finished policy takes their
    mean. A subclass defines `weights`.
    """

    members: int = setting(
        10, "The number of ensemble members.", at_least=2, at_most=limits.MOST_MEMBERS
    )
    prior_scale: float = setting(
        3.0,
        "The scale of the randomized prior functions, in reward units, or with normalize_returns "
        "in typical rewards. 0 turns them off.",
        at_least=0,
    )
    shared: bool = setting(
        True, "The ensemble's members share the torso, except its last hidden layer."
    )

    @abc.abstractmethod
    def weights(self, key: Array, size: int) -> Array:
        """Draws each member's loss weight for `size` new steps, [size, members].

        The weights have a mean of 1. They are drawn once, and stored in the replay buffer.
        """


class Bootstrap(Ensemble, name="bootstrap"):
    """Each member learns from a random subset of the steps (Osband et al., 2016)."""

    mask_chance: float = setting(
        0.5,
        "The probability that a member trains on a given step.",
        above=0,
        at_most=1,
        role="hyperparameter",
    )

    def weights(self, key: Array, size: int) -> Array:
        return jax.random.bernoulli(key, self.mask_chance, (size, self.members)) / self.mask_chance
