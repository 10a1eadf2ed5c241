"""Expresses one seed's training as a pure function. A row is one step of every environment."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner
from bellmax.config import Config
from bellmax.envs import Task
from bellmax.envs.device.group import EnvState
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import keys, sharding
from bellmax.replay.device import Ring
from bellmax.spaces.acting import epsilon_greedy
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch, Transition
from bellmax.training import extras, metrics
from bellmax.training.compiled.plans import Block, Plan, Planner
from bellmax.training.compiled.sources import RolloutSource, Stored, source_for
from bellmax.training.demonstrations import MixedSource, draw_on_device, own_batch_size
from bellmax.training.learning import Feedback, Source
from bellmax.training.loop import CALIBRATION_STEPS
from bellmax.training.schedule import UpdateSchedule

FAULTS = (
    None,
    "returned a non-finite reward",
    "returned a non-finite observation",
    "allows no action although its episode has not ended",
    "returned an observation that is outside its discrete space",
)
_Body: TypeAlias = Callable[[Array, Any], Any]  # A loop's body maps (index, carry) to a carry.


class Streams(NamedTuple):
    """What differs between seeds: each random stream's first seed, and the final epsilons."""

    init: AnyArray
    reset: AnyArray
    act: AnyArray
    sample: AnyArray
    update: AnyArray
    floors: AnyArray

    @classmethod
    def of(cls, seed: int, floors: np.ndarray) -> "Streams":
        seeds = {name: np.uint32(derive_seed(seed, name)) for name in cls._fields}
        return cls(**seeds | {"floors": floors.astype(np.float32)})


class Actors(NamedTuple):
    """The environments, their returns so far, the actor state, the episode count and the extras."""

    env_state: EnvState
    returns: Array
    memory: Any
    episodes: Array
    extras: Any


class TrainingState(NamedTuple):
    """Everything that changes, except the counters, which the host keeps for all seeds."""

    state: Any
    sums: Array
    actors: Actors
    source: Any
    ring: Ring


