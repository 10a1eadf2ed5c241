"""One seed's training as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.acting import epsilon_greedy, with_rewards
from bellmax.agents import Learner
from bellmax.config import Config
from bellmax.envs import Task
from bellmax.envs.base import derive_seed
from bellmax.envs.device.group import EnvState
from bellmax.hardware import sharding
from bellmax.replay.device import Ring
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Batch, Transition
from bellmax.training import extras, metrics
from bellmax.training.compiled.sources import RolloutSource, Stored, source_for
from bellmax.training.demonstrations import MixedSource, draw_on_device, own_batch_size
from bellmax.training.learning import Feedback, Source, apply_update, learning_step
from bellmax.training.loop import CALIBRATION_STEPS
from bellmax.training.schedule import UpdateSchedule

FAULTS = (
    None,
    "returned a non-finite reward",
    "returned a non-finite observation",
    "allows no action although its episode has not ended",
)
_CALL_STEPS = 1 << 15


class Streams(NamedTuple):
    """All that differs between seeds at the start: their streams' first words, and the floors."""

    init: AnyArray
    reset: AnyArray
    act: AnyArray
    sample: AnyArray
    update: AnyArray
    floors: AnyArray

    @classmethod
    def of(cls, seed: int, floors: np.ndarray) -> "Streams":
        words = {name: np.uint32(derive_seed(seed, name)) for name in cls._fields}
        return cls(**words | {"floors": floors.astype(np.float32)})


class Actors(NamedTuple):
    """The running episodes, their returns, the agent's memory and extras, and those ended."""

    env_state: EnvState
    returns: Array
    memory: Any
    episodes: Array
    extras: Any


class TrainingState(NamedTuple):
    """All that changes. The counters are the host's, so that no loop's length differs by seed."""

    state: Any
    sums: Array
    actors: Actors
    source: Any
    ring: Ring


class Plan(NamedTuple):
    """One call's work. Phase i collects up to `rows[i + 1]`, then updates to `updates[i + 1]`.

    `clock[k]` is the step count of the call's k-th update. Arrays are padded to a fixed size.
    """

    phases: AnyArray
    rows: AnyArray
    updates: AnyArray
    clock: AnyArray


