"""Exploration bonuses, and the count-based ones that sort observations into categories."""

import abc
import math
from typing import TYPE_CHECKING, Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import losses
from bellmax.agents.hooks import ExtraLoss, Hooks, TrainingPass
from bellmax.errors import UserError
from bellmax.networks import Scaler, flat_features
from bellmax.networks.network import Weights
from bellmax.settings import Part, setting
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.composed import ComposedLearner

_LARGEST_SURPRISE = 10


class Bonus(Hooks, Part):
    """An intrinsic reward. A subclass defines `reward_bonus`, and any other `Hooks` it needs.

    The bonus is computed afresh in each update. Reported returns never include it.
    """

    gives_bonus = True

    @abc.abstractmethod
    def reward_bonus(self, learner: "ComposedLearner", weights: Weights, obs: Array) -> Array:
        """Returns the bonus, [B], for reaching the packed observations `obs`."""


class Novelty(Bonus):
    """An exploration bonus for reaching observations of a rare category.

    Each observation falls into one of K categories, and a softmax p over K logits tracks how often
    each is reached. A step earns

        scale * clip(-log p[category] - threshold, 0, 10)

    for the category of its next observation, with p as it was before the batch. A subclass defines
    the categories through `count` and `categorize`.
    """

    owner = "novelty"

    scale: float = setting(0.0015, "The exploration bonus per nat of surprise.", above=0)
    threshold: float | None = setting(
        None,
        "Surprise below this many nats earns no bonus. none is log(K * 400 / 384) for K "
        "categories, just above that of a uniform distribution.",
    )
    rate: float = setting(2.0, "The learning rate of the model of category frequencies.", above=0)

    @abc.abstractmethod
    def count(self, spec: Spec) -> int:
        """Returns the number of categories K, or raises UserError if the task does not suit."""

    @abc.abstractmethod
    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        """Assigns each packed observation to a category from 0 to K - 1, [B]. It runs under `jit`.

        `scaler` is the agent's observation normalization, or None if it has none.
        """

    def bonus(self, logits: Array, categories: Array) -> Array:
        """Computes the bonus for reaching each of `categories`, under the model's `logits` [K]."""
        chex.assert_rank(logits, 1)
        usual = math.log(len(logits) * 400 / 384) if self.threshold is None else self.threshold
        surprise = -jax.nn.log_softmax(logits)[categories]
        return self.scale * jnp.clip(surprise - usual, 0, _LARGEST_SURPRISE)

    def learn(self, logits: Array, categories: Array) -> Array:
        """Moves the logits towards the frequencies f of a batch's `categories`.

        The result is `logits + rate * (f - softmax(logits))`, one gradient step on the
        log-likelihood.
        """
        # `bincount` would be a scatter, which is very slow on a GPU that must be deterministic.
        starts = jnp.searchsorted(jnp.sort(categories.ravel()), jnp.arange(len(logits) + 1))
        frequencies = jnp.diff(starts) / categories.size
        return logits + self.rate * (frequencies - jax.nn.softmax(logits))

    def init_variables(
        self, learner: "ComposedLearner", weights: Weights, key: Array
    ) -> tuple[Any, Any]:
        return None, {"logits": jnp.zeros(self.count(learner.spec))}

    def reward_bonus(self, learner: "ComposedLearner", weights: Weights, obs: Array) -> Array:
        categories = self.categorize(learner.spec, obs, weights.scaler)
        return self.bonus(self.own_state(weights)["logits"], categories)

    def extra_loss(
        self, learner: "ComposedLearner", current: TrainingPass, key: Array
    ) -> ExtraLoss:
        """Adds no loss, only metrics."""
        bonus = self.reward_bonus(learner, current.weights, current.batch.next_obs).mean()
        entropy = losses.categorical_entropy(self.own_state(current.weights)["logits"])
        return ExtraLoss(metrics={"novelty/bonus": bonus, "novelty/entropy": entropy})

    def after_update(
        self, learner: "ComposedLearner", state: Any, batch: Batch, key: Array, steps: Array
    ) -> Any:
        reached = self.categorize(learner.spec, batch.next_obs, state.weights.scaler)
        logits = self.learn(self.own_state(state.weights)["logits"], reached)
        return state._replace(weights=self.with_own_state(state.weights, {"logits": logits}))


class DiscreteNovelty(Novelty, name="discrete"):
    """Each value of a discrete observation is a category.

    Every field of the observation must be Discrete or MultiDiscrete. Each combination of their
    values is one category, and there may be up to 4,194,304.
    """

    def count(self, spec: Spec) -> int:
        count = math.prod(size for field in spec.fields for size in field.sizes)
        if any(field.kind != "category" for field in spec.fields) or count > limits.MOST_BUCKETS:
            raise UserError(
                f"The discrete novelty needs discrete observations with at most "
                f"{limits.MOST_BUCKETS:,} values. Use --agent.novelty=hash."
            )
        return count

    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        sizes = [size for field in spec.fields for size in field.sizes]
        return jnp.ravel_multi_index(tuple(obs.astype(jnp.int32).T), sizes, mode="clip")


class OneHotNovelty(Novelty, name="one_hot"):
    """The category is the index of the largest number in a slice of the observation.

    It suits observations that contain a one-hot vector, such as a position on a grid.
    """

    start: int = setting(0, "The flat index where the one-hot vector starts.", at_least=0)
    stop: int | None = setting(
        None, "The index just past the one-hot vector. none is the end.", at_least=1
    )

    def count(self, spec: Spec) -> int:
        size = math.prod(spec.obs_shape)
        if spec.packs_bytes or not self.start + 2 <= (self.stop or size) <= size:
            raise UserError(
                f"--agent.novelty.start and .stop must enclose two or more of the observation's "
                f"{size} numbers, which must not be mixed with images. Or use --agent.novelty=hash."
            )
        return (self.stop or size) - self.start

    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        return obs.reshape(len(obs), -1)[:, self.start : self.stop].argmax(axis=-1)


class HashNovelty(Novelty, name="hash"):
    """The category is a locality-sensitive hash of the observation.

    The network's flattened input is projected onto fixed random directions, each projection is cut
    into cells of equal width, and the cells' indices are hashed to one of K categories. Nearby
    observations tend to share a category (Datar et al., 2004). The grid has no bounds, so it suits
    any kind and range of observation.
    """

    categories: int = setting(
        256, "The number of hash buckets.", at_least=2, at_most=limits.MOST_BUCKETS
    )
    projections: int = setting(
        4, "The number of random projections to hash.", at_least=1, at_most=limits.MOST_PROJECTIONS
    )
    width: float = setting(
        2.0, "The cell width along each projection. See also --agent.normalize.", above=0
    )

    def count(self, spec: Spec) -> int:
        return self.categories

    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        x = flat_features(spec, obs, scaler)
        rng = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed for good.
        directions = rng.normal(size=(x.shape[1], self.projections)) / self.width
        cells = jnp.floor(x @ directions + rng.uniform(size=self.projections)).astype(jnp.int32)
        mixers = rng.randint(1 << 31, size=self.projections).astype(np.uint32) * 2 + 1
        code = (cells.astype(jnp.uint32) * mixers).sum(axis=-1, dtype=jnp.uint32)
        return ((code >> 8) % self.categories).astype(jnp.int32)