class Program:
    """Trains one seed. Keys depend only on the counters, not on how the run is cut into calls.

    Attributes:
      planner: cuts the run into calls.
      names: the order of the metrics in `TrainingState.sums`, once `run` has been traced.
    """

    def __init__(self, config: Config, task: Task, learner: Learner) -> None:
        self.learner, self.num_envs = learner, config.num_envs
        self.schedule = UpdateSchedule.of(config)
        self.envs = task.on_device(num_envs=config.num_envs)
        self.source = source_for(learner, config)
        self._demos_per_batch = config.batch_size - own_batch_size(config)
        self.planner = Planner(self.schedule, config.num_envs)
        self.names: list[str] = []

    def init(self, streams: Streams) -> TrainingState:
        memory = self.learner.initial_actor_state(self.num_envs)
        no_reward, starts = jnp.zeros(self.num_envs), jnp.ones(self.num_envs, bool)
        actors = Actors(
            self.envs.reset(keys.key(streams.reset)),
            jnp.zeros(self.num_envs),
            self.learner.after_step(memory, no_reward, starts, keys.key(streams.reset + 1)),
            jnp.zeros((), jnp.int32),
            self.learner.initial_extras(self.num_envs),
        )
        shapes = Ring.shapes(self.learner.spec, (self.source.rows, self.num_envs), actors.extras)
        ring = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        state = self.learner.init(keys.key(streams.init))
        sums = jnp.array(metrics.zero_sums())
        return TrainingState(state, sums, actors, self.source.initial_state(), ring)

    def calibrate(self, state: Any, ring: Ring, demo_obs: Array | None) -> Any:
        """Fits the observation normalization, once the run has reached `first_learning_row`."""
        rows = self.planner.first_learning_row()
        obs = ring.steps.obs[:rows].reshape(-1, *self.learner.spec.obs_shape)
        obs = obs[:: len(obs) // CALIBRATION_STEPS + 1]
        if demo_obs is not None:
            obs = jnp.concatenate([obs, demo_obs])
        return self.learner.calibrate(state, obs)

    def run(
        self, training: TrainingState, streams: Streams, plan: Plan, demos: Batch | None
    ) -> tuple[TrainingState, Array]:
        """Runs `plan`, and returns the new state and a log of the steps, [max_rows, E, 4].

        An entry holds the episode's return, its length if it ended, an index into `FAULTS`, and the
        absolute reward. `demos` holds all demonstrations, if there are any.
        """

        def loop_over_updates(first: Array, last: Array, learn: _Body, before: Any) -> Any:
            if isinstance(self.source, RolloutSource):
                # XLA would lift much of the one update out of a loop, and run it when none is due.
                return jax.lax.cond(first < last, learn, lambda _, same: same, first, before)
            return jax.lax.fori_loop(first, last, learn, before)

        def phase(index: Array, before: tuple[TrainingState, Array]) -> tuple[TrainingState, Array]:
            rows = plan.rows[index + 1]
            over_rows = functools.partial(jax.lax.fori_loop, plan.rows[index], rows)
            first, last = plan.updates[index], plan.updates[index + 1]
            over_updates = functools.partial(loop_over_updates, first, last)
            return self._phase(before, streams, plan, demos, rows, over_rows, over_updates)

        log = jnp.zeros((self.planner.max_rows, self.num_envs, 4))
        return jax.lax.fori_loop(0, plan.phases, phase, (training, log))

    def run_block(
        self,
        block: Block,
        training: TrainingState,
        streams: Streams,
        plan: Plan,
        demos: Batch | None,
    ) -> tuple[TrainingState, Array]:
        """Replaces `run` for a plan of exactly one `block`. Every loop has a fixed trip count.

        A GPU's loops are driven by the host, which otherwise has to wait at each iteration for the
        device to say whether there is another.
        """
        period = np.sum(block.pattern, axis=0).tolist()

        def repeat(index: Array, carried: tuple[TrainingState, Array]) -> Any:
            row, update = plan.rows[0] + index * period[0], plan.updates[0] + index * period[1]
            for rows, updates in block.pattern:
                over_rows = functools.partial(_fixed_loop, row, rows)
                over_updates = functools.partial(_fixed_loop, update, updates)
                row, update = row + rows, update + updates
                carried = self._phase(carried, streams, plan, demos, row, over_rows, over_updates)
            return carried

        log = jnp.zeros((block.rows, self.num_envs, 4))
        return _fixed_loop(jnp.int32(0), block.repeats, repeat, (training, log))

    def _phase(
        self,
        before: tuple[TrainingState, Array],
        streams: Streams,
        plan: Plan,
        demos: Batch | None,
        until_rows: Array,
        over_rows: Callable[[_Body, Any], Any],
        over_updates: Callable[[_Body, Any], Any],
    ) -> tuple[TrainingState, Array]:
        """Collects rows up to `until_rows` and then updates. `over_rows(body, start)` is a loop."""
        (state, sums, actors, source, ring), log = before

        def collect(row: Array, before: tuple[Any, ...]) -> tuple[Any, ...]:
            actors, source, ring, log = before
            actors, step, step_extras, entry = self._collect(state.weights, actors, streams, row)
            log = jax.lax.dynamic_update_index_in_dim(log, entry, row - plan.rows[0], 0)
            ring = ring.write(row, step, step_extras)
            return actors, self.source.added(source, row), ring, log

        actors, source, ring, log = over_rows(collect, (actors, source, ring, log))
        stored = Stored(ring, until_rows, actors.memory)

        def learn(update: Array, before: tuple[Any, ...]) -> tuple[Any, ...]:
            state, sums, source_state = before
            steps = plan.clock[update - plan.updates[0]]
            own = self.source.holding(stored, source_state)
            batches = self._with_demos(own, demos)
            batch, slots = batches.draw(_key(streams.sample, update), steps, None)
            key = _key(streams.update, update)
            result = self.learner.update(state, sharding.split_batch(batch), key, steps)
            sums = metrics.add(sums, result.metrics, self.names)
            batches.learned(Feedback(slots, result.errors, result.carry))
            return result.state, sums, own.state

        state, sums, source = over_updates(learn, (state, sums, source))
        return TrainingState(state, sums, actors, source, ring), log

    def _with_demos(self, source: Source, demos: Batch | None) -> Source:
        if demos is None:
            return source
        return MixedSource(source, lambda key, _: draw_on_device(demos, self._demos_per_batch, key))

    def _collect(
        self, weights: Any, actors: Actors, streams: Streams, row: Array
    ) -> tuple[Actors, Transition, Any, Array]:
        """Steps every environment. Returns the actors, the step, its extras and its log entry."""
        learner, env_state = self.learner, sharding.split(actors.env_state)
        obs, mask = env_state.obs, env_state.mask
        act_key, explore_key, env_key = jax.random.split(_key(streams.act, row), 3)
        memory = learner.observe(weights, obs, actors.memory)
        actions = learner.act(weights, obs, act_key, mask=mask, memory=memory)
        if learner.explore:
            steps = jnp.maximum(0, row * self.num_envs - self.schedule.first_step)
            epsilon = learner.explore.epsilon(streams.floors, steps, actors.episodes)
            coins, draws = jax.random.uniform(explore_key, (2, self.num_envs))
            if len(choices := learner.spec.choices) > 1:
                choices_key = jax.random.fold_in(explore_key, 2)
                draws = jax.random.uniform(choices_key, (len(choices), len(obs)))
            actions = epsilon_greedy(actions, coins < epsilon, draws, choices, mask)
        after, step = self.envs.step(env_state, actions.astype(jnp.int32), env_key)

        step_extras = next_extras = None
        if actors.extras is not None:
            outcome, key = (step.action, step.reward, step.done), jax.random.fold_in(explore_key, 1)
            step_extras, next_extras = extras.advance(
                learner, actors.extras, outcome, actors.memory, key
            )
        returns = actors.returns + step.reward
        length = jnp.where(step.done, env_state.time + 1, 0)
        entry = [returns, length, _fault(learner.spec, step), jnp.abs(step.reward)]
        actors = Actors(
            after,
            jnp.where(step.done, 0, returns),
            learner.after_step(memory, step.reward, step.done, jax.random.fold_in(explore_key, 3)),
            actors.episodes + step.done.sum(),
            next_extras,
        )
        return actors, step, step_extras, jnp.stack(entry, axis=-1, dtype=jnp.float32)


def _fixed_loop(first: Array, count: int, body: _Body, carry: Any) -> Any:
    """Runs `body` on the `count` indices from `first` on, with a trip count that XLA can see."""

    def iteration(index: Array, carry: Any) -> Any:
        return body(first + index, carry)

    # XLA inlines a loop of one iteration. The barriers keep it from then fusing the body with its
    # neighbours, which could round differently from the same body in `Program.run`.
    barrier = jax.lax.optimization_barrier
    return barrier(jax.lax.fori_loop(0, count, iteration, barrier(carry)))


def _key(first_seed: Array, counter: Array) -> Array:
    return keys.key(first_seed + counter.astype(jnp.uint32))


def _fault(spec: Spec, step: Transition) -> Array:
    """Returns each environment's index into `FAULTS`."""
    finite = jnp.isfinite(step.obs) & jnp.isfinite(step.next_obs)
    fault = jnp.where(finite.reshape(len(finite), -1).all(axis=1), 0, 2)
    for field, part in zip(spec.fields, spec.slices, strict=True):
        if field.kind == "category":
            both = jnp.stack([step.obs[:, part], step.next_obs[:, part]]).view(field.dtype)
            inside = (both >= 0) & (both < np.array(field.sizes, np.float32)) & (both % 1 == 0)
            fault = jnp.where(inside.all(axis=(0, 2)), fault, 4)
    if step.mask is not None:
        fault = jnp.where(spec.allows_any(step.mask), fault, 3)
    return jnp.where(jnp.isfinite(step.reward), fault, 1)
