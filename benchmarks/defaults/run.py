"""Trains one agent on one task, and prints its return at a scale of 1 for each `SCALE:SEED`.

The agents `sb3-dqn` and `sb3-ppo` need Stable-Baselines3, and the others Bellmax.
"""

import sys

from benchmarks.defaults.flawed import FLAWED
from benchmarks.defaults.tasks import TASKS

PEER_STEPS = 100_000  # The budget of Bellmax's replay agents. Stable-Baselines3 has no default.


def ours(agent, task, scale, seed):
    import bellmax
    from bellmax.training import HostLoop

    config = bellmax.configure(agent=agent, env=task, env_args={"scale": scale}, seed=seed)
    with HostLoop(config) as loop:
        loop.advance(loop.config.step_limit)
        return task().score(bellmax.Policy(loop.learner, loop.state.weights))


def peer(agent, task, scale, seed):
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    algorithm = getattr(stable_baselines3, agent.removeprefix("sb3-").upper())
    model = algorithm("MlpPolicy", task(scale), seed=seed, device="cpu").learn(PEER_STEPS)
    actions, _ = model.predict(task().observations, deterministic=True)
    return task().following(actions)


if __name__ == "__main__":
    agent, name, *runs = sys.argv[1:]
    train = peer if agent.startswith("sb3-") else ours
    for run in runs:
        scale, seed = run.split(":")
        print(
            scale, seed, train(agent, (TASKS | FLAWED)[name], float(scale), int(seed)), flush=True
        )
