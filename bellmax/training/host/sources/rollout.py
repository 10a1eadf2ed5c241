"""Collects steps on the host into rollouts."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import RolloutLearner, states
from bellmax.config import Config
from bellmax.replay.device import Ring
from bellmax.replay.frames import FrameStore
from bellmax.spaces.steps import Rollout, Transition
from bellmax.training.host.sources.base import OnlineSource
from bellmax.training.host.turns import join
from bellmax.training.learning import Feedback
from bellmax.training.loop import CALIBRATION_STEPS

_KEPT_ROWS = 8  # Steps kept from the last rollout, as a sample of its observations.


class RolloutSource(OnlineSource):
    size_flag = batch_flag = "--agent.segment_steps or --num_envs"

    def __init__(self, learner: RolloutLearner, config: Config, *, on_device: bool = False) -> None:
        self._learner, self._num_envs = learner, config.num_envs
        spec = learner.spec
        if on_device:
            rows = learner.agent.segment_steps
            self.frames = FrameStore(spec, num_envs=self._num_envs, rows=rows, draw=self.shapes(1))
            spec = self.frames.id_spec
        self._row_shapes = Ring.shapes(spec, (self._num_envs,), learner.initial_extras(1))
        self.needs = {}
        self._rows: list[Ring] = []
        self._learned_rows: list[Ring] = []
        self._first_state, self._carry = jax.tree.map(np.array, self._initial())

    def shapes(self, count: int) -> Rollout:
        learner = self._learner
        shape = learner.agent.segment_steps, self._num_envs
        ring = Ring.shapes(learner.spec, shape, learner.initial_extras(1))
        return jax.eval_shape(lambda ring: _as_draw(ring, *self._initial()), ring)

    def add(self, step: Transition, actor_states: list[Any], extras: Any = None) -> None:
        if not self._rows:
            self._first_state = join(actor_states)
        self._rows.append(Ring(step._replace(metrics=()), extras))

    def observations(self) -> np.ndarray:
        if not (rows := self._rows or self._learned_rows):
            return np.zeros(0)
        obs = np.concatenate([row.steps.obs for row in rows])
        obs = obs[:: len(obs) // CALIBRATION_STEPS + 1]
        return self.frames.read(obs) if self.frames else obs

    def draw(self, random: Any, steps: int, count: int | None) -> tuple[Rollout, None]:
        return _as_draw(self._stacked(), self._first_state, self._carry), None

    def learned(self, feedback: Feedback) -> None:
        self._learned_rows = self._rows[-_KEPT_ROWS:]
        self._rows, self._carry = [], jax.tree.map(np.array, feedback.carry)

    def snapshot(self) -> dict[str, Any]:
        steps, extras = self._stacked()
        if self.frames:
            steps = _map_observations(self.frames.read, steps)
        start = states.to_leaves((self._first_state, self._carry))
        return {"rollout": {"steps": steps._asdict(), "extras": extras, "start": start}}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        rollout = saved["rollout"]
        start = states.from_leaves(self._initial(), rollout["start"])
        self._first_state, self._carry = jax.tree.map(np.array, start)
        steps = Transition(**rollout["steps"])._replace(metrics=())
        if self.frames:
            steps = _map_observations(self.frames.add_observations, steps)
        ring = Ring(steps, rollout.get("extras"))
        self._rows = [jax.tree.map(lambda x, t=t: x[t], ring) for t in range(len(steps.action))]

    def truncate(self, which: np.ndarray) -> None:
        if not self._rows:
            self._carry = self._learner.forget(self._carry, which)
            return
        last, extras = self._rows[-1]
        last = last._replace(truncated=last.truncated | which, done=last.done | which)
        self._rows[-1] = Ring(last, extras)

    def _initial(self) -> tuple[Any, Any]:
        actor_state = self._learner.initial_actor_state(self._num_envs)
        return actor_state, self._learner.initial_carry(self._num_envs)

    def _stacked(self) -> Ring:
        def stack(row: jax.ShapeDtypeStruct, *values: np.ndarray) -> np.ndarray:
            return np.array(values, row.dtype).reshape(-1, *row.shape)

        return jax.tree.map(stack, self._row_shapes, *self._rows)


def _map_observations(
    function: Callable[[np.ndarray], np.ndarray], steps: Transition
) -> Transition:
    return steps._replace(obs=function(steps.obs), next_obs=function(steps.next_obs))


def _as_draw(ring: Ring, actor_state: Any, carry: Any) -> Rollout:
    """Returns the rollout as a stack of one batch, since a cycle has only one update."""
    rollout = Rollout(ring.steps, actor_state, carry, extras=ring.extras)
    return jax.tree.map(lambda x: x[None], rollout)
