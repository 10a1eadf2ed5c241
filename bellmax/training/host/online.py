"""The host loop: environments and replay in Python, the agent compiled."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.agents import states
from bellmax.agents.base import ReplayLearner
from bellmax.config import Config
from bellmax.envs import Envs
from bellmax.envs.seeds import derive_seed
from bellmax.errors import RunError, UserError
from bellmax.hardware import device, hosts, memory
from bellmax.replay import Replay
from bellmax.training.extras import RunningExtras
from bellmax.training.host import placement, turns
from bellmax.training.host.actor import Actor
from bellmax.training.host.base import HostBatchLoop
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.launcher import Launcher
from bellmax.training.host.shared_envs import SharedEnvs
from bellmax.training.host.shared_launcher import SharedLauncher
from bellmax.training.host.sources.base import OnlineSource
from bellmax.training.host.sources.replay import ReplaySource
from bellmax.training.host.sources.rollout import RolloutSource
from bellmax.training.learning import Feedback, learning_step

_WAITING_STEPS = 64  # The most whose extras are computed in one call.

_log = logging.getLogger("bellmax")


class HostLoop(HostBatchLoop):
    """Trains on any environment, stepping it from Python. It writes nothing to disk.

    Iterating gives the agent's state and the metrics every `log_steps`. The next iteration may
    donate that state, so copy what you keep.

        with HostLoop(config) as loop:
            for state, metrics in loop:
                ...

    Args:
      config: the run's settings, as `bellmax.configure` gives them.

    Attributes:
      envs: the training environments.
    """

    _source: OnlineSource

    def __init__(self, config: Config) -> None:
        device.current()
        config = config.in_steps()
        task = config.task()
        super().__init__(config, task, learner := config.agent.bind(task.spec))
        self._steps, self._num_envs = 0, config.num_envs
        self._group_count = placement.count_groups(config, learner)
        try:
            self._allocate(on_device=placement.wants_frames_on_device(config, learner))
        except memory.AcceleratorShortageError:
            if config.frame_store != "auto" or not self._source.frames:
                raise
            self._allocate(on_device=False)
            _log.warning(
                "The frames do not fit on the accelerator, so they stay on the host, which is "
                "slower. Lower %s to move them there.",
                self._source.size_flag,
            )
        # Frames on the device are kept track of step by step.
        rows = 1 if self._source.frames else max(1, _WAITING_STEPS // config.num_envs)
        self._extras = RunningExtras(learner, config, rows=rows)
        self.envs = self._open_envs()
        self._actors = [self._make_actor(envs, part) for envs, part in self.envs.groups]

    def _allocate(self, *, on_device: bool) -> None:
        """Makes the source, the agent's state and the launcher, if they fit."""
        config, learner = self.config, self.learner
        kind: Any = ReplaySource if isinstance(learner, ReplayLearner) else RolloutSource
        self._source = kind(learner, config, on_device=on_device)
        env_bytes = config.num_envs * (1000 + 4 * math.prod(learner.spec.obs_shape))
        host_needs = self._start_source({"--num_envs": env_bytes})
        frames, device_needs = self._source.frames, {}
        if frames:
            self._launcher: Launcher = SharedLauncher(
                learner, self._updater, config.numerics, frames
            )
            device_needs[self._source.size_flag] = states.count_bytes(frames.template)
        else:
            self._launcher = Launcher(learner, self._updater, config.numerics)
        group = -(-config.num_envs // self._group_count)
        # On a CPU a small network may act in NumPy, and then compiling would only delay the start.
        may_use_numpy = device.platform() == "cpu" and not learner.spec.has_images
        compile_acting = functools.partial(self._launcher.compile_acting, group)
        self._start_updater(
            host_needs,
            device_needs,
            compile=functools.partial(self._launcher.compile_update, num_envs=group),
            compile_acting=None if may_use_numpy and learner.acts_greedily else compile_acting,
            optional=bool(frames) and config.frame_store == "auto",
        )
        if frames:
            frames.start()

    def _open_envs(self) -> Envs:
        config, task = self.config, self.task
        assert task
        start: Callable[..., Envs] = task.open
        if hosts.size() > 1:
            start = functools.partial(SharedEnvs, task)
        elif self._group_count > 1:
            start = functools.partial(task.open, groups=self._group_count)
        return start(
            num_envs=config.num_envs,
            seed=derive_seed(config.seed, "train"),
            processes=config.processes,
            metrics=config.metrics.get() if config.metrics else None,
        )

    def _make_actor(self, envs: Envs, part: slice) -> Actor:
        seed = self.config.seed
        exploration = Exploration(
            self._epsilon, seed=derive_seed(seed, "explore"), num_envs=self._num_envs, part=part
        )
        actor = Actor(
            self.learner,
            self._updater,
            self._launcher,
            envs,
            exploration,
            seed=seed,
            frames=self._source.frames,
        )
        actor.begin(0)
        return actor

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def replay(self) -> Replay:
        """The experience of an agent that keeps a replay."""
        if not isinstance(self._source, ReplaySource):
            raise UserError(f"The {self.config.agent.choice_name} agent has no replay.")
        return self._source.replay

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        # Each turn of this loop ends with the next actions chosen, so a pause changes nothing.
        until_steps, episodes = min(until_steps, self.config.step_limit), self.config.episodes
        episodes_limit, statistics = episodes or math.inf, self.statistics
        due, takes_turns = self.schedule.next_cycle(self.updates), len(self._actors) > 1
        self._choose()
        while self._steps < until_steps and statistics.episodes < episodes_limit:
            self._steps += self._num_envs
            goes_on = (
                takes_turns
                and self._steps < until_steps
                and statistics.episodes + self._num_envs < episodes_limit
                and not pause()
            )
            self._collect(is_due=due <= self._steps, goes_on=goes_on)
            while due <= self._steps:
                due = self.schedule.next_cycle(self._updater.updates + self.schedule.cycle)
                self._run_cycle(is_last=due > self._steps)
            self._choose(goes_on=goes_on)
            if not goes_on and pause():
                break
        self._store_waiting()
        self.check()

    def _collect(self, *, is_due: bool, goes_on: bool) -> None:
        """Steps every environment, and stores the step.

        Args:
          is_due: whether updates follow this step.
          goes_on: whether another step is sure to follow.
        """
        actors, source = self._actors, self._source
        try:
            if len(actors) == 1:
                step = actors[0].step(self._steps // self._num_envs)
            else:
                must_wait, episodes = (
                    is_due and isinstance(source, RolloutSource),
                    self.statistics.episodes,
                )
                step = turns.take_turns(
                    actors, self._steps, episodes, must_wait=must_wait, goes_on=goes_on
                )
        except RunError as error:
            raise RunError(f"Step {self._steps:,}: {error}") from error.__cause__
        self.statistics.add(step)
        if self._extras.latest is None:
            source.add(step, self._last_memory() if source.wants_memory else None, None)
        elif self._extras.add(step, self._last_memory(), self._steps) or is_due:
            self._store_waiting()

    def _last_memory(self) -> Any:
        return turns.join([actor.last_memory for actor in self._actors])

    def _store_waiting(self) -> None:
        for step, before, extras in self._extras.drain():
            self._source.add(step, before, extras)

    def _choose(self, *, goes_on: bool = False) -> None:
        """Leaves every group with its next actions chosen."""
        for actor in self._actors:
            if not actor.has_chosen:
                actor.choose(self._steps, self.statistics.episodes)
            if goes_on:
                actor.start_early()

    def _run_cycle(self, *, is_last: bool) -> None:
        """Runs the updates of one cycle. The last group acts in the same launch as the last."""
        if not self._updater.updates:
            self._calibrate()
        launcher, actor = self._launcher, self._actors[-1]
        update: Callable[[Any, Any], Feedback] = launcher.update
        if is_last and isinstance(launcher, SharedLauncher):
            request = actor.request(self._steps, self.statistics.episodes)

            def update(batches: Any, slots: np.ndarray | None) -> Feedback:
                feedback, answer = launcher.update_and_act(batches, slots, request)
                actor.accept(answer)
                return feedback

        learning_step(self._batches, update, self._rng, self._steps, self.schedule.cycle)

    def execution(self) -> dict[str, Any]:
        store = "device" if self._source.frames else "host"
        return super().execution() | {"frame_store": store, "env_groups": self._group_count}

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "steps": self._steps,
            "envs": self.envs.snapshot(),
            "tally": self.statistics.snapshot(),
            "extras": self._extras.snapshot(),
            "actor": turns.snapshot(self._actors),
        }

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._steps = saved["steps"]
        if frames := self._source.frames:
            frames.seek(self._steps // self._num_envs)
        super().restore(saved, load_table)
        self.statistics.restore(saved["tally"])
        restarted = self.envs.restore(saved["envs"])
        self._source.truncate(restarted)
        self.statistics.restart(restarted)
        self._extras.restore(saved.get("extras", []), restarted)
        for actor in self._actors:
            actor.restore(saved["actor"], restarted)
            actor.begin(self._steps // self._num_envs)
        return int(restarted.sum())

    def close(self) -> None:
        super().close()
        self.envs.close()
        self._actors = []  # They refer to the loop, which would then outlive its last user.

    def release(self) -> None:
        if frames := self._source.frames:
            frames.array.delete()
        super().release()
