"""Carries a trained network's values over to a run that scales its rewards differently."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents.base import Agent
from bellmax.agents.composed import MEMBERS, RewardAgent
from bellmax.agents.normalization import REWARDS, ROBUST, RewardStatistics

SAME_SCALE = 10  # Rewards whose sizes differ by a larger factor count as being in other units.

_LINEAR_HEADS = ("scalar", "split", "quantile", "implicit", "fractions")
_OUTPUT_LAYERS = ("actions", "value", "actions_bias", "value_bias")
_CRITIC_OUTPUT = ("critic", "value", "params", "Dense_0")


def is_same_scale(ratio: float) -> bool:
    return 1 / SAME_SCALE <= ratio <= SAME_SCALE


def return_bound(agent: Agent) -> float | None:
    """Returns the size to which the agent normalizes returns, or None if it does not."""
    return agent.normalize_returns if isinstance(agent, RewardAgent) else None


def convert(
    trained: dict[str, Any], then: Mapping[str, Any], agent: Agent
) -> tuple[dict[str, Any], float]:
    """Restates the reward statistics of `trained`, whose run had the settings `then`, for `agent`.

    Returns:
      The weights, and the factor by which their outputs must grow to mean the same returns.
    """
    collections = dict(trained.get("collections") or {})
    ratio = agent.reward_scale / then["agent.reward_scale"]
    rewards, bound = collections.get(REWARDS), return_bound(agent)
    unit = ratio * (float(rewards["unit"]) if rewards else 1)
    if not bound:
        return trained, unit
    factor = bound / then["agent.normalize_returns"] if rewards else 1.0
    powers = np.array(RewardStatistics(*np.array([1, 2, 0, 0, 1, 0])))
    fresh = {"all": np.zeros(len(powers)), "free": np.zeros(()), "best": np.zeros(())}
    rewards = fresh | (rewards or {})
    if ratio != 1:
        rewards.pop(ROBUST, None)
    collections[REWARDS] = rewards | {
        "all": rewards["all"] * ratio**powers,
        "best": np.asarray(rewards["best"] * ratio),
        "unit": np.asarray(unit / factor),
    }
    return trained | {"collections": collections}, factor


def has_linear_outputs(then: Mapping[str, Any], agent: Agent) -> bool:
    """Checks whether scaling the output layers scales all that the source's network has learned."""
    return (
        then.get("agent.head", "scalar") in _LINEAR_HEADS
        and agent.torso.gives != "action_outputs"
        and then.get("agent.risk") != "static_cvar"
        and then.get("agent.imitation") != "iql"
        and not then.get("agent.rescale_values")
        and not (then.get("agent.ensemble.prior_scale") and not _both_normalize(then, agent))
    )


def _both_normalize(then: Mapping[str, Any], agent: Agent) -> bool:
    """Checks whether both runs normalize returns. An ensemble's priors then follow the unit."""
    return bool(then.get("agent.normalize_returns") and return_bound(agent))


def scale_outputs(params: Any, factor: float) -> Any:
    """Multiplies the layers that give action values or state values."""

    def scale(keys: Any, array: np.ndarray) -> np.ndarray:
        path = tuple(name for key in keys if (name := getattr(key, "key", None)) != MEMBERS)
        is_output = path[0] in _OUTPUT_LAYERS or path[:-1] == _CRITIC_OUTPUT
        return array * factor if is_output else array

    return jax.tree.map_with_path(scale, params)


def forget_other_rewards(state: Any, agent: Agent, largest_reward: float) -> Any:
    """Restarts inherited reward statistics, unless the new task's rewards are of the same size.

    The network keeps its outputs, and so its policy. They then count in the new task's unit, as
    those of a fresh network would.
    """
    if not (rewards := state.weights.collection(REWARDS)):
        return state
    statistics = RewardStatistics(*np.asarray(rewards["all"]))
    inherited = float(statistics.largest)
    largest = min(largest_reward * agent.reward_scale, agent.reward_clip or np.inf)
    if offset := float(rewards.get(ROBUST, {}).get("offset", 0)):  # The statistics are without it.
        largest = max(abs(largest - abs(offset) * (1 - agent.gamma)), inherited)
    if inherited and is_same_scale(largest / inherited):
        return state

    def restart(keys: Any, array: Any) -> Any:
        names = [getattr(key, "key", None) for key in keys]
        return jnp.full_like(array, names[-1] == "unit") if REWARDS in names else array

    return jax.tree.map_with_path(restart, state)
