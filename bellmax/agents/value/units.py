"""Wrappers that run the value update in a running unit of reward, for `normalize_returns`."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from bellmax.agents.normalization import conversion, unit_of
from bellmax.agents.value.sequences import after_burn_in, join_rows, step_weights
from bellmax.agents.value_hooks import UpdateInputs, ValueHooks
from bellmax.spaces.steps import step_discounts

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner


class UpdateStatistics(ValueHooks):
    """Updates the running statistics of rewards and observations with the sampled batch."""

    needs_whole_batch = False

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        agent, batch = learner.agent, inputs.batch
        sample = batch.obs, batch.reward, batch.discount, batch.weight
        if agent.memory or (agent.shortens_returns and batch.sequence):
            # The length of their returns varies, so the statistics are of single steps.
            steps = after_burn_in(learner, batch)
            discount = step_discounts(steps, agent.gamma, jnp)
            sample = batch.obs, steps.reward[:, 0], discount[:, 0], batch.weight
            if agent.memory:
                weight = step_weights(steps, batch.weight)
                sample = join_rows((steps.obs[:, :-1], steps.reward, discount, weight))
        online = learner.normalizer.observe(inputs.online, *sample)
        slow = inputs.slow._replace(scaler=online.scaler) if agent.target else online
        return inputs._replace(online=online, slow=slow)


class NormalizeRewards(ValueHooks):
    """Divides the rewards by the online network's unit.

    The target network keeps the unit that it was copied with, and the discounts convert from it.
    """

    needs_whole_batch = False

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        batch, unit = inputs.batch, unit_of(inputs.online)
        steps = batch.sequence and batch.sequence._replace(reward=batch.sequence.reward / unit)
        discount = batch.discount * conversion(inputs.slow, inputs.online)
        batch = batch._replace(reward=batch.reward / unit, discount=discount, sequence=steps)
        return inputs._replace(batch=batch)
