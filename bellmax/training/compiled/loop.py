"""`CompiledLoop`, and the group of seeds that advance together behind it."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents import sizes, states
from bellmax.config import Config
from bellmax.hardware import device, memory
from bellmax.training import metrics
from bellmax.training.compiled.plans import Block, Plan
from bellmax.training.compiled.program import FAULTS, Program, Streams
from bellmax.training.compiled.shard import Functions, RingTable, Shard
from bellmax.training.loop import Loop

_RECENT_STEPS = 1024
_CALL_SECONDS = 0.2
_SMALL_BYTES = 100_000  # A network with up to this many bytes of weights is faster on one core.


class CompiledLoop(Loop):
    """Trains with the environment, the replay buffer and the updates in one compiled program.

    Iterating yields the agent's state and the metrics every `log_steps`, as with `HostLoop`.

    Args:
      config: the run's settings. Its environment must be written in JAX.
    """

    def __init__(self, config: Config) -> None:
        _SeedGroup(config, {config.seed: self})

    @classmethod
    def together(cls, config: Config, seeds: Sequence[int]) -> list["CompiledLoop"]:
        """Makes loops that run under one `vmap`. Advancing any of them advances them all.

        Args:
          config: the settings that they share.
          seeds: the seeds, which replace the config's.

        Returns:
          A loop for each seed, in the same order.
        """
        loops = {seed: cls.__new__(cls) for seed in seeds}
        _SeedGroup(config, loops)
        return list(loops.values())

    def _attach(self, group: "_SeedGroup", shard: Shard, index: int) -> None:
        self._group, self._shard, self._index = group, shard, index
        self._metrics = metrics.UpdateMetrics(self.schedule, group.program.names)
        self._ring = RingTable(shard, index, lambda: group.rows)
        self._fault: tuple[str, int] | None = None  # Its message and its step.
        if self.config.start_from:
            shard.write(index, "state", self._with_source_weights(self.state))

    @property
    def steps(self) -> int:
        return self._group.rows * self.config.num_envs

    @property
    def updates(self) -> int:
        return self._group.updates

    @property
    def state(self) -> Any:
        return jax.tree.map(jnp.asarray, self._read("state"))

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        until_steps = min(until_steps, self.config.step_limit)
        self._group.advance(-(-until_steps // self.config.num_envs), pause)
        self.check()

    def check(self) -> None:
        if self._fault:
            raise metrics.NonFiniteError(*self._fault)
        self._metrics.check(self._read("sums"))

    def recent_observations(self) -> np.ndarray:
        rows = self._ring.live_rows()[-_RECENT_STEPS // self.config.num_envs :]
        return np.concatenate(self._ring.read_rows(rows)[0])

    def _read_episode_log(self, episode_log: np.ndarray, first_row: int) -> None:
        """Counts the episodes that ended, and records the first invalid step."""
        if self._fault:
            return
        for row, env in np.argwhere(episode_log[..., 2])[:1].tolist():
            steps = (first_row + row + 1) * self.config.num_envs
            fault = FAULTS[int(episode_log[row, env, 2])]
            self._fault = f"Step {steps:,}: Environment {env} {fault}.", steps
            return
        largest = float(episode_log[..., 3].max(initial=0))
        self.statistics.largest_reward = max(self.statistics.largest_reward, largest)
        rows, envs = episode_log[..., 1].nonzero()
        entries = episode_log[rows, envs].tolist()
        for env, (score, length, *_) in zip(envs.tolist(), entries, strict=True):
            self.statistics.count_episode(env, score, int(length))

    def _drain_updates(self) -> dict[str, float]:
        means = self._metrics.drain(self._read("sums"), self.updates)
        self._shard.write(self._index, "sums", metrics.zero_sums())
        return means

    def _read(self, name: str) -> Any:
        return self._shard.read(self._index, name)

    def snapshot(self) -> dict[str, Any]:
        self.check()
        return {
            "steps": self.steps,
            "agent": self._metrics.snapshot(self._read("state"), self._read("sums"), self.updates),
            "tally": self.statistics.snapshot(),
            "actors": states.to_leaves(self._read("actors")),
            "notes": states.to_leaves(self._read("source")),
            "start": self._start_record,
        }

    @property
    def tables(self) -> dict[str, Any]:
        return {"replay": self._ring}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        """Restores this seed, and sets the counters of all seeds that run with it."""
        group, agent = self._group, saved["agent"]
        group.rows, group.updates = saved["steps"] // self.config.num_envs, agent["updates"]
        parts = {
            "actors": states.from_leaves(self._read("actors"), saved["actors"]),
            "source": states.from_leaves(self._read("source"), saved["notes"]),
            "state": states.from_plain(self._read("state"), agent["state"]),
            "sums": self._metrics.restore(agent),
        }
        for name, value in parts.items():
            self._shard.write(self._index, name, value)
        load_table("replay", self._ring)
        self.statistics.restore(saved["tally"])
        self._fault, self._start_record = None, saved.get("start")
        return 0

    def close(self) -> None:
        self._group.close()

    def release(self) -> None:
        self._group.release()


def _host_drives_loops() -> bool:
    """Checks whether fixed trip counts are worth a second compilation, as they are on a GPU."""
    return device.platform() == "gpu"


class _SeedGroup:
    """Advances seeds together, in equal shards: one for each device, or on a CPU for each core."""

    def __init__(self, config: Config, loops: Mapping[int, CompiledLoop]) -> None:
        targets = device.spread()
        config = config.in_steps()
        task = config.task()
        learner = config.agent.bind(task.spec)
        self.program = Program(config, task, learner)
        self.rows = self.updates = 0
        self._loops = list(loops.values())
        self._rows_per_call = 1
        for seed, loop in loops.items():
            Loop.__init__(loop, dataclasses.replace(config, seed=seed), task, learner)

        streams = [Streams.of(seed, loop.floors) for seed, loop in loops.items()]
        per_shard = -(-len(streams) // len(targets))
        streams += streams[-1:] * (-len(streams) % per_shard)  # Pads the last shard.
        weights = jax.eval_shape(learner.init, jax.random.key(0)).weights
        small = states.count_bytes(weights) <= _SMALL_BYTES
        threads = len(streams) == per_shard and not small
        self._block = self.program.planner.steady_block() if _host_drives_loops() else None
        tuning = {"threads": threads, "small": small, "numerics": config.numerics}
        functions = Functions(self.program, per_shard, self._block, **tuning)
        self._shards = [
            Shard(functions, streams[start : start + per_shard], target)
            for start, target in zip(range(0, len(streams), per_shard), targets, strict=False)
        ]
        self._start()
        for index, loop in enumerate(self._loops):
            loop._attach(self, self._shards[index // per_shard], index % per_shard)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self._shards))

    def _start(self) -> None:
        """Compiles, and refuses a run that cannot fit before any of it is allocated."""
        program, training = self.program, self._shards[0].template
        # A CPU holds all the shards, and an accelerator one.
        count = len(self._shards) if device.platform() == "cpu" else 1
        needs = {
            program.source.size_flag: states.count_bytes((training.ring, training.source)),
            "--num_envs": 4 * states.count_bytes(training.actors),
            **sizes.memory_needs(program.learner, training.state),
        }
        more = " or --seeds" if len(self._loops) > 1 else ""
        needs = {flag + more: count * size for flag, size in needs.items()}
        windows, demos = None, self._loops[0].demos
        if demos:
            size = len(demos.dataset) * states.count_bytes(demos.windows(np.arange(1)))
            needs["--demos' size, or use --loop=host"] = (count + 1) * size
        device.require_memory(needs, {})
        if demos:
            windows = demos.windows(np.arange(len(demos.dataset)))
        scratch = max(
            shard.compile(program.planner.plan(0, 0, 1), windows) for shard in self._shards
        )
        flags = sizes.scratch_flags(program.learner, program.source.batch_flag)
        needs = memory.add(needs, {flags + more: count * scratch})
        device.require_memory(needs, {})
        for shard in self._shards:
            shard.start()

    def _fit_normalization(self, has_scaler: bool) -> None:
        """Fits the normalization of observations and rewards, unless an inherited one fits."""
        for loop in self._loops:
            if loop._start_record:
                loop._shard.write(loop._index, "state", loop._with_own_reward_unit())
        if has_scaler and not any(loop._keeps_scaling for loop in self._loops):
            demos = self._loops[0].demos
            for shard in self._shards:
                shard.calibrate(demos.observations() if demos else None)

    def advance(self, until_rows: int, pause: Callable[[], bool]) -> None:
        planner = self.program.planner
        has_scaler = self._shards[0].template.state.weights.scaler is not None
        must_calibrate = has_scaler or any(loop._start_record for loop in self._loops)
        while self._updates_due() or self.rows < until_rows:
            goal, learn = min(max(until_rows, self.rows), self.rows + self._rows_per_call), True
            if not self.updates and must_calibrate:
                learn = self.rows == planner.first_learning_row()
                if learn:
                    self._fit_normalization(has_scaler)
            if not self.updates and (self._block or not learn):
                goal = min(goal, planner.first_learning_row())  # Calibration or blocks come next.
            call = None
            if self._block and self.updates:
                call = planner.next_call(self._block, self.rows, self.updates, until_rows)
            self._run(*call or (planner.plan(self.rows, self.updates, goal, learn=learn), None))
            if not self._updates_due() and pause():
                break

    def close(self) -> None:
        self._threads.shutdown()
        self._loops = []  # They refer to the group, which would then outlive its last user.

    def release(self) -> None:
        for shard in self._shards:
            del shard.training

    def _updates_due(self) -> bool:
        steps = self.rows * self.program.num_envs
        return self.rows > 0 and self.program.schedule.next_cycle(self.updates) <= steps

    def _run(self, plan: Plan, block: Block | None) -> None:
        started = time.monotonic()
        episode_logs = list(self._threads.map(lambda shard: shard.run(plan, block), self._shards))
        for loop, episode_log in zip(self._loops, np.concatenate(episode_logs), strict=False):
            loop._read_episode_log(episode_log, self.rows)
        rows = int(plan.rows[plan.phases]) - self.rows
        self.rows, self.updates = self.rows + rows, int(plan.updates[plan.phases])
        # Calls are kept short enough for the progress bar and for Ctrl-C.
        fitting = int(rows * _CALL_SECONDS / max(time.monotonic() - started, 1e-4))
        self._rows_per_call = max(1, min(fitting, 4 * self._rows_per_call))
