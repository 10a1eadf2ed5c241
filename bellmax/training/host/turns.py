"""Several groups of environments that take turns, so that some step while others choose."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bellmax.envs.groups import join_steps
from bellmax.spaces.steps import Transition
from bellmax.training.host.actor import Actor


def take_turns(
    actors: Sequence[Actor], steps: int, episodes: int, *, must_wait: bool, goes_on: bool
) -> Transition:
    """Steps every group. Each but the last chooses its next actions while the others still step.

    Args:
      actors: one for each group.
      steps: the run's step count after this step.
      episodes: the number of finished episodes.
      must_wait: the next actions must wait for an update, as the first ones of a rollout do.
      goes_on: another step is sure to follow, so a group may start it in the background.
    """
    row, transitions = steps // actors[-1].part.stop, []
    for actor in actors:
        transitions.append(actor.step(row))
        if actor is not actors[-1] and not must_wait:
            actor.choose(steps, episodes)
            if goes_on:
                actor.start_early()
    obs = np.concatenate([step.obs for step in transitions])
    return join_steps([step._replace(obs=None) for step in transitions], obs)


def join(parts: Sequence[Any]) -> Any:
    """Concatenates the groups' trees of arrays on the host."""
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def snapshot(actors: Sequence[Actor]) -> dict[str, Any]:
    """Saves all groups as one, so that a run can resume with another number of groups."""
    each = [actor.snapshot() for actor in actors]
    names = [name for name in each[0] if all(name in saved for saved in each)]
    return {name: join([saved[name] for saved in each]) for name in names}
