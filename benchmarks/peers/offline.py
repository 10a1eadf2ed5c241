"""d3rlpy's side of the offline benchmark."""

import json
import sys
import time

import d3rlpy
import gymnasium
import numpy as np

from benchmarks import timing

QUIET = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}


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


if __name__ == "__main__":
    print(json.dumps({"score": score, "rate": rate}[sys.argv[1]](*sys.argv[2:])))
