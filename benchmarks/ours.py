"""Bellmax's side of the speed benchmark."""

import functools
import tempfile
import time

import numpy as np

import bellmax
from benchmarks import timing

# The work that Stable-Baselines3 does: no n-step, LayerNorm, scaling, or bursts of updates.
PLAIN = {
    "env": "CartPole-v1",
    "epsilon": 0.05,
    "batch_size": 64,
    "steps_per_update": 4,
    "updates_per_cycle": 1,
    "warmup_steps": timing.WARMUP_STEPS,
    "log_steps": 1_000,
    "eval_episodes": 0,
}
# Multiply-adds for one picture, in the first Nature convolution and in the other two.
_FIRST, _REST = 20 * 20 * 32 * 8 * 8 * 4, 9 * 9 * 64 * 4 * 4 * 32 + 7 * 7 * 64 * 3 * 3 * 64


def plain_agent(name, **parts):
    agents = bellmax.agents
    head = agents.Scalar() if name == "dqn" else agents.Quantile(num_quantiles=200)
    return agents.ValueAgent(head=head, torso=bellmax.networks.MLP(sizes=(64, 64)), **parts)


def train(name, steps):
    with tempfile.TemporaryDirectory() as out:
        run = bellmax.train(plain_agent(name), steps=steps, out=out, **PLAIN)
        return steps_per_second(run, timing.TIMED_FROM_STEP)


def steps_per_second(run, first_step):
    seconds = {record["steps"]: record["seconds"] for record in run.metrics}
    last_step = max(seconds)
    return (last_step - first_step) / (seconds[last_step] - seconds[first_step])


def pong(name, steps, dtype="float32"):
    """The Atari preset, with the network, replay and gradient clip of Stable-Baselines3."""
    settings = PLAIN | {"env": "ALE/Pong-v5", "batch_size": 32, "log_steps": 40}
    settings |= {"agent.n_step": 1, "agent.replay": "uniform", "agent.optimizer.clip_norm": 10}
    settings |= {"agent.torso.padded": False, "agent.torso.dtype": dtype}
    first = timing.WARMUP_STEPS + 40
    with tempfile.TemporaryDirectory() as out:
        return steps_per_second(
            bellmax.train(name, steps=first + steps, out=out, settings=settings), first
        )


def pong_iqn(steps, dtype="float32"):
    """GFLOP/s, counting only the matrix products that IQN cannot do without."""
    embedding, dense = 64 * 3136, 3136 * 512 + 512 * 6
    picture, level = _FIRST + _REST, embedding + dense
    # A backward pass costs two forward ones, or one in a layer whose input needs no gradient.
    online = 2 * _FIRST + 3 * _REST + 64 * (2 * embedding + 3 * dense)
    update, act = 32 * (online + picture + (64 + 32) * level), picture + 32 * level
    return 2 * (update / 4 + 0.95 * act) * pong("iqn", steps, dtype) / 1e9


def pong_r2d2(steps):
    """GFLOP/s at the Atari preset, counting only the products that it cannot do without."""
    core = _FIRST + _REST + 3136 * 512 + 2 * 512 * 3 * 512
    whole = core + 1024 * 512
    # A sequence has 8 steps of burn-in in both networks, 40 that are trained, and a successor.
    sequence = 2 * 8 * core + 40 * (3 * whole - _FIRST) + whole + 41 * whole
    first = 3_200
    settings = {"warmup_steps": first - 640, "log_steps": 320, "eval_episodes": 0}
    with tempfile.TemporaryDirectory() as out:
        run = bellmax.train("r2d2", "ALE/Pong-v5", steps=first + steps, out=out, **settings)
        return 2 * (32 * sequence / 320 + whole) * steps_per_second(run, first) / 1e9


