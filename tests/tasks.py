"""Small environments whose right answers are known exactly."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces

END = None


class Table(gymnasium.Env):
    """`moves[state][action]` is a list of equally likely (next state, reward)."""

    def __init__(self, moves, *, starts=(0,), limit=None, masks=None):
        self.moves, self.starts, self.limit, self.masks = moves, starts, limit, masks
        self.observation_space = spaces.Discrete(len(moves))
        self.action_space = spaces.Discrete(len(moves[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.pick(self.starts), 0
        return self.state, self.info()

    def step(self, action):
        assert not self.masks or self.masks[self.state][action], "an illegal action was taken"
        after, reward = self.pick(self.moves[self.state][action])
        self.time += 1
        if after is END:
            return self.state, reward, True, False, self.info(ended=True)
        self.state = after
        return after, reward, False, self.time == self.limit, self.info()

    def pick(self, options):
        return options[int(self.np_random.random() * len(options))]

    def info(self, ended=False):
        return {"action_mask": np.array(self.masks[self.state]) * (not ended)} if self.masks else {}


def chain():
    stops, goes = (0.5, 0.95, 0.2, 0), ((1, 0), (2, 0), (3, 0), (END, 1))
    return Table([[[(END, r)], [go]] for r, go in zip(stops, goes, strict=True)], starts=range(4))


def time_limit():
    return Table([[[(1, 0)]], [[(1, 1)]]], limit=5)


def corridor():
    return Table([[[move]] for move in ((1, 1), (2, 0), (3, 2), (4, 0), (END, 3))])


def two_coins():
    return Table([[[(1, 0), (1, 2)]], [[(END, 0), (END, 2)]]])


def safe_or_gamble():
    return Table([[[(1, 0)], [(1, 0)]], [[(END, 0.5)], [(END, -4), (END, 8)]]])


def loop():
    return Table([[[(0, 1)], [(0, 0)]]], limit=10)


def rare_prize():
    return Table([[[(END, 0)] * 9 + [(END, 1)]]])


def masked():
    """The middle action pays 100, and is legal in state 2 alone. State 0 leads to state 1."""
    pays = [[(END, 1)], [(END, 100)], [(END, 3)]]
    masks = [(1, 0, 0), (1, 0, 1), (1, 1, 1)]
    return Table([[[(1, 0)]] * 3, pays, pays], masks=masks)


def cue():
    """State 0 or 1 is the cue. Five steps later, the matching action pays 1 (left) or 0.5."""
    waits = [[[(state + 2, 0)]] * 2 for state in range(10)]
    env = Table([*waits, [[(END, 1)], [(END, 0)]], [[(END, 0)], [(END, 0.5)]]], starts=(0, 1))
    return gymnasium.wrappers.TransformObservation(
        env, lambda state: state if state < 2 else 2 + (state >= 10), spaces.Discrete(4)
    )


def bandit():
    return Table([[[(END, 1)], [(END, 0)]]])


def categories():
    """Moves to one of four states with the chances 0.7, 0.2, 0.09 and 0.01, and pays nothing."""
    moves = [(0, 0)] * 70 + [(1, 0)] * 20 + [(2, 0)] * 9 + [(3, 0)]
    return Table([[moves]] * 4, limit=50)


class Counter(gymnasium.Env):
    """Observes (its episode's length, the time). The length follows from the first seed."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths, *, truncates=False):
        self.length, self.truncates = next(lengths), truncates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.length, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        obs = np.float32([self.length, self.time])
        return obs, 1.0, over and not self.truncates, over and self.truncates, {"time": self.time}


class Spaces(gymnasium.Env):
    """Random observations of any space. Insists that actions lie in theirs."""

    def __init__(self, observations, actions=None):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.time == 7, {}


class Faulty(gymnasium.Wrapper):
    """CartPole until its `at`-th step, unless the file `repaired` exists."""

    def __init__(self, fault, at=250):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.left = fault, at

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.left -= 1
        if self.left == 0 and not os.access("repaired", os.F_OK):
            match self.fault:
                case "hang":
                    os.close(os.open("hanging", os.O_CREAT))
                    time.sleep(60)
                case "SIGINT" | "SIGTERM":
                    signal.raise_signal(getattr(signal, self.fault))
        return obs, reward, *rest


class Unseeded(gymnasium.Env):
    """Ignores its seed. Observes (a number that is new in each episode, the time)."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.name, self.time = np.random.default_rng().random(), 0
        return np.float32([self.name, 0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.name, self.time]), 1.0, self.time == 7, False, {}


def pole_angle(obs, info):
    return {"angle": abs(obs[2])}


class Screen(gymnasium.Env):
    """Random pictures and masks. Pays for matching the first pixel, and ends at random."""

    observation_space = spaces.Box(0, 255, (20, 20, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def look(self):
        self.picture = self.np_random.integers(256, size=(20, 20, 3), dtype=np.uint8)
        self.mask = np.arange(3) != self.np_random.integers(3)
        return self.picture, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "an illegal action was taken"
        reward, end = float(action == self.picture[0, 0, 0] % 3), self.np_random.random()
        obs, info = self.look()
        return obs, reward, end < 0.05, end > 0.9, info


def two_rounds():
    """Pays 0 or 3, and then a safe 1 or a gamble on 0 or 4. The best CVaR at 0.5 is 2.

    It takes the gamble after 0 and the safe 1 after 3, which no rule on the state alone can.
    """
    return Table([[[(1, 0), (1, 3)]] * 2, [[(END, 1)], [(END, 0), (END, 4)]]])


def two_starts():
    """The same, with the first round's outcome known from the start state."""
    second_round = [[(END, 1)], [(END, 0), (END, 4)]]
    return Table([[[(2, 0)]] * 2, [[(2, 3)]] * 2, second_round], starts=(0, 1))


def small_stakes():
    """A sure 0.15, or 1 with chance 0.7. The gamble's CVaR at 0.25 is 0."""
    return Table([[[(1, 0)], [(2, 0)]], [[(END, 0.15)]] * 2, [[(END, 1)] * 7 + [(END, 0)] * 3] * 2])
