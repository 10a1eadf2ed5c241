"""Random problems with continuous states, which write logs and give any policy's true value.

A policy is a function from states, [B, D], to actions, [B].
"""

import numpy as np
from scipy import special

HORIZONS = (1, 2, 5, 20, 50, 200)
PAYMENTS = ("each step", "clicks", "at the end")
KINDS = ("good", "poor", "random", "near")
TRUTH_STEPS = 600_000


def random_network(rng, inputs, outputs, width=16):
    first, bias = rng.normal(size=(inputs, width)) / np.sqrt(inputs), rng.normal(size=width)
    second = rng.normal(size=(width, outputs)) / np.sqrt(width) * 1.6
    return lambda states: np.tanh(1.2 * states @ first + bias) @ second


class Drift:
    """States turn, fade and are pushed by the actions, in a way that depends on the state.

    The seed decides all: the horizon, the kind of reward, how narrow the logs are, and their size.
    """

    def __init__(self, seed, *, effect=1.0):
        rng = self.rng = np.random.default_rng(seed)
        self.seed = seed
        self.horizon, self.effect = HORIZONS[seed % len(HORIZONS)], effect
        self.size, self.actions = int(rng.choice([2, 4, 8])), int(rng.choice([2, 3, 5]))
        self.payment = PAYMENTS[rng.integers(len(PAYMENTS))]
        self.gamma = float(rng.choice([0.95, 0.99, 1]) if self.horizon < 200 else 0.99)
        self.stop_chance = float(rng.choice([0, 0.5])) / self.horizon
        turn = rng.normal(size=(self.size, self.size)) * 0.15 / np.sqrt(self.size)
        self.turn = rng.uniform(0.7, 0.92) * np.linalg.inv(np.eye(self.size) + turn - turn.T)
        self.push = random_network(rng, self.size, self.actions * self.size)
        self.pay = random_network(rng, self.size, self.actions + 1)
        self.habit = random_network(rng, self.size, self.actions)
        self.noise = float(rng.choice([0.05, 0.3]))
        # A quarter of the loggers hardly ever leave their habit.
        self.is_thin = bool(rng.random() < 0.25)
        self.sharpness, self.floor = (5.0, 0.0) if self.is_thin else (rng.uniform(0.5, 2), 0.15)
        self.episodes = int(min(rng.choice([1_000, 5_000]), 80_000 / self.horizon))
        self.gives_propensities = bool(rng.integers(2))

    def chances(self, states):
        usual = special.softmax(self.sharpness * self.habit(states), axis=1)
        return (1 - self.floor) * usual + self.floor / self.actions

    def worth(self, states):
        """What each action pays at once, before any squashing, [B, A]."""
        paid = self.pay(states)
        return paid[:, :1] + 0.6 * self.effect * paid[:, 1:]

    def policy(self, kind):
        """A `good` or a `poor` one, a `random` network, or one `near` the logger's habit."""
        other = random_network(self.rng, self.size, self.actions)
        scores = {
            "good": lambda states: self.worth(states) + 0.2 * other(states),
            "poor": lambda states: -self.worth(states) + 0.2 * other(states),
            "random": other,
            "near": lambda states: self.habit(states) + 0.4 * other(states),
        }[kind]
        return lambda states: scores(states).argmax(axis=1)

    def eight_policies(self):
        """From the best greedy rule to the logger's habit, each with its own flaws."""

        def blend(share):
            flaws = random_network(self.rng, self.size, self.actions)
            return lambda states: (
                share * self.worth(states) + (1 - share) * self.habit(states) + 0.3 * flaws(states)
            ).argmax(axis=1)

        return [blend(share) for share in np.linspace(0.3, 1, 8)]

    def play(self, policy, episodes, seed):
        """A table of steps. Without a policy, the logger plays."""
        rng = np.random.default_rng(seed)
        states, ids, steps = rng.normal(size=(episodes, self.size)), np.arange(episodes), []
        for time in range(self.horizon):
            each, chance = np.arange(len(ids)), np.ones(len(ids))
            if policy:
                action = policy(states)
            else:
                chances = self.chances(states)
                action = (chances.cumsum(axis=1)[:, :-1] < rng.random((len(ids), 1))).sum(axis=1)
                chance = chances[each, action]
            worth = self.worth(states)[each, action]
            stop = 2 * self.stop_chance * special.expit(states[:, 0]) * (self.horizon > 1)
            ends = (rng.random(len(ids)) < stop) | (time + 1 == self.horizon)
            reward = {
                "each step": worth + rng.normal(0, 0.5, len(ids)),
                "clicks": 1.0 * (rng.random(len(ids)) < special.expit(worth - 2)),
                "at the end": 1.0 * ends * (rng.random(len(ids)) < special.expit(worth)),
            }[self.payment]
            steps.append((ids, 0 * ids + time, action, reward, chance, *states.T))
            push = self.push(states).reshape(len(ids), self.actions, -1)
            push = push.mean(axis=1) + self.effect * (push[each, action] - push.mean(axis=1))
            states = states @ self.turn + 0.25 * push + rng.normal(0, self.noise, states.shape)
            states, ids = states[~ends], ids[~ends]
            if not len(ids):
                break
        names = ("episode", "step", "action", "reward", "propensity", *self.features)
        return dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))

    @property
    def features(self):
        return [f"x{index}" for index in range(self.size)]

    def value(self, policy):
        """By simulation, with the same random numbers for every policy as far as may be."""
        episodes = min(200_000, max(TRUTH_STEPS // self.horizon, 6_000))
        steps = self.play(policy, episodes, seed=12_345)
        return float(steps["reward"] @ self.gamma ** steps["step"] / episodes)

    def logs(self):
        return self.play(None, self.episodes, seed=[self.seed, 1])

    def data(self, out):
        import bellmax  # The peer's environment has none.

        roles = ["episode", "step", "action", "reward"] + ["propensity"] * self.gives_propensities
        named = {role: role for role in roles}
        return bellmax.import_data(self.logs(), obs=",".join(self.features), out=out, **named)


def as_candidate(policy):
    return lambda rows: policy(rows.to_numpy())
