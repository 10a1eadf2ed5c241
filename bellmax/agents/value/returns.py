"""Wrappers that change a batch's n-step returns: exploration bonuses, and `n_step_stop_steps`."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from bellmax.agents.normalization import unit_of
from bellmax.agents.value.sequences import after_burn_in, n_step_sums
from bellmax.agents.value_hooks import UpdateInputs, ValueHooks
from bellmax.errors import UserError
from bellmax.spaces.steps import step_discounts

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner


class BonusRewards(ValueHooks):
    """Adds the parts' current exploration bonuses to every step that does not terminate."""

    needs_whole_batch = False

    def __init__(self, n_step: int) -> None:
        self._n_step = n_step

    def window_options(self) -> dict[str, Any]:
        return {"sequence_steps": self._n_step}

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        batch, steps = inputs.batch, inputs.batch.sequence
        if steps is None:
            raise UserError("A bonus needs `batch.sequence`, which this replay buffer leaves out.")
        bonus = learner.reward_bonus(inputs.online, steps.next_obs) * unit_of(inputs.online)
        bonus = jnp.where(steps.next_valid, bonus, 0)

        own = after_burn_in(learner, batch._replace(sequence=steps._replace(reward=bonus)))
        discounts = step_discounts(own, learner.agent.gamma, jnp)
        start = jnp.zeros((len(bonus), 1), int)
        sums, _ = n_step_sums(own.reward, discounts, start, start + self._n_step, self._n_step)
        steps = steps._replace(reward=steps.reward + bonus)
        return inputs._replace(
            batch=batch._replace(reward=batch.reward + sums[:, 0], sequence=steps)
        )


class ShorterReturns(ValueHooks):
    """Cuts the n-step returns to one step once the run has passed `n_step_stop_steps`."""

    needs_whole_batch = False

    def window_options(self) -> dict[str, Any]:
        return {"sequence_steps": 1}

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        if (batch := inputs.batch).sequence is None:
            return inputs
        steps = after_burn_in(learner, batch)
        short = batch._replace(
            reward=steps.reward[:, 0],
            discount=step_discounts(steps, learner.agent.gamma, jnp)[:, 0],
            next_obs=steps.obs[:, 1],
            next_mask=None if steps.mask is None else steps.mask[:, 1],
        )
        is_late = learner.agent.is_past_n_step(inputs.steps)
        batch = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_late, a, b), short, batch)
        return inputs._replace(batch=batch)
