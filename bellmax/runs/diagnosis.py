"""Detects the known ways in which a run goes wrong, and suggests a setting for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.agents.parts.heads import Head
from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.policies.policy import Policy
from bellmax.settings import flatten
from bellmax.storage.history import Record
from bellmax.training.loop import Loop

_FEWEST_STEPS = 2_000  # A shorter run is a smoke test, and is not expected to learn.
_FEWEST_RECORDS = 10
_OBSERVATIONS = 64
_MOST_BEYOND_ATOMS = 0.05
_RARE_FRACTION = 0.05
_SAMPLED_STEPS = 1_000_000
_MARGIN = 3  # Soft backups legitimately exceed the largest possible return, up to this factor.


def diagnose(loop: Loop, policy: Policy, records: Sequence[Record]) -> list[str]:
    """Returns a warning for each problem that a finished run and its logged `records` show."""
    if loop.steps < _FEWEST_STEPS or not loop.updates:
        return []
    agent = flatten(loop.config.agent)
    last = next((record for record in reversed(records) if "loss" in record), {})
    return [
        *_no_signal(loop, agent, records),
        *_clipped_atoms(agent, last),
        *_rare_returns(loop.config),
        *_diverged_values(loop, agent, last),
        *_dead_network(loop, agent, policy),
    ]


def _no_signal(loop: Loop, agent: Mapping[str, Any], records: Sequence[Record]) -> Iterator[str]:
    if loop.config.agent.needs_data and "head" not in agent:  # Cloning ignores rewards.
        return
    cure = "Try a larger --steps."
    if loop.config.data:
        cure = "Check the reward column."
    elif agent.get("novelty"):
        cure = "Try a larger --agent.novelty.scale, or a larger --steps."
    elif "novelty" in agent:
        cure = "Try --agent.novelty=rnd, or a larger --steps."
    elif loop.learner.explore:
        cure = "Try --agent.explore.floor=0.3, or a larger --steps."
    returns = [record["return"] for record in records if "return" in record]
    if not loop.largest_reward:
        yield f"No reward was ever seen, so there was nothing to learn. {cure}"
    elif len(returns) >= _FEWEST_RECORDS and len(set(returns)) == 1:
        yield f"The return was always {returns[0]:g}, so no action ever did better. {cure}"


def _clipped_atoms(agent: Mapping[str, Any], last: Record) -> Iterator[str]:
    if (share := last.get("beyond_atoms", 0)) > _MOST_BEYOND_ATOMS:
        cure = "Widen --agent.head.low and --agent.head.high until they cover the returns."
        if agent.get("normalize_returns"):
            cure = "Try a lower --agent.normalize_returns."
        yield f"{share:.0%} of the returns lie beyond the atoms, so the values are cut off. {cure}"


def _rare_returns(config: Config) -> Iterator[str]:
    heads = [part for part in vars(config.agent).values() if isinstance(part, Head)]
    if not (config.data and any(head.misses_rare_returns for head in heads)):
        return
    returns = Dataset(config.data).episodes.at_most(_SAMPLED_STEPS).returns()
    sizes = np.sort(np.abs(returns - np.median(returns)))[::-1]
    if sizes[: int(_RARE_FRACTION * len(sizes))].sum() > sizes.sum() / 2:
        yield (
            f"Under {_RARE_FRACTION:.0%} of the episodes hold most of the gains or losses, and "
            "this head underweights rare outcomes. Its values are not expected returns, so it may "
            "rank actions wrongly. Use --agent=cql, dqn or qrdqn with their presets for --data."
        )


def _diverged_values(loop: Loop, agent: Mapping[str, Any], last: Record) -> Iterator[str]:
    gamma, scale = loop.config.agent.gamma, loop.config.agent.reward_scale
    if "q" not in last or gamma == 1 or not loop.largest_reward:
        return
    value, most = last["q"] / scale, loop.largest_reward / (1 - gamma)
    if abs(value) > _MARGIN * most:
        cure = "Try a lower --agent.optimizer.learning_rate"
        if most * scale < 1 and not agent.get("normalize_returns"):
            cure = "Such small rewards are lost in the network's noise. Raise --agent.reward_scale"
        elif agent.get("torso.layer_norm") is False:
            cure += ", or --agent.torso.layer_norm"
        yield (
            f"The values have diverged: their mean is {value:.3g}, and the rewards allow at most "
            f"{most:.3g} either way. {cure}."
        )


def _dead_network(loop: Loop, agent: Mapping[str, Any], policy: Policy) -> Iterator[str]:
    obs = loop.recent_observations()
    obs = obs[:: len(obs) // _OBSERVATIONS + 1]
    is_intended = agent.get("optimizer.weight_decay", 0) >= 1
    if is_intended or (obs == obs[:1]).all():
        return
    policy.weights = loop.state.weights
    scores = policy.predict_packed(obs).scores
    rounding = min(1e-6 * np.abs(scores).max(), 1e-3 * np.ptp(scores))  # Values may have an offset.
    if np.ptp(scores, axis=0).max() <= rounding:
        cure = "Try a lower --agent.optimizer.learning_rate"
        if not loop.config.agent.normalize:
            cure += ", or --agent.normalize"
        yield f"The network is dead: it gives every observation the same scores. {cure}."
