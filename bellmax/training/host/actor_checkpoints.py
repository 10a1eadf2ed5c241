"""Saves the actors of all groups as one, so that a run can resume with other groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bellmax.agents import states
from bellmax.training.host.actor import Actor
from bellmax.training.host.turns import join


def snapshot(actors: Sequence[Actor], *, with_actions: bool) -> dict[str, Any]:
    """Saves the actor states, and the next actions, which may predate the last update."""
    saved = {"previous": states.to_leaves(join([(one.state, one.outcome) for one in actors]))}
    if with_actions:
        chosen = []
        for actor in actors:
            actor.choose_actions()
            chosen.append((actor.wait_for_actions().astype(np.int32), actor.next_states))
        saved["chosen"] = states.to_leaves(join(chosen))
    return saved


def restore(actor: Actor, saved: Mapping[str, Any], steps: int, restarted: np.ndarray) -> None:
    """Restores one group. `restarted` marks its environments that began a new episode."""

    def load(name: str, template: Any) -> Any:
        tree = states.from_leaves(template, [leaf[actor.part] for leaf in saved[name]])
        return jax.tree.map(np.array, tree)

    actor.start_at(steps)
    actor.state, actor.outcome = load("previous", (actor.state, actor.outcome))
    if actor.outcome is not None:
        _, done = actor.outcome
        done |= restarted
    if "chosen" in saved and not restarted.any():
        template = np.zeros(len(restarted), np.int32), (actor.state, actor.state)
        actor.actions, actor.next_states = load("chosen", template)
