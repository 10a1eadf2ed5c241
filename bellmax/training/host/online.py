"""The host loop: environments and sampling run in Python, and only the agent is compiled."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from bellmax.config import Config
from bellmax.envs.base import Snapshot, abandoned
from bellmax.errors import RunError, UserError
from bellmax.hardware import device
from bellmax.replay import Replay
from bellmax.training.host import actor_checkpoints, placement, setup
from bellmax.training.host.base import HostBatchLoop
from bellmax.training.host.device_frames import FrameActor
from bellmax.training.host.extras_queue import ExtrasQueue
from bellmax.training.host.sources.base import OnlineSource
from bellmax.training.host.sources.replay import ReplaySource
from bellmax.training.host.turns import TurnTaking


class HostLoop(HostBatchLoop):
    """Trains on any environment, stepping it from Python. It writes nothing to disk.

    Iterating yields the agent's state and the metrics every `log_steps`. The next iteration may
    reuse the memory of that state's arrays (JAX buffer donation), so copy any that you keep.

        with HostLoop(config) as loop:
            for state, metrics in loop:
                ...

    Args:
      config: the run's settings, as `bellmax.configure` returns them.

    Attributes:
      envs: the training environments.
    """

    _source: OnlineSource

    def __init__(self, config: Config) -> None:
        device.current()
        config = config.in_steps()
        task = config.task()
        super().__init__(config, task, config.agent.bind(task.spec))
        self._groups = placement.count_groups(config, self.learner)
        source, updater, policy = setup.allocate(self, self._groups)
        self._learn_from(source, updater)
        self.envs = setup.open_envs(config, task, self._groups)
        self._actors = [setup.make_actor(self, updater, policy, *one) for one in self.envs.groups]
        last = self._actors[-1]
        self._actor = TurnTaking(self, updater, self._actors) if len(self._actors) > 1 else last
        self._update = last.update if isinstance(last, FrameActor) else updater.run
        self._extras: ExtrasQueue | None = None
        if self.learner.initial_extras(1) is not None:
            self._extras = ExtrasQueue(self, source, updater, self._actor)
        self._store = self._extras.add if self._extras else source.add
        self._episode_limit = config.episodes or math.inf
        self._saved_envs: list[Snapshot] = []

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        actor, updater, schedule = self._actor, self._updater, self.schedule
        actor.until_steps = min(until_steps, self.config.step_limit)
        due_step = schedule.next_cycle(updater.updates)
        while actor.steps < actor.until_steps and self.statistics.episodes < self._episode_limit:
            actor.choose_actions()
            try:
                step = actor.step_envs()
            except RunError:
                self._drop_failed_step()
                raise
            self.statistics.add(step)
            self._store(step, actor.last_states)
            while actor.steps >= due_step:
                if updater.updates == 0:
                    self._fit_normalization()
                batches, slots = self._batches.draw(self._rng, actor.steps, schedule.cycle)
                self._batches.learned(self._update(batches, slots, schedule.cycle))
                due_step = schedule.next_cycle(updater.updates)
            if pause():
                actor.stop()
        if self._extras:
            self._extras.flush()
        updater.check()

    def _drop_failed_step(self) -> None:
        """Makes everything but the environments look as it did after the previous step."""
        self._actor.steps -= self.config.num_envs
        if self._extras:
            self._extras.flush()
        self.has_lost_episodes = True

    @property
    def steps(self) -> int:
        return self._actor.steps

    @property
    def replay(self) -> Replay:
        """The replay buffer of an agent that has one."""
        if not isinstance(self._source, ReplaySource):
            raise UserError(f"The {self.config.agent.choice_name} agent has no replay buffer.")
        return self._source.replay

    def execution(self) -> dict[str, Any]:
        store = "device" if self._source.frames else "host"
        return super().execution() | {"frame_store": store, "env_groups": self._groups}

    def snapshot(self) -> dict[str, Any]:
        has_actions = self.steps > 0 and not self.has_lost_episodes
        return super().snapshot() | {
            "steps": self.steps,
            "envs": self._snapshot_envs(),
            **({"lost_episodes": True} if self.has_lost_episodes else {}),
            "tally": self.statistics.snapshot(),
            "extras": self._extras.snapshot() if self._extras else [],
            "actor": actor_checkpoints.snapshot(self._actors, with_actions=has_actions),
        }

    def first_env(self) -> Snapshot | None:
        return self.envs.first_snapshot()

    def _snapshot_envs(self) -> list[Snapshot]:
        """After a failure, environments that no longer answer keep their last saved state."""
        if not self.has_lost_episodes:
            self._saved_envs = self.envs.snapshot()
            return self._saved_envs
        with contextlib.suppress(Exception):
            self._saved_envs = self.envs.snapshot()
        return [abandoned(snapshot) for snapshot in self._saved_envs]

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._actor.steps = saved["steps"]
        if frames := self._source.frames:
            frames.seek(self.steps // self.config.num_envs)
        super().restore(saved, load_table)
        self.statistics.restore(saved["tally"])
        self._saved_envs = saved["envs"]
        restarted = self.envs.restore(self._saved_envs) | saved.get("lost_episodes", False)
        self._source.truncate(restarted)
        self.statistics.restart(restarted)
        if self._extras:
            self._extras.restore(saved.get("extras", []), restarted)
        for actor in self._actors:
            actor_checkpoints.restore(actor, saved["actor"], self.steps, restarted[actor.part])
        return int(restarted.sum())

    def close(self) -> None:
        super().close()
        self.envs.close()

    def release(self) -> None:
        if frames := self._source.frames:
            frames.array.delete()
        del self._store, self._extras, self._update
        super().release()
