"""Static CVaR: maximizing the CVaR of whole-episode returns (Bäuerle and Ott, 2011).

`CVaR(G) = max_b (b - E[max(b - G, 0)] / level)`, so for a threshold b the best policy is the one
with the least expected shortfall below b. The network gets b as an input, and after each reward r,
b becomes `(b - r) / gamma`. That holds for any b, so an update pairs each step with a random
threshold, and none is stored. An episode starts from the b that is best over all start states.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import zero_where
from bellmax.agents.hooks import ExtraLoss, TrainingPass
from bellmax.agents.normalization import unit_of
from bellmax.agents.parts.heads import Evaluate, Head
from bellmax.agents.parts.risk import Risk
from bellmax.agents.value_hooks import ConditionedObs, UpdateInputs, ValueHooks
from bellmax.networks.network import Weights
from bellmax.settings import setting
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.policy import ValuePolicy

_GRID = 33  # The number of starting thresholds that are compared.
_RATE = 0.01  # The step size of the running means.
_MARGIN = 0.1  # How far the thresholds reach beyond the returns, as a fraction of their range.
_MEAN_WEIGHT = 0.01  # Where no action falls short, the mean return decides.
_STEPS = "episode_steps"  # Among a step's extras: its number in its episode, from 1.


class Thresholds(NamedTuple):
    """Running means, in the network's unit, that determine the thresholds.

    Attributes:
      low: the mean of the lowest target return in a batch.
      high: the mean of the highest.
      shortfalls: the least expected shortfall at a start state, for each point of the grid.
      batches: the number of batches counted.
      starts: the number of start states counted.
    """

    low: Array
    high: Array
    shortfalls: Array
    batches: Array
    starts: Array

    def at(self, fraction: Array | float) -> Array:
        """Returns the threshold at a `fraction` of the way through their range."""
        return self.low + self._width() * (fraction * (1 + 2 * _MARGIN) - _MARGIN)

    def fraction_of(self, threshold: Array) -> Array:
        """Inverts `at`."""
        return ((threshold - self.low) / self._width() + _MARGIN) / (1 + 2 * _MARGIN)

    def grid(self) -> Array:
        return self.at(jnp.linspace(0, 1, _GRID))

    def first(self, level: float) -> Array:
        """Returns the threshold that an episode starts from."""
        return self.grid()[jnp.argmax(self.grid() - self.shortfalls / level)]

    def _width(self) -> Array:
        return jnp.maximum(self.high - self.low, 1e-3 * jnp.abs(self.high) + 1e-20)


class StaticCVaR(ValueHooks, Risk, name="static_cvar"):
    """The CVaR of the whole episode's return, which depends on what has been earned so far.

    The agent keeps a threshold b, and takes the action with the least expected shortfall
    `max(b - return, 0)`. After each reward r, b becomes `(b - r) / gamma` (Bäuerle and Ott, 2011,
    https://doi.org/10.1007/s00186-011-0367-0). It needs a quantile head, and must be chosen for
    training. Its policy is told each reward through `Policy.remember`.
    """

    owner = "static_cvar"
    condition_size = 16
    has_own_scores = needs_action_list = changes_acting = reads_rewards = True

    level: float = setting(
        0.25, "The CVaR level: the worst fraction that counts.", above=0, at_most=1
    )

    def distort(self, tau: Array) -> Array:
        return losses.cvar(tau, self.level)

    def embed_condition(self, weights: Weights, condition: Array) -> Array:
        fraction = self._thresholds(weights).fraction_of(condition).clip(0, 1)
        return losses.cosine_embedding(fraction, self.condition_size)

    def action_scores(self, head: Head, evaluate: Evaluate) -> Array:
        # Far beyond every return, a threshold changes no choice, and would only cost precision.
        thresholds = self._thresholds(evaluate.weights)
        threshold = evaluate.obs.condition.clip(thresholds.at(-1), thresholds.at(2))
        returns = _returns(head, evaluate)
        bound = threshold[:, None] - _shortfall(returns, threshold) / self.level
        return bound + _MEAN_WEIGHT * (returns.mean(axis=-1) - bound)

    # Acting. The memory has two columns: the discounted reward so far, and the number of steps.

    def initial_memory(self, num_envs: int) -> Array:
        return jnp.zeros((num_envs, 2), jnp.float32)

    def after_step(
        self, learner: "ValuePolicy", memory: Array, reward: Array, done: Array, key: Array
    ) -> Array:
        earned, steps = memory.T
        earned += learner.agent.gamma**steps * learner.agent.shape_reward(reward)
        return zero_where(done, jnp.stack([earned, steps + 1], axis=1))

    def acting_inputs(
        self, learner: "ValuePolicy", weights: Weights, obs: Any, memory: Array | None
    ) -> ConditionedObs:
        earned, steps = (self.initial_memory(len(obs)) if memory is None else memory).T
        missing = self._thresholds(weights).first(self.level) - earned / unit_of(weights)
        return ConditionedObs(obs, missing / jnp.maximum(learner.agent.gamma**steps, 1e-20))

    # Learning.

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        zero = jnp.zeros(())
        return None, Thresholds(zero - 1, zero + 1, jnp.zeros(_GRID), zero, zero)._asdict()

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        return {_STEPS: jnp.zeros(num_envs, jnp.int32)}

    def step_extras(self, previous: dict[str, Array], memory: Any, key: Array) -> dict[str, Array]:
        return {_STEPS: previous[_STEPS] + 1}

    def prepare_batch(self, learner: "ValueLearner", inputs: UpdateInputs, key: Array) -> Batch:
        """Pairs each step with a random threshold, and its successor with the one that follows."""
        batch, fractions = inputs.batch, jax.random.uniform(key, inputs.batch.reward.shape)
        threshold = self._thresholds(inputs.online).at(fractions)
        following = (threshold - batch.reward) / jnp.where(batch.discount > 0, batch.discount, 1)
        return batch._replace(
            obs=ConditionedObs(batch.obs, threshold),
            next_obs=ConditionedObs(batch.next_obs, following),
        )

    def extra_loss(self, learner: "ValueLearner", current: TrainingPass, key: Array) -> ExtraLoss:
        """Adds no loss, but tracks the range of the target returns."""
        assert current.target
        thresholds, returns = self._thresholds(current.weights), current.target.outcomes()
        rate = jnp.maximum(_RATE, 1 / (thresholds.batches + 1))
        thresholds = thresholds._replace(
            low=thresholds.low + rate * (returns.min() - thresholds.low),
            high=thresholds.high + rate * (returns.max() - thresholds.high),
            batches=thresholds.batches + 1,
        )
        first = learner.in_reward_units(current.weights, thresholds.first(self.level))
        return ExtraLoss(metrics={"threshold": first}, state=thresholds._asdict())

    def after_update(
        self, learner: "ValueLearner", state: Any, batch: Batch, key: Array, steps: Array
    ) -> Any:
        """Tracks the shortfalls at one of the batch's start states, if it holds any."""
        weights, is_start = state.weights, batch.extras[_STEPS] == 1
        obs, mask, weight = jax.tree.map(
            lambda x: jnp.asarray(x)[is_start.argmax()][None], (batch.obs, batch.mask, batch.weight)
        )

        def least_shortfall(threshold: Array) -> Array:
            def of_member(own: Weights) -> Array:
                evaluate = learner.evaluate(own, ConditionedObs(obs, threshold[None]))
                return _shortfall(_returns(learner.agent.head, evaluate), threshold[None])

            return -losses.masked_max(-learner.mean_over_members(of_member, weights), mask=mask)[0]

        thresholds = self._thresholds(weights)
        found = jax.vmap(least_shortfall)(thresholds.grid())
        counts = is_start.any() * (1.0 if weight is None else weight[0])
        rate = counts * jnp.maximum(_RATE, 1 / (thresholds.starts + 1))
        thresholds = thresholds._replace(
            shortfalls=thresholds.shortfalls + rate * (found - thresholds.shortfalls),
            starts=thresholds.starts + counts,
        )
        return state._replace(weights=self.with_own_state(weights, thresholds._asdict()))

    def _thresholds(self, weights: Weights) -> Thresholds:
        return Thresholds(**self.own_state(weights))


def _returns(head: Head, evaluate: Evaluate) -> Array:
    """Computes quantiles, [B, A, N], at even levels, which cover a tail better than random ones."""
    return evaluate(head.levels("score", len(evaluate.obs), None))


def _shortfall(returns: Array, threshold: Array) -> Array:
    """Computes the expected shortfall, [B, A], of `returns` [B, A, N] below `threshold` [B]."""
    return jnp.maximum(threshold[:, None, None] - returns, 0).mean(axis=-1)
