"""d3rlpy's side of the offline benchmark."""

import json
import sys
import time
import types

import d3rlpy
import gymnasium
import numpy as np
import torch

from benchmarks import timing
from benchmarks.ope import public
from benchmarks.ope.problems import Drift

QUIET = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
FQE_UPDATES = 3_000


def fit(algorithm, arrays, updates):
    algorithm.fit(d3rlpy.dataset.MDPDataset(**arrays), updates, updates, **QUIET)


def score(path, env, seed, updates, episodes):
    """Its defaults, with standardised observations as in Bellmax."""
    d3rlpy.seed(int(seed))
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    algorithm = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler).create("cpu:0")
    fit(algorithm, dict(np.load(path)), int(updates))
    env = gymnasium.make(env)
    env.reset(seed=0)
    return d3rlpy.metrics.evaluate_qlearning_with_environment(algorithm, env, int(episodes))


def rate(updates):
    """Two layers of 256, 32 quantiles, batches of 32 and double Q-learning."""
    quantiles = d3rlpy.models.QRQFunctionFactory(n_quantiles=32)
    algorithm = d3rlpy.algos.DiscreteCQLConfig(q_func_factory=quantiles).create("cpu:0")
    data = d3rlpy.dataset.MDPDataset(**timing.random_logs())
    algorithm.fit(data, 100, 100, **QUIET)
    start = time.perf_counter()
    algorithm.fit(data, int(updates), int(updates), **QUIET)
    return int(updates) / (time.perf_counter() - start)


def arrays_of(problem, *, with_time=False):
    logs = problem.logs()
    order = np.lexsort((logs["step"], logs["episode"]))
    logs = {name: column[order] for name, column in logs.items()}
    columns = [logs[name] for name in problem.features]
    columns += [logs["step"] / problem.horizon] * with_time
    return {
        "observations": np.float32(columns).T,
        "actions": logs["action"],
        "rewards": np.float32(logs["reward"]),
        "terminals": np.append(logs["step"][1:] == 0, True),
    }


def learn(agent, seed, updates):
    """The true value of its policy on a problem of the `ope` benchmark, and the seconds."""
    d3rlpy.seed(int(seed))
    problem = Drift(int(seed))
    config = getattr(d3rlpy.algos, f"Discrete{agent.upper()}Config")(
        gamma=problem.gamma,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        # The defaults are for a million updates on Atari. These two are Bellmax's.
        learning_rate=1e-3,
        target_update_interval=100,
    )
    algorithm, arrays, start = config.create("cpu:0"), arrays_of(problem), time.perf_counter()
    fit(algorithm, arrays, int(updates))
    seconds = time.perf_counter() - start
    return problem.value(lambda states: algorithm.predict(np.float32(states))), seconds


def learn_one_step(name, folder, updates):
    """The true values of its CQL and its BCQ on skewed logs of a public data set."""
    problem, values = public.skewed(name, folder), {}
    own = slice(len(problem.rows) * 4 // 5)
    arrays = {
        "observations": problem.x[problem.rows[own]],
        "actions": problem.action[own],
        "rewards": np.float32(problem.reward[own]),
        "terminals": np.ones(own.stop, bool),
    }
    for agent in ("CQL", "BCQ"):
        d3rlpy.seed(0)
        config = getattr(d3rlpy.algos, f"Discrete{agent}Config")(
            observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
            reward_scaler=d3rlpy.preprocessing.StandardRewardScaler(),
            learning_rate=1e-3,
            batch_size=64,
        )
        fit(algorithm := config.create("cpu:0"), arrays, int(updates))
        values[f"d3rlpy {agent}"] = problem.value(algorithm.predict, fresh=True)
    return values


def estimate(seed):
    """DiscreteFQE's values of a problem's eight policies, and the seconds. It is told the time."""
    d3rlpy.seed(int(seed))
    problem = Drift(int(seed))
    arrays = arrays_of(problem, with_time=True)
    starts = arrays["observations"][np.roll(arrays["terminals"], 1)]
    config = d3rlpy.ope.FQEConfig(gamma=problem.gamma, learning_rate=1e-3)
    values, start = [], time.perf_counter()
    for policy in problem.eight_policies():

        def act(obs, policy=policy):
            return torch.as_tensor(policy(np.asarray(obs)[:, :-1]))

        algorithm = types.SimpleNamespace(impl=types.SimpleNamespace(predict_best_action=act))
        fqe = d3rlpy.ope.DiscreteFQE(algorithm, config, "cpu:0")
        fit(fqe, arrays, FQE_UPDATES)
        values.append(float(fqe.predict_value(starts, act(starts).numpy()).mean()))
    return values, time.perf_counter() - start


if __name__ == "__main__":
    parts = {part.__name__: part for part in (score, rate, learn, learn_one_step, estimate)}
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
