"""ICU-Sepsis (Choudhary et al., 2024): 716 states, 25 actions, and a reward of 1 for survival.

Its tables are read from the package: `pip install --no-deps icu-sepsis==2.0.1`.
"""

import importlib.util
from pathlib import Path

import numpy as np

import bellmax

STATES = 713  # The later ones end an episode.


class Sepsis:
    def __init__(self):
        package = Path(importlib.util.find_spec("icu_sepsis").origin).parent
        tables = np.load(package / "envs/assets/dynamics.npz")
        self.moves, self.pay, self.start = tables["tx_mat"], tables["r_mat"], tables["d_0"]
        self.clinicians = tables["expert_policy"]

    def data(self, episodes, seed, out):
        rng = np.random.default_rng(seed)

        def draw(chances):
            return (chances.cumsum(axis=1)[:, :-1] < rng.random((len(chances), 1))).sum(axis=1)

        rows, ids, state = [], np.arange(episodes), draw(np.tile(self.start, (episodes, 1)))
        while len(ids):
            action = draw(self.clinicians[state])
            after = draw(self.moves[state, action])
            rows.append((ids, 0 * ids + len(rows), state, action, self.pay[state, action, after]))
            ids, state = ids[after < STATES], after[after < STATES]
        names = ("episode", "step", "state", "action", "reward")
        logs = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
        roles = {name: name for name in names if name != "state"}
        return bellmax.import_data(logs, obs="state", categorical="state", out=out, **roles)

    def value(self, chances, gamma):
        """Exactly, for a policy's chances of the actions, [S, A]."""
        moves = np.einsum("sa,sat->st", chances[:STATES], self.moves[:STATES])
        pay = np.einsum("sa,sa->s", chances[:STATES], (self.moves * self.pay).sum(axis=2)[:STATES])
        values = np.linalg.solve(np.eye(STATES) - gamma * moves[:, :STATES], pay)
        return float(self.start[:STATES] @ values)
