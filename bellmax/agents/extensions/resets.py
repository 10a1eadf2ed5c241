"""Periodic resets: `--agent.extension=resets`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents import ComposedLearner, Extension, Weights
from bellmax.replay import Batch
from bellmax.settings import Span, setting


class PeriodicReset(Extension, name="resets"):
    """Periodically reinitialises the last layers, and shrinks and perturbs the torso.

    This restores a network's plasticity at high replay ratios (Nikishin et al., 2022; Schwarzer et
    al., 2023, https://arxiv.org/abs/2305.19452). The optimizer starts afresh too. The replay buffer
    and the target network stay, so the last layers soon relearn from them.
    """

    owner = "resets"

    period_steps: Span = setting("20%", "The span between resets.", at_least=1)
    stop_steps: Span = setting("70%", "No reset comes after this span.", at_least=1)
    keep: float = setting(
        0.5, "The share of the torso's weights that stays.", at_least=0, at_most=1
    )

    def init_variables(self, learner: ComposedLearner, weights: Weights, key: Array) -> Any:
        return None, {"periods": jnp.zeros((), jnp.int32)}

    def after_update(
        self, learner: ComposedLearner, state: Any, batch: Batch, key: Array, steps: Array
    ) -> Any:
        kept = {"torso": self.keep, "head": 0.0, "part": 1.0}
        periods = jnp.asarray(steps // int(self.period_steps), jnp.int32)

        def reset(params: Any, _: Any) -> tuple[Any, Any]:
            fresh, labels = learner.init(key), learner.label_params(params)
            params = jax.tree.map(
                lambda label, old, new: kept[label] * old + (1 - kept[label]) * new,
                labels,
                params,
                fresh.weights.params,
            )
            return params, fresh.optimizer

        is_due = (periods > self.own_state(state.weights)["periods"]) & (
            steps <= int(self.stop_steps)
        )
        trained = state.weights.params, state.optimizer
        params, optimizer = jax.lax.cond(is_due, reset, lambda *same: same, *trained)
        weights = self.with_own_state(state.weights._replace(params=params), {"periods": periods})
        return state._replace(weights=weights, optimizer=optimizer)
