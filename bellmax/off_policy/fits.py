"""What fitted Q evaluation (Le et al., 2019) is asked, and what it answers."""

from typing import NamedTuple

import numpy as np


class Question(NamedTuple):
    """The return that is estimated: that of the first `horizon` steps, discounted by `gamma`.

    Attributes:
      limit: a length at which every episode is terminated, which says nothing of its state.
    """

    gamma: float
    horizon: int
    limit: int | None


class Fits(NamedTuple):
    """A model's view of the policy, and of the logging policy.

    Attributes:
      value: the policy's, from the start.
      refits: the same under the bootstrap, with each episode given a random weight.
      unsupported: the policy's discounted chance of a state where the logs lack its action.
      effective: the number of episodes that the value rests on, in effect.
      match_chance: the chance that the logs take the policy's action, in each step, [N].
      state_values: the policy's return from each state's own time up to the horizon, [S].
      logged_values: the same for the logging policy.
    """

    value: float
    refits: np.ndarray
    unsupported: float
    effective: float
    match_chance: np.ndarray
    state_values: np.ndarray
    logged_values: np.ndarray
