"""Random tabular problems: their logs, and their exact values by dynamic programming."""

import dataclasses

import numpy as np

import bellmax


@dataclasses.dataclass
class Problem:
    """`moves` [S, A, S] may add up to less than 1; the rest ends the episode. State 0 or 1 starts.

    Rewards are 1 with the chance `pay`, or else normal round it with the deviation `noise`.
    """

    moves: np.ndarray
    pay: np.ndarray
    noise: float | None
    logger: np.ndarray
    gamma: float
    limit: int | None

    @classmethod
    def random(cls, rng):
        states, actions = ((4, 2), (8, 3), (12, 4))[rng.integers(3)]
        limit = (None, None, 5, 12)[rng.integers(4)]
        moves = rng.dirichlet(np.full(states, 0.4), (states, actions))
        if limit is None:
            moves *= rng.uniform(0.7, 0.92, (states, actions, 1))
        logger = 0.8 * rng.dirichlet(np.ones(actions), states) + 0.2 / actions
        noise, gamma = (None, 0.5)[rng.integers(2)], float(rng.choice([0.8, 0.95, 1]))
        return cls(moves, rng.random((states, actions)), noise, logger, gamma, limit)

    def extreme(self, pick):
        """The value of the policy that `pick`s among action values, [S, A] -> [S]."""
        values = np.zeros(len(self.pay))
        for _ in range(self.limit or 1_000):
            values = pick(self.pay + self.gamma * self.moves @ values, axis=1)
        return values[:2].mean()

    def value(self, policy):
        return self.extreme(lambda q, axis: (policy * q).sum(axis))

    def logs(self, episodes, rng):
        def draw(chances):
            return (rng.random((len(chances), 1)) > chances.cumsum(axis=1)).sum(axis=1)

        rows, episode, state = [], np.arange(episodes), rng.integers(2, size=episodes)
        while len(episode) and len(rows) != self.limit:
            action = draw(self.logger[state])
            pay = self.pay[state, action]
            reward = (
                rng.normal(pay, self.noise) if self.noise else 1.0 * (rng.random(len(pay)) < pay)
            )
            rows.append(
                (episode, 0 * state + len(rows), state, action, reward, self.logger[state, action])
            )
            state = draw(self.moves[state, action])
            episode, state = (x[state < len(self.pay)] for x in (episode, state))
        names = ("episode", "step", "state", "action", "reward", "propensity")
        return dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))

    def data(self, episodes, rng, out, *, propensities=True, sign=1, noise=False):
        logs = self.logs(episodes, rng)
        logs["reward"] *= sign
        roles = {name: name for name in logs if name != "state"}
        if not propensities:
            del roles["propensity"]
        obs = "state,noise" if noise else "state"
        logs["noise"] = rng.random(len(logs["state"]))
        return bellmax.import_data(logs, out=out, obs=obs, categorical="state", **roles)
