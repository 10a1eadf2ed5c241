"""A bonus for reaching rare kinds of observation."""

import abc
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.errors import UserError
from bellmax.networks import Scaler, flat_features
from bellmax.settings import Part, setting
from bellmax.spec import Spec

_LARGEST_SURPRISE = 10
_MOST_CATEGORIES = 1 << 22


class Novelty(Part):
    """Pays `scale * clip(-log p[category] - threshold, 0, 10)` for the observation reached.

    p is a softmax that follows the frequencies of K categories. A subclass says what they are.
    """

    scale: float = setting(0.0015, "The bonus per nat of surprise.", above=0)
    threshold: float | None = setting(
        None, "Surprise below this pays nothing; none is log(K * 400 / 384), just above uniform."
    )
    rate: float = setting(2.0, "How fast the model follows each batch's frequencies.", above=0)

    @abc.abstractmethod
    def count(self, spec: Spec) -> int:
        """K, the number of categories."""

    @abc.abstractmethod
    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        """The category, [B], of each packed observation, [B, ...]."""

    def bonus(self, logits: Array, categories: Array) -> Array:
        """The bonus of each of `categories` under the model's `logits` [K]."""
        chex.assert_rank(logits, 1)
        usual = math.log(len(logits) * 400 / 384) if self.threshold is None else self.threshold
        surprise = -jax.nn.log_softmax(logits)[categories]
        return self.scale * jnp.clip(surprise - usual, 0, _LARGEST_SURPRISE)

    def learn(self, logits: Array, categories: Array) -> Array:
        """The logits after a batch."""
        frequencies = jnp.bincount(categories.ravel(), length=len(logits)) / categories.size
        return logits + self.rate * (frequencies - jax.nn.softmax(logits))


class DiscreteNovelty(Novelty, name="discrete"):
    """Each value of a discrete observation is a category."""

    def count(self, spec: Spec) -> int:
        count = math.prod(size for field in spec.fields for size in field.sizes)
        if any(field.kind != "category" for field in spec.fields) or count > _MOST_CATEGORIES:
            raise UserError(
                f"The discrete novelty needs discrete observations with at most "
                f"{_MOST_CATEGORIES:,} values. Use --agent.novelty=hash."
            )
        return count

    def categorize(self, spec: Spec, obs: Array, scaler: Scaler | None) -> Array:
        sizes = [size for field in spec.fields for size in field.sizes]
        return jnp.ravel_multi_index(tuple(obs.astype(jnp.int32).T), sizes, mode="clip")


class OneHotNovelty(Novelty, name="one_hot"):
    """The category is the place of the largest number in a slice of the observation."""

    start: int = setting(0, "The slice's first index in the flat observation.", at_least=0)
    stop: int | None = setting(None, "The index after its last; none is the end.", at_least=1)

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
    """Cuts fixed random projections of the network's input into cells, and hashes the cell.

    Nearby observations share a category (Datar et al., 2004), however far from the start they lie.
    """

    categories: int = setting(256, "K.", at_least=2, at_most=_MOST_CATEGORIES)
    projections: int = setting(4, "Random directions.", at_least=1, at_most=256)
    width: float = setting(2.0, "A cell's width along each; see also --agent.normalize.", above=0)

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
