"""The known ways in which a run goes wrong, and the setting to try for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.datasets import Dataset
from bellmax.policies.policy import Policy
from bellmax.training.loop import Loop

_FEWEST_STEPS = 2_000  # A shorter run is a trial, from which nobody expects a policy.
_FEWEST_RECORDS = 10
_OBSERVATIONS = 64
_MOST_BEYOND_ATOMS = 0.05
_RARE = 0.05
_SAMPLED_STEPS = 1_000_000
_MARGIN = 3  # Values may pass what rewards allow by this factor, as some backups make them.


def diagnose(loop: Loop, policy: Policy, records: Sequence[Mapping[str, Any]]) -> list[str]:
    """What seems to have gone wrong in a finished run, whose log holds these `records`."""
    if loop.steps < _FEWEST_STEPS or not loop.updates:
        return []
    last: Mapping[str, Any] = next((record for record in reversed(records) if "loss" in record), {})
    return [
        *_no_signal(loop, records),
        *_clipped_atoms(loop, last),
        *_rare_returns(loop),
        *_diverged(loop, last),
        *_dead(loop, policy),
    ]


def _no_signal(loop: Loop, records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    agent = loop.learner.agent
    if agent.needs_data and not hasattr(agent, "head"):  # A clone ignores rewards.
        return
    cure = "Check the reward column." if loop.config.data else "Try a larger --steps."
    if hasattr(agent, "novelty"):
        cure = "Try --agent.novelty=hash, or a larger --steps."
    elif loop.learner.explore and not loop.config.data:
        cure = "Try --agent.explore.floor=0.3, or a larger --steps."
    returns = [record["return"] for record in records if "return" in record]
    if not loop.largest_reward:
        yield f"No reward was ever seen, so there was nothing to learn. {cure}"
    elif len(returns) >= _FEWEST_RECORDS and len(set(returns)) == 1:
        yield f"The return was always {returns[0]:g}, so no action ever did better. {cure}"


def _clipped_atoms(loop: Loop, last: Mapping[str, Any]) -> Iterator[str]:
    if (share := last.get("beyond_atoms", 0)) > _MOST_BEYOND_ATOMS:
        cure = "Try a lower --agent.normalize_returns."
        if not loop.learner.agent.normalize_returns:
            cure = "Widen --agent.head.low and --agent.head.high until they cover the returns."
        yield f"{share:.0%} of the returns lie beyond the atoms, so the values are cut off. {cure}"


def _rare_returns(loop: Loop) -> Iterator[str]:
    head = getattr(loop.learner.agent, "head", None)
    if not (loop.config.data and head and head.misses_rare_returns):
        return
    returns = Dataset(loop.config.data).episodes.at_most(_SAMPLED_STEPS).returns()
    sizes = np.sort(np.abs(returns - np.median(returns)))[::-1]
    if sizes[: int(_RARE * len(sizes))].sum() > sizes.sum() / 2:
        yield (
            f"Under {_RARE:.0%} of the episodes hold most of the gains or losses, and this head "
            "hardly counts such rare outcomes. Its values are not the means, so it may rank "
            "actions wrongly. Use --agent=cql, dqn or qrdqn with their presets for --data."
        )


def _diverged(loop: Loop, last: Mapping[str, Any]) -> Iterator[str]:
    agent = loop.learner.agent
    if "q" not in last or agent.gamma == 1 or not loop.largest_reward:
        return
    value, most = last["q"] / agent.reward_scale, loop.largest_reward / (1 - agent.gamma)
    if abs(value) > _MARGIN * most:
        cure = "Try a lower --agent.optimizer.learning_rate"
        if not getattr(agent.torso, "layer_norm", True):
            cure += ", or --agent.torso.layer_norm"
        if most * agent.reward_scale < 1 and not getattr(agent, "normalize_returns", None):
            cure = "Rewards this small are lost beside the network's own values. Raise "
            cure += "--agent.reward_scale"
        yield (
            f"The values have diverged: their mean is {value:.3g}, and the rewards allow at most "
            f"{most:.3g} either way. {cure}."
        )


def _dead(loop: Loop, policy: Policy) -> Iterator[str]:
    obs = loop.recent_observations()
    obs = obs[:: len(obs) // _OBSERVATIONS + 1]
    is_meant = getattr(loop.learner.agent.optimizer, "weight_decay", 0) >= 1
    if is_meant or (obs == obs[:1]).all():
        return
    policy.weights = loop.state.weights
    scores = policy.predict_packed(obs).scores
    if np.ptp(scores, axis=0).max() <= 1e-6 * np.abs(scores).max():
        cure = "Try a lower --agent.optimizer.learning_rate"
        if not loop.learner.agent.normalize:
            cure += ", or --agent.normalize"
        yield f"The network is dead: it gives every observation the same scores. {cure}."
