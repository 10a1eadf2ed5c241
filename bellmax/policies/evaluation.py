"""Evaluates a policy on environments that are separate from those of training."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bellmax.config import Config
from bellmax.datasets import Bridge
from bellmax.envs import Task
from bellmax.envs.atari import is_usual_game
from bellmax.envs.atari_scores import human_normalized
from bellmax.envs.base import Snapshot
from bellmax.envs.seeds import derive_seed
from bellmax.envs.statistics import EpisodeStatistics
from bellmax.errors import RunError, inessential
from bellmax.policies.policy import Policy
from bellmax.policies.video import VideoRecorder

_MOST_ENVS = 32
_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


def describe_risk(returns: Sequence[float], level: float) -> dict[str, Any]:
    """Computes the returns' quantiles, and their CVaR: the mean of the worst `level` share."""
    ordered = np.sort(returns)
    # The episode at the boundary gets a fractional weight.
    counted = np.clip(level * len(ordered) - np.arange(len(ordered)), 0, 1)
    quantiles = np.quantile(ordered, _LEVELS, method="inverted_cdf").tolist()
    return {
        "quantiles": dict(zip(map(str, _LEVELS), quantiles, strict=True)),
        "cvar": float(np.average(ordered, weights=counted)),
        "cvar_level": level,
    }


def evaluate_better_way(
    policy: Policy, play: Callable[[], dict[str, Any] | None], training_returns: Sequence[float]
) -> dict[str, Any] | None:
    """Scores a policy that may have to stay random, and sets `stochastic` to the better way.

    It plays greedily. Only if training, which samples, earns clearly more does it also play by
    sampling, and only if that is clearly better too does it count.
    """
    policy.stochastic = False
    greedy = play()
    if not greedy or not _is_clearly_above(training_returns, greedy["returns"]):
        return greedy
    policy.stochastic = True
    sampled = play()
    if sampled and not _is_clearly_above(sampled["returns"], greedy["returns"]):
        policy.stochastic = False
        return greedy
    return sampled


def _is_clearly_above(first: Sequence[float], second: Sequence[float]) -> bool:
    """Checks whether one mean exceeds another by more than two standard errors."""
    if not first:
        return False
    error = np.sqrt(np.var(first) / len(first) + np.var(second) / len(second))
    return bool(np.mean(first) - np.mean(second) > 2 * error + 1e-6 * abs(np.mean(second)))


def warn_of_hidden_state(task: Task, config: Config, trained_on: Snapshot | None) -> bool:
    """Warns if training's environment has come to differ from a new one. Returns whether it did."""
    with inessential("the comparison of training's environment with a new one"):
        seed, processes = derive_seed(config.seed, "train"), min(config.processes, 1)
        if trained_on and task.hides_state(trained_on, seed=seed, processes=processes):
            logging.getLogger("bellmax").warning(
                "A new copy of the environment does not repeat training's last episode, so "
                "evaluation may score another task. If it keeps state between episodes, as a "
                "curriculum does, give it state_dict and load_state_dict methods."
            )
            return True
    return False


def evaluate(
    policy: Policy,
    task: Task,
    config: Config,
    *,
    seed: int,
    stop: Callable[[], bool] = lambda: False,
    recorder: VideoRecorder | None = None,
    trained_on: Snapshot | None = None,
) -> dict[str, Any] | None:
    """Plays `config.eval_episodes` episodes, or returns None if `stop()` becomes true first.

    Each environment plays a fixed number of episodes, since taking the first ones to finish would
    favour short episodes. Environments take their `state_dict` from the snapshot `trained_on`.
    """
    # Only the host loop has shown that `config.num_envs` environments fit in memory.
    hosted = config.loop == "host" and not config.data
    num_envs = min(config.eval_episodes, config.num_envs if hosted else _MOST_ENVS)
    if num_envs > 1 and (task.plays_in_order or not (hosted or task.allows_copies)):
        num_envs = 1
    bridge = Bridge(task.spec, policy.learner.spec, task.name)
    memory, cap = None, config.episode_cap(task)
    quotas = [len(range(env, config.eval_episodes, num_envs)) for env in range(num_envs)]
    returns: list[float] = []
    lengths: list[int] = []
    rng, statistics = np.random.default_rng(derive_seed(seed, "ties")), EpisodeStatistics(num_envs)
    # ALE steps all the games of a group together. In a group of its own, a game can stop early.
    groups = num_envs if task.has_protocol else 1
    try:
        with task.open(
            groups=groups,
            num_envs=num_envs,
            seed=derive_seed(seed, "eval"),
            processes=min(config.processes, num_envs),
            cap_steps=cap,
            render=recorder is not None,
            carried=(trained_on or {}).get("carried", ()),
        ) as envs:
            while len(returns) < config.eval_episodes:
                if stop():
                    return None
                obs, mask = bridge.obs(envs.obs), bridge.mask(envs.mask)
                draws = rng.random((2, num_envs))
                chosen = policy.predict_packed(
                    obs, mask=mask, memory=memory, epsilon=config.eval_epsilon, draws=draws
                )
                actions = chosen.indices
                if recorder:
                    recorder.add_frame(envs, obs, memory, actions, bridge.actions)
                step = envs.step(bridge.action(actions))
                if recorder:
                    recorder.add_reward(step)
                memory = policy.forget(policy.remember(step.reward, chosen.memory), step.done)
                for env, score, length in statistics.add(step):
                    if quotas[env]:
                        quotas[env] -= 1
                        returns.append(score)
                        lengths.append(length)
                        envs.retire(np.array(quotas) == 0)
    except RunError as error:
        raise RunError(f"In evaluation: {error}") from error.__cause__
    mean = float(np.mean(returns))
    cut = sum(length >= cap for length in lengths) if cap else 0
    # The reference scores are for whole games, so they do not apply under a shorter time limit.
    is_short = cut and config.eval_episode_steps < Config.eval_episode_steps
    is_usual = task.has_protocol and is_usual_game(config.env_args)
    normalized = None if is_short or not is_usual else human_normalized(task.name, mean)
    return {
        "mean_return": mean,
        **({} if normalized is None else {"human_normalized": normalized}),
        **({"stochastic": True} if policy.stochastic else {}),
        "std_return": float(np.std(returns)),
        "mean_length": float(np.mean(lengths)),
        "cut_episodes": cut,
        "returns": returns,
        "lengths": lengths,
    }
