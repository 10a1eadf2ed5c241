"""The host loop: environments and replay in Python, the agent compiled."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from bellmax import memory
from bellmax.envs.base import derive_seed
from bellmax.errors import RunError
from bellmax.replay import PrioritizedReplay
from bellmax.structs import Batch
from bellmax.training import device, states
from bellmax.training.actor import Actor
from bellmax.training.chance import Chance
from bellmax.training.config import Config
from bellmax.training.tally import Tally
from bellmax.training.updater import Updater

_CALIBRATION_STEPS = 4096


class HostLoop:
    """Trains an agent on any environment, and writes nothing to disk.

        with HostLoop(config) as loop:
            for state, metrics in loop:
                ...

    Each iteration covers `log_steps`. The next one donates the state, so copy what you keep.
    Where the loop is paused has no effect on what it computes.

    Attributes:
      learner: the agent's functions.
      envs: the training environments.
      replay: their experience.
      steps: steps taken, over all environments.
    """

    def __init__(self, config: Config) -> None:
        self.config = config = config.in_steps()
        self.task = config.task()
        self.learner = learner = config.agent.bind(self.task.spec)
        self.steps = 0
        self._rng = np.random.default_rng(derive_seed(config.seed, "host"))
        self._compile()
        self._floors = learner.explore.floors(config.num_envs, self._rng)
        chance = Chance(
            self._epsilon, seed=derive_seed(config.seed, "explore"), num_envs=config.num_envs
        )
        self._actor = Actor(
            learner, self.updater, chance, seed=config.seed, num_envs=config.num_envs
        )
        self.tally = Tally(config.num_envs)
        self.replay = learner.make_replay(config.num_envs)
        self.updater.start()
        self.envs = self.task.open(
            num_envs=config.num_envs,
            seed=derive_seed(config.seed, "train"),
            processes=config.processes,
            metrics=config.metrics.get() if config.metrics else None,
        )

    def _compile(self) -> None:
        """Compiles the agent, and refuses a run that cannot fit before any of it is allocated."""
        config, learner, spec = self.config, self.learner, self.task.spec
        self._cycle = config.updates_per_cycle or max(
            1, int(config.num_envs / config.steps_per_update)
        )
        # On a CPU, convolutions are many times slower inside a scan.
        slow_scan = device.current().platform == "cpu" and spec.has_images
        self._per_call = 1 if slow_scan else self._cycle
        prioritized = issubclass(learner.sampling.replay_class, PrioritizedReplay)
        self.updater = Updater(
            learner,
            seed=config.seed,
            per_call=self._per_call,
            first_step=config.warmup_steps,
            steps_per_update=config.steps_per_update,
            wants_errors=prioritized,
        )
        batches = _batch_shapes(spec, (self._per_call, config.batch_size), weighted=prioritized)
        # Pages that are never written take no memory, so a short run needs only its own steps.
        kept_steps = min(learner.sampling.capacity_steps, config.step_limit) + 2 * config.num_envs
        needs = {
            "--agent.replay.capacity_steps": learner.sampling.replay_class.step_bytes(spec)
            * kept_steps,
            # The state itself, and the copies that a checkpoint makes.
            "--agent.torso.sizes": 4 * states.count_bytes(self.updater.template),
            "--batch_size": 2 * states.count_bytes(batches),
            "--num_envs": config.num_envs * (1000 + 4 * math.prod(spec.obs_shape)),
        }
        memory.require(needs)
        scratch = self.updater.compile(batches)
        if device.current().platform == "cpu":
            memory.require(needs | {"--batch_size": needs["--batch_size"] + scratch})

    @property
    def state(self) -> Any:
        return self.updater.state

    @property
    def finished(self) -> bool:
        config = self.config
        return self.steps >= config.step_limit or self.tally.episodes >= (
            config.episodes or math.inf
        )

    def __iter__(self) -> Iterator[tuple[Any, dict[str, float]]]:
        period = int(self.config.log_steps)
        while not self.finished:
            self.advance((self.steps // period + 1) * period)
            yield self.state, self.drain()

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        """Trains until `until_steps` is reached, the budget is spent, or `pause()` is true."""
        updater, last = self.updater, self._cycle - 1
        until_steps = min(until_steps, self.config.step_limit)
        episodes, due = self.config.episodes or math.inf, updater.due_step(updater.updates + last)
        while self.steps < until_steps and self.tally.episodes < episodes:
            self._collect()
            while due <= self.steps:
                for _ in range(self._cycle // self._per_call):
                    self._learn()
                due = updater.due_step(updater.updates + last)
            if pause():
                break
        updater.check()

    def _collect(self) -> None:
        envs = self.envs
        actions = self._actor.act(envs.obs, envs.mask, self.steps, self.tally.episodes)
        self.steps += envs.num_envs
        try:
            step = envs.step(actions)
        except RunError as error:
            raise RunError(f"Step {self.steps:,}: {error}") from error.__cause__
        self.replay.add(step)
        self.tally.add(step)

    def _epsilon(self, steps: Any, episodes: int) -> np.ndarray:
        learning_steps = np.maximum(0, steps - self.config.warmup_steps)
        return self.learner.explore.epsilon(self._floors, learning_steps, episodes)

    def _learn(self) -> None:
        replay, updater = self.replay, self.updater
        if not updater.updates and self.state.weights.scaler is not None:
            obs = replay.get(replay.slots()[:: len(replay) // _CALIBRATION_STEPS + 1]).obs
            updater.state = jax.jit(self.learner.calibrate)(self.state, obs)
        options = self.learner.sampling.sample_options(self.steps)
        slots, batches = replay.sample(
            self.config.batch_size, self._rng, batches=self._per_call, **options
        )
        errors = updater.run(batches)
        if isinstance(replay, PrioritizedReplay):
            assert errors is not None
            replay.update_priorities(slots, errors)

    def counts(self) -> dict[str, int]:
        updates, episodes = self.updater.updates, self.tally.episodes
        return {"steps": self.steps, "updates": updates, "episodes": episodes}

    def drain(self) -> dict[str, float]:
        """The counters, the schedules' values, and the metrics' means since the last call."""
        epsilon = self._epsilon(self.steps, self.tally.episodes).tolist()
        record = {**self.counts(), "epsilon": sum(epsilon) / len(epsilon)}
        if len(epsilon) > 1:
            record |= {f"worker/{env}/epsilon": value for env, value in enumerate(epsilon)}
        record |= self.learner.sampling.sample_options(self.steps)
        return record | self.updater.drain() | self.tally.drain()

    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows of `tables`."""
        return {
            "steps": self.steps,
            "rng": self._rng.bit_generator.state,
            "agent": self.updater.snapshot(),
            "replay": self.replay.snapshot(),
            "envs": self.envs.snapshot(),
            "tally": self.tally.snapshot(),
        }

    @property
    def tables(self) -> dict[str, Any]:
        return {"replay": self.replay}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        """Undoes `snapshot`. Gives the number of environments that had to begin a new episode."""
        self.steps, self._rng.bit_generator.state = saved["steps"], saved["rng"]
        self.updater.restore(saved["agent"])
        self.tally.restore(saved["tally"])
        self.replay.restore(saved["replay"])
        load_table("replay", self.replay)
        restarted = self.envs.restore(saved["envs"])
        self.replay.truncate(restarted)
        self.tally.restart(restarted)
        return int(restarted.sum())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.envs.close()


def _batch_shapes(spec: Any, shape: tuple[int, ...], *, weighted: bool) -> Batch:
    obs = jax.ShapeDtypeStruct((*shape, *spec.obs_shape), spec.obs_dtype)
    number = jax.ShapeDtypeStruct(shape, np.float32)
    mask = jax.ShapeDtypeStruct((*shape, spec.num_actions), bool) if spec.masked else None
    action = jax.ShapeDtypeStruct(shape, np.int32)
    return Batch(obs, action, number, number, obs, mask, mask, number if weighted else None)
