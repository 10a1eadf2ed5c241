"""Recording a policy's episodes as a data set."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.config import Config
from bellmax.datasets import Bridge, Dataset, Writer, layout
from bellmax.datasets.stream import Stream
from bellmax.envs import Envs
from bellmax.envs.lookup import usual_protocol
from bellmax.envs.seeds import derive_seed
from bellmax.envs.statistics import EpisodeStatistics
from bellmax.errors import UserError
from bellmax.offline.importing.scripts import Script
from bellmax.policies.policy import Policy
from bellmax.presets.choosing import has_protocol
from bellmax.runs.progress import Progress
from bellmax.runs.reading import Trained, check_changes, is_eval_setting
from bellmax.settings import Ref, Settings, flatten, override, setting
from bellmax.spaces import limits
from bellmax.spaces.acting import action_probabilities
from bellmax.storage.drafts import drafting


class CollectOptions(Settings):
    """What is recorded. Each field is also a flag of `bellmax collect`."""

    steps: int | None = setting(
        None, "Steps to record, cutting the last episode.", at_least=1, at_most=limits.MOST_STEPS
    )
    episodes: int | None = setting(
        None, "Whole episodes to record.", at_least=1, at_most=limits.MOST_STEPS
    )
    epsilon: float | None = setting(
        None, "The exploration rate; none is 0.1, or 0 for a script.", at_least=0, at_most=1
    )
    seed: int = setting(0, "The seed of the episodes and the actions.", at_least=0)

    def check(self) -> None:
        if self.steps and self.episodes:
            raise UserError("--episodes takes the place of --steps. Remove one of them.")


def collect(
    run: str | os.PathLike[str] | Policy | Callable[..., Any] | None = None,
    *,
    out: str | os.PathLike[str],
    env: Any = None,
    steps: int | None = None,
    episodes: int | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    checkpoint: str = "last",
) -> Dataset:
    """Records a trained policy, a script or, with neither, random play.

    Each action's propensity is recorded too, except for a script, where it is unknown.

    Args:
      run: a run folder, a `Policy`, or a script: a function, or its `module:name`, from a raw
        observation to an action. It also gets `info`, `mask` or `env` if it has such a parameter.
      out: a new folder for the data set.
      env: the environment; by default the run's.
      steps: how many steps to record. The last episode is truncated.
      episodes: how many whole episodes to record, in place of `steps`.
      epsilon: the probability of a random action; by default 0.1, and 0 for a script.
      seed: the seed of the episodes and the actions.
      settings: changes to the risk or the environment, as in `evaluate`.
      progress: whether to report on standard error.
      checkpoint: which of the run's checkpoints to use, as in `load`.

    Returns:
      The new data set.

    Raises:
      UserError: for bad input. No folder is left behind.
    """
    given = {"steps": steps, "episodes": episodes, "epsilon": epsilon, "seed": seed}
    options = override(CollectOptions(), given)
    changes = {**(settings or {}), **({} if env is None else {"env": env})}
    check_changes(changes)
    if "num_envs" in changes:
        raise UserError("--num_envs is not used: one environment keeps episodes whole. Remove it.")
    if not (options.steps or options.episodes):
        raise UserError("Say how much to record, with --steps or --episodes.")
    policy, epsilon = None, 0.1 if options.epsilon is None else options.epsilon
    script = as_script(run)
    if run is not None and not script:
        trained = Trained.open(typing.cast(Policy, run), checkpoint)
        policy = trained.policy(config := trained.config(changes))
    elif checkpoint != "last":
        raise UserError("--checkpoint chooses among a run's weights. Name a run, or remove it.")
    elif "env" not in changes:
        raise UserError("Name a run to record, or give --env to record a script or random play.")
    elif not script and options.epsilon not in (None, 1):
        raise UserError("--epsilon needs a run: without one, every action is random. Remove it.")
    else:
        name = str(changes["env"])
        if "ALE/" not in name and has_protocol(name, changes):  # `ALE/` ids have a default.
            changes = {"protocol": usual_protocol(name)} | changes
        config = Config.from_flat({"agent": "dqn", **changes})
        epsilon = (options.epsilon or 0.0) if script else 1.0
    task, seed = config.task(), derive_seed(options.seed, "collect")
    if not policy:
        task.refuse_flaws()
    bridge = Bridge(task.spec, policy.learner.spec if policy else task.spec, task.name)
    with (
        drafting(out, layout.MANIFEST) as folder,
        task.open(seed=seed, cap_steps=config.episode_cap(task)) as envs,
        contextlib.closing(Progress(shown=progress)) as bar,
    ):
        writer = Writer(folder, task.spec, propensities=not script)
        options = dataclasses.replace(options, epsilon=epsilon)
        names = _episode_names(config, policy, script, options)
        _record(envs, policy, script, bridge, options, Stream(writer, 1, names=names), bar)
        policy_name = config.agent.choice_name if policy else script.name if script else "random"
        protocol = {k: v for k, v in flatten(config).items() if v is not None and "protocol" in k}
        origin = {"source": "collect", "env": task.name, "policy": policy_name, "epsilon": epsilon}
        writer.finish(origin | ({"protocol": protocol} if protocol else {}))
    return Dataset(out)


def as_script(run: Any) -> Script | None:
    """Returns the script that `run` is or names, or None if `run` is a trained policy."""
    if isinstance(run, str) and ":" in run and not Path(run).expanduser().exists():
        run = Ref(run).get()
    return Script(run) if callable(run) else None


def _episode_names(
    config: Config, policy: Policy | None, script: Script | None, options: CollectOptions
) -> Iterator[int]:
    """Yields an id for each episode, hashed from its number, environment, policy and seed."""
    settings = {name: value for name, value in flatten(config).items() if is_eval_setting(name)}
    settings.pop("num_envs", None)
    player = [script and script.identity(), options.epsilon, options.seed]
    digest = hashlib.sha256(json.dumps([settings, player], sort_keys=True, default=str).encode())
    for array in jax.tree.leaves(policy.weights if policy else None):
        digest.update(np.asarray(array).tobytes())
    for number in itertools.count():
        yield int(layout.hash_texts([f"{digest.hexdigest()} {number}"])[0])


def _record(
    envs: Envs,
    policy: Policy | None,
    script: Script | None,
    bridge: Bridge,
    options: CollectOptions,
    stream: Stream,
    bar: Progress,
) -> None:
    rng = np.random.default_rng(derive_seed(options.seed, "actions"))
    statistics = EpisodeStatistics(1)
    unit, total = ("steps", options.steps) if options.steps else ("episodes", options.episodes)
    assert total and options.epsilon is not None
    counts, count = {"steps": 0, "episodes": 0}, envs.spec.num_actions
    memory = None
    while counts[unit] < total:
        scores = np.full((1, count), -np.inf)
        if policy:
            prediction = policy.predict_packed(bridge.obs(envs.obs), memory=memory)
            scores[:, bridge.actions], memory = prediction.scores, prediction.memory
        elif script:
            scores[0, script.choose(envs)] = 0
        # The action is sampled from exactly the probabilities that are recorded.
        (probabilities,) = action_probabilities(scores, envs.mask, options.epsilon)
        bounds = probabilities.cumsum()
        action = bounds.searchsorted(rng.random(1) * bounds[-1], "right")
        stream.add(step := envs.step(action), None if script else probabilities[action])
        if policy:
            memory = policy.remember(step.reward, memory)
        if statistics.add(step):
            memory = None
        counts = {"steps": counts["steps"] + 1, "episodes": statistics.episodes}
        if counts["steps"] % 64 == 0 or counts[unit] == total:
            bar.show(counts, unit, total, statistics.recent)
    stream.close()