def bootdqn(episodes):
    """With the settings of bsuite's agent: 20 whole networks, each with a whole prior."""
    agents = bellmax.agents
    agent = agents.BootDQN(
        torso=bellmax.networks.MLP(sizes=(50, 50)),
        ensemble=agents.Bootstrap(members=20, prior_scale=5, shared=False, mask_chance=1),
        replay=bellmax.replay.Uniform(capacity_steps=10_000),
        target=agents.Hard(period_steps=4),
        optimizer=agents.Adam(clip_norm=None),
    )
    first = 20 * timing.DEEP_SEA_STEPS
    settings = {"batch_size": 128, "warmup_steps": 128, "log_steps": first, "eval_episodes": 0}
    settings |= {"steps_per_update": 1, "updates_per_cycle": 1, "slowdown_steps": None}
    steps, env = first + episodes * timing.DEEP_SEA_STEPS, f"bsuite/{timing.DEEP_SEA}"
    with tempfile.TemporaryDirectory() as out:
        return steps_per_second(bellmax.train(agent, env, steps=steps, out=out, **settings), first)


def compiled(seeds, steps):
    """Steps per second over all seeds, and the seconds before the first step."""
    settings = PLAIN | {"loop": "compiled", "num_envs": 4, "steps": steps}
    bellmax.configure(agent="dqn", **settings)  # Imports are not compilation.
    with tempfile.TemporaryDirectory() as out:
        start = time.time()
        runs = bellmax.train(plain_agent("dqn"), seeds=range(seeds), out=out, **settings)
        times = {record["steps"]: record["time"] for record in runs[0].metrics}
    timed = seeds * (steps - timing.TIMED_FROM_STEP)
    return timed / (times[steps] - times[timing.TIMED_FROM_STEP]), min(times.values()) - start


def launch(cached):
    """Launches a minute: the second of `train`, up to the record of its first cycle of updates."""
    flags = ["--agent=dqn", "--env=CartPole-v1", "--steps=1100", "--eval_episodes=0"]
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for out in (f"{folder}/first", f"{folder}/second"):
            arguments = ["-m", "bellmax", "train", *flags, "--log_steps=1100", f"--out={out}"]
            launched, _ = timing.launch_python(arguments, **(cache if cached else {}))
        (record,) = bellmax.Run(out).metrics
    assert record["updates"]
    return 60 / (record["time"] - launched)


def offline(updates):
    """With the network and the batch of d3rlpy's defaults."""
    settings = {"agent.torso.sizes": (256, 256), "agent.head.num_quantiles": 32, "batch_size": 32}
    settings |= {"agent.dueling": False, "agent.torso.layer_norm": False, "validation": 0}
    with tempfile.TemporaryDirectory() as out:
        data = bellmax.import_data(timing.random_logs(), out=f"{out}/data")
        run = bellmax.train("cql", data=data, updates=updates, out=f"{out}/run", settings=settings)
        first, *_, last = run.metrics
    return (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])


def tree(batch_size):
    """With the exponent and the importance weights, which cpprb's calls include."""
    rng, tree = np.random.default_rng(0), bellmax.replay.SumTree(timing.TREE_SIZE)
    tree.update(np.arange(timing.TREE_SIZE), (rng.random(timing.TREE_SIZE) + 0.01) ** 0.6)
    errors = rng.random(batch_size) + 0.01

    def cycle():
        indices = tree.sample(batch_size, rng)
        priorities = tree.get(indices)
        tree.update(indices, errors**0.6)
        return (priorities.min() / priorities) ** 0.4

    return 1 / timing.seconds_per_call(cycle)


if __name__ == "__main__":
    timing.answer(
        {
            "dqn": functools.partial(train, "dqn"),
            "qrdqn": functools.partial(train, "qrdqn"),
            "loss": lambda: timing.quantile_loss_rate(bellmax.losses.quantile_huber),
            "pong-dqn": functools.partial(pong, "dqn"),
            "pong-qrdqn": functools.partial(pong, "qrdqn"),
            "pong-iqn": pong_iqn,
            "pong-dqn-bfloat16": functools.partial(pong, "dqn", dtype="bfloat16"),
            "pong-iqn-bfloat16": functools.partial(pong_iqn, dtype="bfloat16"),
            "pong-r2d2": pong_r2d2,
            "bootdqn": bootdqn,
            "offline": offline,
            "launch": launch,
            "tree": tree,
            "compiled": compiled,
        }
    )
