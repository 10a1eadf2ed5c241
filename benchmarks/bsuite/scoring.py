"""bsuite's scores (Osband et al., 2020), from the logs of training. They count every episode."""

import itertools
from typing import NamedTuple

import numpy as np
from bsuite import sweep

_BASIC = ("bandit", "catch", "mountain_car", "cartpole")
EXPERIMENTS = (
    *(name + variation for variation in ("", "_noise", "_scale") for name in _BASIC),
    *("cartpole_swingup", "deep_sea", "deep_sea_stochastic"),
    *("umbrella_length", "umbrella_distract", "discounting_chain", "memory_len", "memory_size"),
)
_RATIOS = (10, 12, 14, 17, 20, 25, 30, 40, 50, 60, 70, 80, 90)
# The episode counts at which bsuite looks at a Deep Sea run.
LOGGED_EPISODES = {*range(1, 10), *(ratio * 10**power for ratio in _RATIOS for power in range(4))}


class Outcome(NamedTuple):
    """A run: the episode count of each of its records, and the sums up to each, by name."""

    bsuite_id: str
    episodes: np.ndarray
    totals: dict

    @classmethod
    def of(cls, bsuite_id, records):
        """From a log that has the metrics of `measure`. Records hold means over new episodes."""
        records = [record for record in records if "return" in record]
        episodes = np.array([record["episodes"] for record in records])
        counts = np.diff(episodes, prepend=0)
        names = ["return", *(name for name in records[0] if name.startswith("user/"))]
        totals = {
            name.removeprefix("user/"): np.cumsum(counts * [record[name] for record in records])
            for name in names
        }
        return cls(bsuite_id, episodes, totals)

    @property
    def settings(self):
        return sweep.SETTINGS[self.bsuite_id]

    def mean(self, name):
        return self.totals[name][-1] / self.episodes[-1]


def measure(obs, info):
    """The runs' `--metrics`: bsuite's counters of each episode, and whether it was a good one."""
    if "raw_return" not in info:
        return info
    return info | {f"over_{bar}": info["raw_return"] > bar for bar in (100, 500)}


def tags(experiment):
    return {tag for tag, ids in sweep.TAGS.items() if f"{experiment}/0" in ids}


def episode_limit(bsuite_id):
    """The last episode that can change a run's score."""
    budget = sweep.EPISODES[bsuite_id]
    if not bsuite_id.startswith("deep_sea"):
        return budget
    deadline = 2 ** sweep.SETTINGS[bsuite_id]["size"] + 100
    return max(count for count in LOGGED_EPISODES if count <= budget and count < deadline)


def solved_at(run):
    """The logged episode by which a Deep Sea run had beaten dithering, or None."""
    threshold, first = (0.8, 100) if "stochastic" in run.bsuite_id else (0.9, 1)
    for episode, bad in zip(run.episodes, run.totals["total_bad_episodes"], strict=True):
        counts = episode in LOGGED_EPISODES and first <= episode <= episode_limit(run.bsuite_id)
        if counts and round(bad) / episode < threshold:
            return int(episode)
    return None


def is_settled(run):
    """Whether more episodes would leave its score as it is."""
    is_solved = run.bsuite_id.startswith("deep_sea") and solved_at(run) is not None
    return is_solved or run.episodes[-1] >= episode_limit(run.bsuite_id)


def score(experiment, runs):
    """From 0 to 1, over some runs of one experiment."""
    task, _, variation = experiment.rpartition("_")
    if variation not in ("noise", "scale"):
        return float(_RULES[experiment](runs))

    def level(run):
        return run.settings["noise_scale" if variation == "noise" else "reward_scale"]

    groups = itertools.groupby(sorted(runs, key=level), level)
    scores = [_RULES[task](list(group)) for _, group in groups]
    return float(np.mean(scores) + max(np.mean(scores) - np.std(scores), 0)) / 2


def _regret_score(regret, baseline):
    return np.clip(1 - regret / baseline, 0, 1)


def _mean(runs, name):
    return np.mean([run.mean(name) for run in runs])


def _balancing(runs, best, good):
    """Half for the regret, and half for the share of runs that had one good episode."""
    had_one = np.mean([run.mean(f"over_{good}") > 0 for run in runs])
    return (_regret_score(best - _mean(runs, "raw_return"), best) + had_one) / 2


def _each(rule):
    return lambda runs: np.mean([rule(run) for run in runs])


_RULES = {
    "bandit": lambda runs: _regret_score(_mean(runs, "total_regret"), 0.5),
    "catch": lambda runs: _regret_score(_mean(runs, "total_regret"), 1.6),
    "mountain_car": lambda runs: _regret_score(-100 - _mean(runs, "raw_return"), 1000),
    "cartpole": lambda runs: _balancing(runs, best=1000, good=500),
    "cartpole_swingup": _each(lambda run: _balancing([run], best=700, good=100)),
    "deep_sea": _each(lambda run: solved_at(run) is not None),
    "deep_sea_stochastic": _each(lambda run: solved_at(run) is not None),
    "umbrella_length": _each(lambda run: run.mean("total_regret") < 0.5),
    "umbrella_distract": _each(lambda run: run.mean("total_regret") < 0.5),
    "discounting_chain": lambda runs: _regret_score(1.1 - _mean(runs, "return"), 0.1),
    "memory_len": _each(lambda run: run.mean("total_perfect") > 0.625),
    "memory_size": _each(lambda run: run.mean("total_perfect") > 0.625),
}
