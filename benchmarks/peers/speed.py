"""The peers' side of the speed benchmark. Runs in their environment, without Bellmax."""

import functools
import tempfile
import time

import numpy as np

from benchmarks import timing


def train(name, steps, *, pixels=False):
    """The better of one PyTorch thread and its default."""
    import torch

    rates = []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        rates.append(_train(name, steps, pixels))
    return max(rates)


def _pong():
    import ale_py
    import gymnasium
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    rules = {"noop_max": 0, "terminal_on_life_loss": False, "action_repeat_probability": 0.25}
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", wrapper_kwargs=rules), 4)


def _train(name, steps, pixels):
    from sb3_contrib import QRDQN
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import configure

    network = {} if pixels else {"net_arch": [64, 64]}
    model = (DQN if name == "dqn" else QRDQN)(
        "CnnPolicy" if pixels else "MlpPolicy",
        _pong() if pixels else "CartPole-v1",
        policy_kwargs=network | ({} if name == "dqn" else {"n_quantiles": 200}),
        learning_rate=5e-5 if pixels else 1e-3,
        buffer_size=100_000,
        learning_starts=timing.WARMUP_STEPS,
        batch_size=32 if pixels else 64,
        train_freq=4,
        gradient_steps=1,
        target_update_interval=8_000 if pixels else 500,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        max_grad_norm=10,
        device="cpu",
        seed=0,
    )
    with tempfile.TemporaryDirectory() as out:
        model.set_logger(configure(out, ["csv"]))
        model.learn(timing.WARMUP_STEPS + 40)
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False, log_interval=20)
        return steps / (time.perf_counter() - start)


def launch():
    """Launches a minute: the second of Stable-Baselines3, up to the end of its first update."""
    script = (
        "import time, stable_baselines3; "
        "stable_baselines3.DQN('MlpPolicy', 'CartPole-v1', learning_starts=1000).learn(1004); "
        "print(time.time())"
    )
    for _ in range(2):
        launched, updated = timing.launch_python(["-c", script])
    return 60 / (float(updated) - launched)


def bootdqn(episodes):
    """bsuite's own JAX agent, after 20 episodes in which it fills its replay and compiles."""
    import bsuite
    from bsuite.baselines import experiment
    from bsuite.baselines.jax import boot_dqn

    env = bsuite.load_from_id(timing.DEEP_SEA)
    agent = boot_dqn.default_agent(env.observation_spec(), env.action_spec())
    experiment.run(agent, env, 20)
    start = time.perf_counter()
    experiment.run(agent, env, episodes)
    return episodes * timing.DEEP_SEA_STEPS / (time.perf_counter() - start)


def matmul():
    """GFLOP/s of a large float32 product, in the quicker of NumPy and PyTorch."""
    import torch

    square = np.random.default_rng(0).random((2048, 2048), np.float32)
    calls = [lambda x=x: x @ x for x in (square, torch.from_numpy(square))]
    return 2 * 2048**3 / min(timing.seconds_per_call(call) for call in calls) / 1e9


def compiled(seeds, steps):
    """Rejax's steps per second over all seeds, and its seconds of compilation."""
    import jax
    import rejax

    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=4,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        learning_rate=1e-3,
        buffer_size=100_000,
        fill_buffer=0,
        batch_size=64,
        ddqn=False,
        target_update_freq=500,
        polyak=0.0,
        eps_start=0.05,
        eps_end=0.05,
        max_grad_norm=10,
    ).replace(eval_callback=lambda *_: 0)

    def run(key):
        return algorithm.train(key)[0].q_ts.params

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    function, keys = (run, keys[0]) if seeds == 1 else (jax.vmap(run), keys)
    start = time.perf_counter()
    program = jax.jit(function).lower(keys).compile()
    ready = time.perf_counter()
    jax.block_until_ready(program(keys))
    return seeds * steps / (time.perf_counter() - ready), ready - start


def loss():
    import jax
    import rlax

    each = jax.vmap(rlax.quantile_regression_loss, (0, None, 0, None))
    return timing.quantile_loss_rate(lambda theta, y, levels: each(theta, levels, y, 1.0))


def tree(batch_size):
    import cpprb

    rng, size = np.random.default_rng(0), timing.TREE_SIZE
    buffer = cpprb.PrioritizedReplayBuffer(size, {"x": {"dtype": np.uint8}}, alpha=0.6)
    buffer.add(x=np.zeros(size, np.uint8), priorities=rng.random(size) + 0.01)
    errors = rng.random(batch_size) + 0.01

    def cycle():
        buffer.update_priorities(buffer.sample(batch_size, beta=0.4)["indexes"], errors)

    return 1 / timing.seconds_per_call(cycle)


if __name__ == "__main__":
    timing.answer(
        {
            "dqn": functools.partial(train, "dqn"),
            "qrdqn": functools.partial(train, "qrdqn"),
            "pong-dqn": functools.partial(train, "dqn", pixels=True),
            "pong-qrdqn": functools.partial(train, "qrdqn", pixels=True),
            "bootdqn": bootdqn,
            "launch": launch,
            "matmul": matmul,
            "loss": loss,
            "tree": tree,
            "compiled": compiled,
        }
    )
