"""The peers' side of the speed benchmark. Runs in their environment, without Bellmax."""

import functools
import tempfile
import time

import numpy as np

from benchmarks import timing


def train(name, steps):
    """The better of one PyTorch thread and its default."""
    import torch

    rates = []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        rates.append(_train(name, steps))
    return max(rates)


def _train(name, steps):
    from sb3_contrib import QRDQN
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import configure

    model = (DQN if name == "dqn" else QRDQN)(
        "MlpPolicy",
        "CartPole-v1",
        policy_kwargs={"net_arch": [64, 64]} | ({} if name == "dqn" else {"n_quantiles": 200}),
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=timing.WARMUP_STEPS,
        batch_size=64,
        train_freq=4,
        gradient_steps=1,
        target_update_interval=500,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        max_grad_norm=10,
        device="cpu",
        seed=0,
    )
    with tempfile.TemporaryDirectory() as out:
        model.set_logger(configure(out, ["csv"]))
        model.learn(timing.WARMUP_STEPS + 100)
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False, log_interval=20)
        return steps / (time.perf_counter() - start)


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
            "loss": loss,
            "tree": tree,
            "compiled": compiled,
        }
    )
