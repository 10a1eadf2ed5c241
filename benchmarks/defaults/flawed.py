"""Twelve small tasks with exact answers and the flaws of real ones. They are not for tuning."""

import math

import numpy as np
from gymnasium import spaces

from benchmarks.defaults.tasks import Tabular, poisson

FORBIDDEN = -1e6


class Flawed(Tabular):
    """A task whose actions may have several dimensions, or be forbidden."""

    dimensions = ()

    def __init__(self, scale: float = 1.0):
        super().__init__(scale)
        if self.dimensions:
            self.action_space = spaces.MultiDiscrete(self.dimensions)

    def step(self, action):
        index = np.ravel_multi_index(action, self.dimensions) if self.dimensions else action
        return super().step(index)

    def random(self):
        """The return of random actions that are not forbidden, so that avoiding those earns 0."""
        is_allowed = self.reward.min(axis=-1) > FORBIDDEN
        return self.value(lambda q: q.mean(axis=1, where=is_allowed))


class Battery(Flawed):
    """Buy power, hold it or sell it. In one hour of ten the market is shut, and shows -9999."""

    start, horizon, num_actions = (0, 30), 48, 3

    def observe(self, state):
        return list(state)

    @staticmethod
    def outcomes(state, action):
        charge, price = state
        after = charge if price < 0 else min(max(charge + action - 1, 0), 4)
        for chance, following in ((0.1, -9999), *((0.15, p) for p in range(10, 70, 10))):
            yield chance, (after, following), (charge - after) * price


class Sonar(Flawed):
    """Choose the highest safe speed. Without an echo, the 16-bit sensor reads 65535."""

    start, horizon, num_actions = 6, 25, 4

    def observe(self, distance):
        return [distance]

    @staticmethod
    def outcomes(distance, speed):
        reward = speed if 3 * speed < distance else -2
        yield 0.04, 65535, reward
        for following in range(1, 13):
            yield 0.08, following, reward


class Servers(Flawed):
    """How many servers to run for a queue. A contract pays 5,000 each hour, whatever happens."""

    num_actions = 4

    def observe(self, queue):
        return [queue]

    @staticmethod
    def outcomes(queue, servers):
        left = max(queue - servers, 0)
        for arrivals, chance in poisson(1.5, 5):
            yield chance, min(left + arrivals, 10), 5_000 - servers**2 - 0.7 * left


class Greenhouse(Flawed):
    """Set the vent by the air pressure, in pascals. The weather goes on from episode to episode."""

    horizon, num_actions, state = 24, 3, 0

    def observe(self, weather):
        return [101_320 + weather]

    @staticmethod
    def outcomes(weather, vent):
        for chance, change in ((0.3, -1), (0.2, 0), (0.5, 1)):
            yield chance, (weather + change) % 9, -200 - abs(vent - weather // 3)

    def reset(self, *, seed=None, options=None):
        weather = self.state
        super().reset(seed=seed)
        self.state = weather
        return self.observations[weather], {}

    def state_dict(self):
        return {"weather": int(self.state)}

    def load_state_dict(self, state):
        self.state = state["weather"]


class Prospecting(Flawed):
    """Work for a wage of 1, or drill for a rare find of 400, whose odds depend on the rock."""

    horizon = 20

    @staticmethod
    def outcomes(rock, drill):
        odds = drill * (0.0002, 0.001, 0.01, 0.02)[rock]
        for following in range(4):
            yield odds / 4, following, 400
            yield (1 - odds) / 4, following, 1 - 2 * drill


class Insurance(Flawed):
    """Pay a premium of 2, or risk a loss of 500 that is likelier in a stormy season."""

    horizon = 20

    @staticmethod
    def outcomes(season, insure):
        odds = (0.0002, 0.001, 0.012, 0.02)[season]
        for following in range(4):
            yield odds / 4, following, -2 if insure else -500
            yield (1 - odds) / 4, following, -2 * insure


class Forklift(Flawed):
    """Load one or two crates, or deliver. A load above the limit costs a million."""

    start, horizon, num_actions = (0, 4), 40, 3

    def observe(self, state):
        return list(state)

    @staticmethod
    def outcomes(state, crates):
        load, limit = state
        if load + crates > limit:
            yield 1, state, FORBIDDEN
        elif crates:
            yield 1, (load + crates, limit), -0.3 * crates**2
        else:
            for following in range(3, 7):
                yield 0.25, (0, following), load**1.5 - 1


class Playlist(Flawed):
    """Match a song's tempo to a mood. The listener leaves at random, after ten songs on average."""

    num_actions = 5

    def observe(self, mood):
        return [60 + 20 * mood]

    @staticmethod
    def outcomes(mood, tempo):
        reward = 1 - 0.25 * abs(mood - tempo)
        yield 0.1, None, reward
        for following in range(5):
            yield 0.18, following, reward


class Adverts(Flawed):
    """More adverts pay more, and drive away some kinds of reader."""

    num_actions = 3

    @staticmethod
    def outcomes(reader, adverts):
        leaves = 0.1 + adverts * (0.0, 0.01, 0.25)[reader]
        yield leaves, None, 1 + 0.5 * adverts
        for following in range(3):
            yield (1 - leaves) / 3, following, 1 + 0.5 * adverts


class Gears(Flawed):
    """Pick a front and a rear gear, of 12 each. Their ratio must fit the slope."""

    horizon, dimensions, num_actions = 10, (12, 12), 144

    def observe(self, slope):
        return [slope]

    @staticmethod
    def outcomes(slope, action):
        front, rear = divmod(action, 12)
        miss = math.log((20 + 3 * front) / (11 + 2 * rear)) - (1.2 - 0.3 * slope)
        for following in range(5):
            yield 0.2, following, math.exp(-((miss / 0.15) ** 2))


class Courier(Flawed):
    """Choose the next town, a cargo and a dock. A trip pays only if all three go together."""

    horizon, dimensions, num_actions = 12, (5, 5, 5), 125

    @staticmethod
    def outcomes(town, action):
        destination, cargo, dock = map(int, np.unravel_index(action, (5, 5, 5)))
        fits = cargo == (town + 2 * destination) % 5 and dock == (cargo + destination) % 5
        yield 1, destination, (1 + town) * (fits and destination != town)


class Lock(Flawed):
    """Enter a code of six digits. A curriculum starts near its end, and moves back with success."""

    horizon, num_actions, opened = 12, 3, 0

    @staticmethod
    def outcomes(place, digit):
        is_right = digit == (2, 0, 1, 1, 0, 2)[place]
        yield (1, None, 1) if is_right and place == 5 else (1, (place + 1) * is_right, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.states.index(max(5 - self.opened // 20, 0))
        return self.observations[self.state], {}

    def step(self, action):
        outcome = super().step(action)
        self.opened += outcome[2]
        return outcome

    def state_dict(self):
        return {"opened": self.opened}

    def load_state_dict(self, state):
        self.opened = state["opened"]


FLAWED = {task.__name__: task for task in Flawed.__subclasses__()}
