import dataclasses
import gc
import weakref

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import envs
from bellmax.envs.device import BUILT_IN, classic
from tests import device_tasks
from tests.envs.cases import with_exhaustive
from tests.helpers import assert_identical

KEY = jax.random.key(0)
# Policies that reach each task's ends and walls.
CLASSIC = {
    "CartPole-v1": (classic.CartPole, lambda s: int(s[2] + s[3] > 0)),
    "Acrobot-v1": (classic.Acrobot, lambda s: 2 * int(s[3] > 0)),
    "MountainCar-v0": (classic.MountainCar, lambda s: 2 * int(s[1] > 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIC)
def test_classic_control_matches_gymnasium(name):
    theirs, ours, rng = gymnasium.make(name), CLASSIC[name][0](), np.random.default_rng(0)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    step, observe, ends = jax.jit(ours.step), jax.jit(ours.observe), 0
    for episode in range(12):
        theirs.reset(seed=episode)
        terminated = truncated = False
        while not (terminated or truncated):
            before = np.float32(theirs.unwrapped.state)
            explores = rng.random() < episode / 12
            action = (
                int(rng.integers(ours.action_space.n)) if explores else CLASSIC[name][1](before)
            )
            obs, reward, terminated, truncated, _ = theirs.step(action)
            state, *outcome = step(before, action, KEY)
            assert_allclose(observe(state), obs, rtol=1e-4, atol=1e-6 if len(obs) < 6 else 1e-4)
            assert outcome == [reward, terminated]
        ends += terminated
    assert ends >= 3
    starts = [theirs.reset(seed=seed)[0] for seed in range(1000)]
    found = jax.vmap(lambda key: ours.observe(ours.reset(key)))(jax.random.split(KEY, 1000))
    assert_allclose(
        *(np.quantile(x, [0, 0.25, 0.75, 1], axis=0) for x in (found, starts)), atol=0.015
    )


@pytest.mark.parametrize("goal", [3, 99])
def test_compiled_envs_step_and_reset_like_host_envs(goal):
    task = envs.Task(device_tasks.Track, args={"goal": goal})
    group = task.on_device(num_envs=2)
    playing, step = jax.jit(group.reset)(KEY), jax.jit(group.step)
    with task.open(num_envs=2) as host:
        for _ in range(11):
            actions = host.mask.argmax(axis=1).astype(np.int32)
            playing, found = step(playing, actions, KEY)
            expected = host.step(actions)
            assert_identical(found, expected._replace(reward=np.float32(expected.reward)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "channels", "actions"),
    with_exhaustive(
        [("Breakout", 4, 3)],
        [("Asterix", 4, 5), ("Freeway", 7, 3), ("Seaquest", 10, 6), ("SpaceInvaders", 6, 4)],
    ),
)
def test_minatar_has_its_published_shapes(game, channels, actions):
    task = envs.Task(f"MinAtar/{game}-v1")
    assert (task.spec.obs_shape, task.spec.num_actions) == ((10, 10, channels), actions)
    assert jax.eval_shape(task.on_device(num_envs=2).reset, KEY).obs.dtype == np.uint8


def test_missing_jax_implementation_error_lists_the_built_in_ones():
    with pytest.raises(bellmax.UserError, match=", ".join(BUILT_IN)):
        envs.Task("Taxi-v4").on_device(num_envs=1)


def test_host_copies_share_one_compilation_which_is_freed_with_the_task():
    traced = []

    @dataclasses.dataclass  # This also makes it unhashable.
    class Watched(device_tasks.Chain):
        def reset(self, key):
            traced.append(weakref.ref(self))
            return super().reset(key)

    with envs.make(Watched, num_envs=3) as group:
        group.step(np.zeros(3, int))
    del group
    gc.collect()
    assert [reference() for reference in traced] == [None]


def test_an_impure_environment_is_explained():
    with pytest.raises(bellmax.UserError, match=r"Impure cannot be compiled.*pure JAX"):
        envs.Task(device_tasks.Impure).on_device(num_envs=1)
