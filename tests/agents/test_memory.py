"""Recurrent value agents and PQN, against models that take one step at a time."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax import UserError, agents
from bellmax.envs import DeviceEnv
from bellmax.losses.rescaling import squash, unsquash
from bellmax.networks import MLP
from bellmax.networks.recurrent_value import EncodedObs
from bellmax.replay import Prioritized, Transition
from bellmax.replay.device import DeviceSteps, Ring
from bellmax.replay.windows import Window
from bellmax.settings import flatten
from bellmax.spaces.steps import Rollout
from bellmax.training import HostLoop
from tests.agents import exhaustive
from tests.agents.test_agents import KEY, build
from tests.helpers import assert_identical, vector_spec

SPEC = vector_spec(3, actions=3, masked=True)
ENVS, KEPT, ADDED, SIZE = 2, 23, 40, 5
LENGTH, BURN_IN, N_STEP, GAMMA = 4, 2, 3, 0.9


def history(rows=ADDED):
    """Each environment's steps, with episodes of 1 to 9 steps that terminate or are truncated."""
    rng, steps = np.random.default_rng(0), []
    ends = np.zeros((rows, ENVS), bool)
    for env, lengths in enumerate([(9, 1, 3, 9, 2, 7, 1, 4), (2, 8, 5, 1, 9, 3, 8)]):
        last_rows = np.cumsum(lengths) - 1
        ends[last_rows[last_rows < rows], env] = True

    def look():
        mask = rng.random((ENVS, 3)) < 0.7
        return rng.normal(size=(ENVS, 3)).astype(np.float32), mask | [False, False, True]

    obs, mask = look()
    for done in ends:
        (next_obs, next_mask), terminated = look(), done & (rng.random(ENVS) < 0.5)
        action = (rng.random((ENVS, 3)) * mask).argmax(axis=1).astype(np.int32)
        reward = (5 * rng.normal(size=ENVS)).astype(np.float32)
        ending = terminated, done & ~terminated, done
        steps.append(Transition(obs, action, reward, next_obs, *ending, mask, next_mask))
        obs, mask = (np.where(done[:, None], *x) for x in zip(look(), (next_obs, next_mask)))  # noqa: B905
    return steps, rng.normal(size=(rows, ENVS, SIZE)).astype(np.float32)


def filled(learner):
    steps, stored = history()
    replay = learner.make_replay(ENVS)
    for step, memory in zip(steps, stored, strict=True):
        replay.add(step, extras={"memory": memory})
    return replay, steps, stored


def r2d2(**memory):
    memory = {"size": SIZE, "sequence_steps": LENGTH, "burn_in_steps": BURN_IN} | memory
    return build(
        agents.R2D2,
        SPEC,
        memory=agents.GRUMemory(**memory),
        gamma=GAMMA,
        n_step=N_STEP,
        replay=Prioritized(capacity_steps=KEPT * ENVS),
        optimizer=optax.sgd(1.0),
    )


def stepper(learner):
    """A policy's own step: from weights, one observation and a memory to values and a memory."""

    @jax.jit
    def step(weights, obs, memory):
        memory = jax.tree.map(lambda _: memory[None], learner.initial_memory(1))
        memory = learner.observe(weights, obs[None], memory)
        [rnn_state] = jax.tree.leaves(memory)
        return learner.q_values(weights, obs[None], memory=memory)[0], rnn_state[0]

    return step


