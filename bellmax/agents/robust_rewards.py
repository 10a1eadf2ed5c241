"""Removes a large constant from the rewards and clips huge penalties, keeping the best policy.

Either would otherwise set the scale of the values, and hide the differences between actions.

Subtracting `offset * (1 - discount)` from each reward lowers every return by `offset`, so it is
exact (Ng et al., 1999; Naik et al., 2024). Clipping only raises rewards. A policy that is optimal
for the clipped rewards, and that never meets a clipped one, is therefore optimal for the true
rewards too. So the clip is loosened for as long as the greedy policy still meets it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_OFFSET_STDS = 10  # An offset is removed if all rewards are this many standard deviations from 0.
_ROUNDING = 1e-6  # Rewards that vary by a smaller fraction are constant.

_BINS, _BIN_FACTOR = 64, 4  # A histogram of the sizes of rewards, from 4^-32 to 4^32.
_GAP_BINS = 3  # This many empty bins separate ordinary rewards from outliers.
_ORDINARY_SHARE = 0.1  # Without a gain, ordinary rewards are at least this share of non-zero ones.
_HORIZONS = (5, 100)  # The range of horizons over which a penalty must outweigh ordinary rewards.

_RATE_PER_ROOT_STEP = 0.006  # How fast the pressure changes, times the root of the batch size.
_TOLERATED = 0.02  # The greedy action may meet the clip this often, relative to any action.
_LEAST_GREEDY = 0.1  # A smaller share of greedy steps is too noisy to divide by.
_GRACE = 4  # The pressure that an untrained network builds up before it avoids the penalty.
_OVERSHOOT = 3  # A clip that only just deters would leave the policy on the edge.
_MOST_PRESSURE = 30  # The clip's factor stays finite.


class RobustRewards(NamedTuple):
    """The state of the offset and the clip. All zeros is the initial state.

    Attributes:
      offset: the value that is subtracted from every return. The first batch fixes it.
      counts: the number of non-zero rewards in each bin of sizes.
      largest: the largest size in each bin.
      best: the highest reward.
      pressure: rises while the greedy policy meets clipped penalties, and falls while it does not.
      slack: the logarithm of the factor by which the clip has been loosened. It never falls.
      clip: the size of the largest penalty that is left as it is, or 0 before any reward.
    """

    offset: Array
    counts: Array
    largest: Array
    best: Array
    pressure: Array
    slack: Array
    clip: Array

    @classmethod
    def initial(cls) -> "RobustRewards":
        shapes = (), (_BINS,), (_BINS,), (), (), (), ()
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def apply(self, reward: Array, discount: Array) -> Array:
        """Centres and clips rewards."""
        return jnp.maximum(self._centred(reward, discount), -self.clip)

    def is_clipped(self, reward: Array, discount: Array) -> Array:
        return self._centred(reward, discount) < -self.clip

    def has_clipped(self) -> Array:
        """Checks whether any penalty so far lies beyond the clip."""
        return self.largest.max() > self.clip

    def add(
        self, reward: Array, discount: Array, *, horizon: Array, is_first: Array
    ) -> "RobustRewards":
        """Updates the offset and the clip with B rewards, whose returns span `horizon` steps."""
        state = self._replace(offset=jnp.where(is_first, _offset(reward, discount), self.offset))
        centred = state._centred(reward, discount)
        size = jnp.abs(centred)
        index = jnp.floor(jnp.log(size) / jnp.log(_BIN_FACTOR) + _BINS // 2).clip(0, _BINS - 1)
        is_in_bin = (index[:, None] == jnp.arange(_BINS)) & (size[:, None] > 0)
        state = state._replace(
            counts=self.counts + is_in_bin.sum(axis=0, dtype=jnp.float32),
            largest=jnp.maximum(self.largest, (is_in_bin * size[:, None]).max(axis=0)),
            best=jnp.maximum(self.best, centred.max()),
        )
        # Ordinary returns differ by at most this, so a larger penalty is never worth paying.
        clip = 2 * state._largest_ordinary() * jnp.clip(horizon, *_HORIZONS)
        return state._replace(clip=jnp.minimum(clip * jnp.exp(self.slack), jnp.finfo("f4").max))

    def loosened(self, is_clipped: Array, is_greedy: Array) -> "RobustRewards":
        """Loosens the clip if greedy actions keep meeting it. Both arguments are flags, [B]."""
        greedy_share = (is_clipped & is_greedy).sum() / jnp.maximum(is_clipped.sum(), 1)
        relative = jnp.minimum(greedy_share / jnp.maximum(is_greedy.mean(), _LEAST_GREEDY), 2)
        change = _RATE_PER_ROOT_STEP * is_clipped.size**0.5 * (relative - _TOLERATED)
        pressure = jnp.clip(self.pressure + is_clipped.any() * change, 0, _MOST_PRESSURE)
        pressure = pressure.astype(jnp.float32)
        slack = jnp.maximum(self.slack, _OVERSHOOT * (pressure - _GRACE))
        return self._replace(pressure=pressure, slack=slack)

    def _centred(self, reward: Array, discount: Array) -> Array:
        return reward - self.offset * (1 - discount)

    def _largest_ordinary(self) -> Array:
        """Returns the size of the largest reward below the first wide gap above all gains."""
        above = jnp.pad(self.counts, (0, _GAP_BINS))
        is_before_gap = sum(above[i : i + _BINS] for i in range(1, _GAP_BINS + 1)) == 0
        is_common = self.counts.cumsum() >= _ORDINARY_SHARE * self.counts.sum()
        is_enough = jnp.where(self.best > 0, self.largest >= self.best, is_common)
        return self.largest[(is_before_gap & is_enough & (self.counts > 0)).argmax()]


def _offset(reward: Array, discount: Array) -> Array:
    """Fits the offset that makes the rewards smallest. Returns 0 unless they become much smaller.

    Constant rewards are left alone. With them, all that matters is when episodes end.
    """
    decay = 1 - discount
    offset = (reward * decay).sum() / jnp.maximum(jnp.square(decay).sum(), 1e-12)
    left, size = jnp.std(reward - offset * decay), jnp.abs(reward).min()
    return jnp.where((_ROUNDING * size < left) & (_OFFSET_STDS * left < size), offset, 0)