class Program:
    """Random numbers follow from the counters, so how a run is cut into calls has no effect.

    Attributes:
      most_rows: the rows that one call can collect.
      names: the order of the metrics in `TrainingState.sums`, once `run` has been traced.
    """

    def __init__(self, config: Config, task: Task, learner: Learner) -> None:
        self.learner, self.num_envs = learner, config.num_envs
        self.schedule = UpdateSchedule.of(config)
        self.envs = task.on_device(num_envs=config.num_envs)
        self.source = source_for(learner, config)
        self._demos_per_batch = config.batch_size - own_batch_size(config)
        self.most_rows = -(-_CALL_STEPS // config.num_envs)
        self._most_cycles = -(-4096 // self.schedule.cycle)
        self.names: list[str] = []

    def init(self, streams: Streams) -> TrainingState:
        actors = Actors(
            self.envs.reset(keys.key(streams.reset)),
            jnp.zeros(self.num_envs),
            self.learner.initial_memory(self.num_envs),
            jnp.zeros((), jnp.int32),
            self.learner.initial_extras(self.num_envs),
        )
        shapes = Ring.shapes(self.learner.spec, (self.source.rows, self.num_envs), actors.extras)
        ring = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        state = self.learner.init(keys.key(streams.init))
        sums = jnp.array(metrics.zero_sums())
        return TrainingState(state, sums, actors, self.source.initial_state(), ring)

    def first_learning_row(self) -> int:
        return max(1, -(-self.schedule.next_cycle(0) // self.num_envs))

    def calibrate(self, state: Any, ring: Ring, demo_obs: Array | None) -> Any:
        """Fits the input scaling, once the ring has reached `first_learning_row`."""
        obs = ring.steps.obs[: self.first_learning_row()].reshape(-1, *self.learner.spec.obs_shape)
        obs = obs[:: len(obs) // CALIBRATION_STEPS + 1]
        if demo_obs is not None:
            obs = jnp.concatenate([obs, demo_obs])
        return self.learner.calibrate(state, obs)

    def plan(self, rows: int, updates: int, until_rows: int, *, learn: bool = True) -> Plan:
        """The work from these counts towards `until_rows`, as far as one call can go."""
        cycle, size = self.schedule.cycle, self._most_cycles
        clock = self.schedule.due_step(updates + np.arange(size * cycle))
        starts = np.maximum(-(-clock[cycle - 1 :: cycle] // self.num_envs), 1)
        until_rows = min(until_rows, rows + self.most_rows, starts[-1] if learn else until_rows)
        cycles = np.count_nonzero(starts <= until_rows) if learn else 0
        plan = Plan(
            cycles + 1,
            np.minimum(np.concatenate([[rows], starts, [until_rows]]), until_rows),
            updates + cycle * np.minimum(np.arange(size + 2), cycles),
            clock.clip(max=2**31 - 1),
        )
        return Plan(*(np.asarray(part, np.int32) for part in plan))

    def run(
        self, training: TrainingState, streams: Streams, plan: Plan, demos: Batch | None
    ) -> tuple[TrainingState, Array]:
        """Gives the new state, and a log [most_rows, E, 4] with a row for each row collected.

        An entry holds the episode's return, its length if it ended, an index into `FAULTS`, and the
        size of the reward. `demos` are all the windows of any demonstrations.
        """

        def phase(index: Array, before: tuple[TrainingState, Array]) -> tuple[TrainingState, Array]:
            (state, sums, actors, source, ring), log = before

            def collect(row: Array, before: tuple[Any, ...]) -> tuple[Any, ...]:
                actors, source, ring, log = before
                actors, step, step_extras, entry = self._collect(
                    state.weights, actors, streams, row
                )
                log = jax.lax.dynamic_update_index_in_dim(log, entry, row - plan.rows[0], 0)
                ring = ring.write(row, step, step_extras)
                return actors, self.source.added(source, row), ring, log

            rows = plan.rows[index + 1]
            actors, source, ring, log = jax.lax.fori_loop(
                plan.rows[index], rows, collect, (actors, source, ring, log)
            )
            stored = Stored(ring, rows, actors.memory)

            def learn(update: Array, before: tuple[Any, ...]) -> tuple[Any, ...]:
                steps = plan.clock[update - plan.updates[0]]
                return self._learn(before, stored, demos, streams, update, steps)

            first, last = plan.updates[index], plan.updates[index + 1]
            learned = state, sums, source
            if isinstance(self.source, RolloutSource):
                # XLA would lift much of the one update out of a loop, and run it when none is due.
                learned = jax.lax.cond(first < last, learn, lambda _, same: same, first, learned)
            else:
                learned = jax.lax.fori_loop(first, last, learn, learned)
            state, sums, source = learned
            return TrainingState(state, sums, actors, source, ring), log

        log = jnp.zeros((self.most_rows, self.num_envs, 4))
        return jax.lax.fori_loop(0, plan.phases, phase, (training, log))

    def _learn(
        self,
        before: tuple[Any, ...],
        stored: Stored,
        demos: Batch | None,
        streams: Streams,
        number: Array,
        steps: Array,
    ) -> tuple[Any, ...]:
        """The agent's state, the metrics' sums and the source's state, after update `number`."""
        state, sums, source_state = before
        source, key = self.source.holding(stored, source_state), _key(streams.update, number)

        def update(batch: Any, slots: Array | None) -> Feedback:
            nonlocal state, sums
            state, sums, feedback = apply_update(
                self.learner, state, sums, batch, key, steps, self.names
            )
            return feedback._replace(slots=slots)

        batches: Source = source
        if demos is not None:
            size = self._demos_per_batch
            batches = MixedSource(source, lambda key, _: draw_on_device(demos, size, key))
        learning_step(batches, update, _key(streams.sample, number), steps)
        return state, sums, source.state

    def _collect(
        self, weights: Any, actors: Actors, streams: Streams, row: Array
    ) -> tuple[Actors, Transition, Any, Array]:
        """One step of every environment: the actors after it, the step, its extras and its log."""
        learner, env_state = self.learner, sharding.split(actors.env_state)
        obs, mask = env_state.obs, env_state.mask
        act_key, explore_key, env_key = jax.random.split(_key(streams.act, row), 3)
        memory = learner.observe(weights, obs, actors.memory)
        options = {"mask": mask, "memory": memory}
        if learner.num_members:
            options["member"] = _members(streams, row - env_state.time, learner.num_members)
        actions = learner.act(weights, obs, act_key, **options)
        if learner.explore:
            steps = jnp.maximum(0, row * self.num_envs - self.schedule.first_step)
            epsilon = learner.explore.epsilon(streams.floors, steps, actors.episodes)
            coins, draws = jax.random.uniform(explore_key, (2, self.num_envs))
            if len(choices := learner.spec.choices) > 1:
                draws = jax.random.uniform(
                    jax.random.fold_in(explore_key, 2), (len(choices), len(obs))
                )
            actions = epsilon_greedy(actions, coins < epsilon, draws, choices, mask)
        after, step = self.envs.step(env_state, actions.astype(jnp.int32), env_key)

        step_extras = next_extras = None
        if actors.extras is not None:
            outcome, key = (step.action, step.reward, step.done), jax.random.fold_in(explore_key, 1)
            step_extras, next_extras = extras.advance(
                learner, actors.extras, outcome, actors.memory, key
            )
        if learner.reads_rewards:
            memory = with_rewards(memory, step.reward, jnp)
        returns = actors.returns + step.reward
        length = jnp.where(step.done, env_state.time + 1, 0)
        entry = [returns, length, _fault(learner.spec, step), jnp.abs(step.reward)]
        actors = Actors(
            after,
            jnp.where(step.done, 0, returns),
            learner.forget(memory, step.done),
            actors.episodes + step.done.sum(),
            next_extras,
        )
        return actors, step, step_extras, jnp.stack(entry, axis=-1, dtype=jnp.float32)


def _key(first_word: Array, counter: Array) -> Array:
    return keys.key(first_word + counter.astype(jnp.uint32))


def _members(streams: Streams, first_rows: Array, count: int) -> Array:
    """The member that acts in each environment's episode, from the row where that began, [E]."""

    def draw(row: Array, env: Array) -> Array:
        key = jax.random.fold_in(_key(streams.reset + 1, row), env)
        return jax.random.randint(key, (), 0, count)

    return jax.vmap(draw)(first_rows, jnp.arange(len(first_rows)))


def _fault(spec: Spec, step: Transition) -> Array:
    finite = jnp.isfinite(step.obs) & jnp.isfinite(step.next_obs)
    fault = jnp.where(finite.reshape(len(finite), -1).all(axis=1), 0, 2)
    if step.mask is not None:
        fault = jnp.where(spec.allows_any(step.mask), fault, 3)
    return jnp.where(jnp.isfinite(step.reward), fault, 1)