def naive_errors(step, state, steps, stored, row, env, *, corrects):
    """Computes the TD errors of the sequence around one step, from a plain list of the steps."""
    first = last = row
    while first > ADDED - KEPT and not steps[first - 1].done[env]:
        first -= 1
    while last < ADDED - 1 and not steps[last].done[env]:
        last += 1
    start = max(first, min(row - (LENGTH - 1) // 2, last - LENGTH + 1))
    stop, begin = min(start + LENGTH, last + 1), max(first, start - BURN_IN)
    seen = [(steps[t].obs[env], steps[t].mask[env]) for t in range(begin, stop)]
    seen.append((steps[stop - 1].next_obs[env], steps[stop - 1].next_mask[env]))

    def values(weights):
        memory, found = stored[begin, env], {}
        for time, (obs, mask) in enumerate(seen, begin):
            q, memory = step(weights, obs, memory)
            found[time] = np.where(mask, q, -np.inf)
        return found

    online, slow = values(state.weights), values(state.weights._replace(params=state.target_params))
    pairs = []
    for time in range(start, stop):
        end = min(time + N_STEP, stop)
        goes_on = not steps[end - 1].terminated[env]
        target = goes_on * GAMMA ** (end - time) * slow[end][online[end].argmax()]
        for later in range(time, end):
            lost = slow[later].max() - slow[later][steps[later].action[env]]
            reward = steps[later].reward[env] + lost * (corrects and later > time)
            target += GAMMA ** (later - time) * reward
        pairs.append((target, online[time][steps[time].action[env]]))
    pairs = np.array(pairs)
    squashed = np.sign(pairs) * (np.sqrt(np.abs(pairs) + 1) - 1) + 0.001 * pairs
    return squashed[:, 0] - squashed[:, 1]


@pytest.mark.slow
@pytest.mark.parametrize("corrects", [exhaustive(False), True])
def test_losses_and_priorities_across_episode_ends_and_the_buffers_wraparound(corrects):
    learner, state = r2d2(correct_returns=corrects)
    replay, steps, stored = filled(learner)
    weight = np.linspace(0.2, 1, KEPT * ENVS, dtype=np.float32)
    result = jax.jit(learner.update)(
        state, replay.get(replay.slots())._replace(weight=weight), KEY, 1
    )
    step = stepper(learner)
    errors = [
        np.abs(naive_errors(step, state, steps, stored, row, env, corrects=corrects))
        for row in range(ADDED - KEPT, ADDED)
        for env in range(ENVS)
    ]
    assert {len(x) for x in errors} == {1, 2, 3, 4}
    assert_allclose(result.errors, [0.9 * x.max() + 0.1 * x.mean() for x in errors], atol=1e-4)
    losses = [np.square(x).mean() / 2 for x in errors]
    assert_allclose(result.metrics["loss"], np.mean(weight * losses), 1e-4)


@pytest.mark.slow
def test_the_device_and_host_buffers_give_the_same_sequences():
    learner, _ = r2d2()
    replay, steps, stored = filled(learner)
    rows = np.arange(ADDED - KEPT, ADDED)
    by_slot = rows[np.argsort(rows % KEPT)]
    columns = jax.tree.map(lambda *x: np.array(x)[by_slot], *steps)
    source = DeviceSteps(Ring(columns, {"memory": stored[by_slot]}), ADDED)
    slots = (rows[:, None] % KEPT * ENVS + np.arange(ENVS)).ravel()
    found = jax.jit(functools.partial(Window(**learner.window_options()).gather, source))(slots)
    assert_identical(jax.device_get(found.sequence), replay.get(replay.slots()).sequence)


@pytest.mark.slow
def test_the_burn_in_changes_the_rnn_state_but_gets_no_gradient():
    learner, state = r2d2()
    batch = (replay := filled(learner)[0]).get(replay.slots())
    update = jax.jit(learner.update)

    def with_feature_at(times):
        """The loss, and how far the weights that read the first feature move."""
        obs = batch.sequence.obs.copy()
        obs[..., 0] = 0
        obs[:, times, 0] = 3
        result = update(state, batch._replace(sequence=batch.sequence._replace(obs=obs)), KEY, 1)
        before, after = (s.weights.params["core"]["Dense_0"] for s in (state, result.state))
        return result.metrics["loss"], np.abs(before["kernel"] - after["kernel"])[0].max()

    (plain, _), (burnt, moved) = with_feature_at([]), with_feature_at([0, 1])
    assert burnt != plain and moved == 0
    assert with_feature_at([BURN_IN])[1] > 0


def test_rescaling_agrees_with_rlax_and_stays_exact_near_zero():
    x = jnp.array([-1e5, -30, -0.5, 0, 2, 700])
    assert_allclose(squash(x), rlax.signed_hyperbolic(x), 1e-5)
    assert_allclose(unsquash(x), rlax.signed_parabolic(x), 1e-3, 1e-3)
    x = jnp.append(x, 1e-9)
    assert_allclose(unsquash(squash(x)), x, 1e-5)
    assert_allclose(jax.grad(lambda x: squash(unsquash(x)))(0.0), 1, 1e-6)


@pytest.mark.slow
def test_pqn_carries_its_rnn_state_through_a_rollout():
    parts = {"memory": agents.GRUMemory(size=SIZE), "epochs": 1, "minibatches": 1}
    agent = agents.PQN(torso=MLP(sizes=[8]), gamma=GAMMA, trace_lambda=0.5, **parts)
    learner = agent.build(SPEC, run_steps=100)
    state, (steps, stored), step = jax.jit(learner.init)(KEY), history(16), stepper(learner)
    rollout = Rollout(jax.tree.map(lambda *x: np.array(x), *steps), stored[0])
    errors = []
    for env in range(ENVS):
        memory, taken, best = stored[0, env], [], []
        for one in steps:
            q, memory = step(state.weights, one.obs[env], memory)
            taken.append(q[one.action[env]])
            best.append(step(state.weights, one.next_obs[env], memory)[0][one.next_mask[env]].max())
            memory = memory * ~one.done[env]
        later = best[-1]
        for one, q, value in reversed(list(zip(steps, taken, best, strict=True))):
            mixed = value if one.done[env] else (value + later) / 2
            later = one.reward[env] + GAMMA * mixed * ~one.terminated[env]
            errors.append(later - q)
    loss = jax.jit(learner.update)(state, rollout, KEY, 1).metrics["loss"]
    assert_allclose(loss, np.mean(np.square(errors)) / 2, 1e-4)


@pytest.mark.slow
def test_the_replay_buffer_stores_the_rnn_state_from_before_each_step():
    settings = {"agent.memory.size": SIZE, "agent.memory.burn_in_steps": 0, "num_envs": 2}
    config = bellmax.configure(agent="r2d2", env=Cue, warmup_steps=500, settings=settings)
    with HostLoop(config) as loop:
        loop.advance(150)
        steps, step = loop.replay.get(loop.replay.slots()[:-12]).sequence, stepper(loop.learner)
        weights = loop.state.weights
    for obs, stored in zip(steps.obs, steps.extras["memory"], strict=True):
        memory = np.zeros(SIZE, np.float32)
        for time in range(Cue.steps):
            assert_allclose(stored[time], memory, atol=1e-6)
            memory = step(weights, obs[time], memory)[1]


class Cue(gymnasium.Env):
    """The first observation says which action pays 1 in the last step. The other pays nothing."""

    steps = 5
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        done = self.time == self.steps
        return np.float32([0, self.time / self.steps]), done and action == self.cue, done, False, {}


class DeviceCue(DeviceEnv):
    observation_space, action_space = Cue.observation_space, Cue.action_space

    def reset(self, key):
        return jax.random.randint(key, (), 0, 2), 0

    def step(self, state, action, key):
        done = state[1] + 1 == Cue.steps
        return (state[0], state[1] + 1), done & (action == state[0]), done

    def observe(self, state):
        return jnp.array([(2.0 * state[0] - 1) * (state[1] == 0), state[1] / Cue.steps])


SMALL = {"agent.memory": "gru", "agent.memory.size": 16, "agent.torso.sizes": 16}
SMALL |= {"eval_episodes": 0, "agent.optimizer.learning_rate": 5e-3}
# The burn-in is as long as an episode, and so could swallow the cue.
SEQUENCES = {"agent.memory.sequence_steps": 5, "agent.memory.burn_in_steps": 5}
ONLINE = SEQUENCES | {"steps": 2_500, "warmup_steps": 200, "agent.target.period_steps": 100}
RISKY = {"agent": "qrdqn", "agent.risk": "cvar", "agent.normalize_returns": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ONLINE | {"agent": "r2d2", "env": Cue},
        exhaustive(ONLINE | RISKY | {"env": DeviceCue, "loop": "compiled"}),
        exhaustive(
            {"agent": "pqn", "env": Cue, "steps": 8_000, "num_envs": 8, "agent.segment_steps": 8}
        ),
    ],
    ids=lambda settings: settings["agent"],
)
def test_a_cue_in_an_episodes_first_step_is_learned(settings):
    run = bellmax.train(out="run", settings=SMALL | settings, progress=False)
    assert bellmax.evaluate(run, episodes=30)["mean_return"] == 1


@pytest.mark.exhaustive
@pytest.mark.slow
def test_cql_uses_the_history_in_logs_and_ope_follows_it():
    data = bellmax.collect(env=Cue, episodes=1_500, out="data", progress=False)
    settings = SMALL | {"agent": "cql", "data": data, "updates": 600, "agent.gamma": 1}
    run = bellmax.train(out="run", settings=settings, progress=False)
    assert run.settings["agent.memory.sequence_steps"] == Cue.steps
    assert bellmax.evaluate(run, env=Cue, episodes=30)["mean_return"] == 1
    found = bellmax.ope({"learned": run, "blind": lambda obs: 0}, folds=2)
    values = {one["name"]: one["policy_value"] for one in found["candidates"]}
    assert (found["verdict"], values["learned"]) == ("better", pytest.approx(1, abs=1e-3))
    assert values["blind"] == pytest.approx(0.5, abs=0.12)


def test_a_batch_counts_sequences_and_unused_settings_are_refused():
    def settings(agent, **given):
        named = {f"agent.{name.replace('_', '.', 1)}": value for name, value in given.items()}
        return flatten(bellmax.configure(agent=agent, env="CartPole-v1", settings=named))

    assert (settings("dqn")["batch_size"], settings("dqn", memory="gru")["batch_size"]) == (64, 16)
    assert settings("r2d2", memory=None)["batch_size"] == 4 * settings("r2d2")["batch_size"]
    corrected = {"preset": "bootdqn/bsuite", "env": "CartPole-v1"}
    assert bellmax.configure(**corrected, settings={"agent.memory": None}).agent.n_step == 1
    with pytest.raises(UserError, match="trains on rollouts"):
        settings("pqn", memory="gru", memory_burn_in_steps=3)
    with pytest.raises(UserError, match="prioritized"):
        settings("dqn", memory="gru", memory_priority_from_max=0.5)
    with pytest.raises(UserError, match="cannot be corrected"):
        settings("mdqn", memory="gru", memory_correct_returns=True)


def test_centered_sequences_cover_an_episodes_steps_about_evenly():
    learner, _ = r2d2(burn_in_steps=0)
    replay, count = learner.make_replay(1), 20
    for time in range(count):
        obs, done = np.full((1, 3), time, np.float32), np.array([time == count - 1])
        mask, zero = np.ones((1, 3), bool), np.zeros(1)
        step = Transition(obs, zero, zero, obs + 1, done, zero > 0, done, mask, mask)
        replay.add(step, extras={"memory": np.zeros((1, SIZE))})
    steps = replay.get(replay.slots()).sequence
    assert steps.valid.all()
    covered = np.bincount(steps.obs[:, :-1, 0].astype(int).ravel())
    assert_array_equal(covered, [2, 3, 4, 5, *[4] * 12, 6, 5, 4, 3])


def test_picking_rows_has_the_gradient_of_plain_indexing():
    rows, weights = jnp.array([0, 2, 2, 1, 3, 5]), jnp.array([1.0, 2, 0, 3, 4, 5])

    def gradient(pick):
        return jax.jit(jax.grad(lambda x: weights @ jnp.sin(pick(x)).sum(axis=1)))(jnp.ones((7, 2)))

    assert_allclose(gradient(EncodedObs(None, None, None, rows).pick), gradient(lambda x: x[rows]))


@pytest.mark.parametrize(
    ("agent", "settings", "cure"),
    [
        ("r2d2", {"agent.memory_size": 8}, "Did you mean --agent.memory.size?"),
        ("pqn", {"agent.ensemble": "bootstrap"}, "bootdqn"),
        ("dqn", {"agent.ensemble": "5"}, "bootstrap, none. Give a number to one of its"),
        ("dqn", {"agent.memory": "--dry_run"}, "needs a value"),
        ("r2d2", {"agent.n_step": 17}, "Lower it to 16, or raise --agent.memory.sequence_steps"),
    ],
)
def test_the_error_for_a_likely_mistake_names_the_fix(agent, settings, cure):
    with pytest.raises(bellmax.UserError) as error:
        bellmax.configure(agent=agent, env="CartPole-v1", settings=settings)
    assert cure in str(error.value)


def test_an_actor_critics_memory_size_is_short_for_the_size_of_its_rnn_or_for_none(cli):
    def memory(size):
        settings = {"agent": "recurrent_ppo", "env": "CartPole-v1", "agent.memory_size": size}
        return bellmax.configure(settings=settings).agent.memory

    assert memory(8).size == 8 and memory(None) is None
    flags = "--agent=recurrent_ppo", "--env=CartPole-v1", "--agent.memory_size=0", "--dry_run"
    assert "--agent.memory.size must be at least 1" in cli("train", *flags)[2]
