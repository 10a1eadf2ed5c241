"""A policy's methods for batches. Exported policies include a copy of this file."""

import abc
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bellmax.errors import UserError
from bellmax.policies.arguments import read_levels, read_masks, read_memory
from bellmax.policies.batches import read_observations
from bellmax.policies.chunks import predict_in_chunks
from bellmax.policies.memory import require_rewards
from bellmax.policies.prediction import Prediction
from bellmax.spaces.acting import choose_actions, epsilon_greedy
from bellmax.spaces.spec import Spec


class BatchPolicy(abc.ABC):
    """Chooses actions for a batch, whose memory the caller keeps. A subclass runs the network.

    Args:
      spec: the task's observations and actions.
      first_memory: the memory at the start of an episode, [1, M], or None if there is no memory.
      seed: the seed for breaking ties and for random actions.
      reads_rewards: whether the memory must be given each reward.
    """

    stochastic = False  # Whether it samples its actions, instead of taking the best.

    def __init__(
        self, spec: Spec, first_memory: np.ndarray | None, seed: int, *, reads_rewards: bool
    ) -> None:
        self._spec, self._first_memory, self._reads_rewards = spec, first_memory, reads_rewards
        self._rng = np.random.default_rng(seed)

    @abc.abstractmethod
    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        """Computes `scores` and `memory` for packed observations, and `q_values` and `quantiles`
        if `values` and `levels` ask for them. Raises UserError if the agent lacks those."""

    @abc.abstractmethod
    def _sample(
        self, obs: np.ndarray, memory: np.ndarray | None, mask: np.ndarray, seeds: np.ndarray
    ) -> np.ndarray:
        """Samples each row's action index from its own seed. `memory` already includes `obs`."""

    @abc.abstractmethod
    def _has(self, output: Literal["q_values", "quantiles"]) -> bool:
        """Checks whether `_run` can compute this output."""

    @property
    def actions(self) -> list[Any]:
        """All actions in the form that `act` returns, in the order of their indices."""
        self._spec.require_listed("`actions` lists")
        return [self._spec.action(index) for index in range(self._spec.num_actions)]

    def predict(
        self,
        obs: Any,
        *,
        mask: ArrayLike | None = None,
        levels: Sequence[float] | None = None,
        memory: ArrayLike | EllipsisType | None = ...,
        epsilon: float = 0.0,
        seed: int | np.random.Generator | None = None,
    ) -> Prediction:
        """Computes actions, values and quantiles for a batch of B observations.

        Each row gets what `act`, `q_values` and `quantiles` would give it. The rows are
        independent, not the steps of one episode, and the memory that `act` keeps is not used.

        Args:
          obs: a list of raw observations, an array [B, ...], a dict or tuple of such arrays as a
            vector environment returns, or a pandas, Arrow or polars data frame. A policy that was
            trained on a table finds its columns by name, also in a dict, and ignores any others.
          mask: legal actions, [B, A], in the order of `actions`. Each row may have any form that
            `act` takes, and a tuple may hold an array [B, ...] for each action dimension.
            `"all"` allows every action.
          levels: L numbers from 0 to 1, at which to compute quantiles.
          memory: required if the policy has a memory (an RNN state). Give None to start an episode
            in every row, or the last prediction's `memory`, [B, M]. `forget` resets some rows.
          epsilon: each row's probability of a uniformly random legal action.
          seed: the seed for all random choices. None uses the policy's own generator.

        Returns:
          A `Prediction`, with a row for each observation.

        Raises:
          UserError: for a single observation, an ambiguous shape, a missing `memory`, or an
            invalid row. Rows are counted from 0.
        """
        batch = read_observations(self._spec, obs)
        legal = read_masks(self._spec, mask, len(batch)) if self._restricts(mask) else None
        before = read_memory(memory, self._first_memory, len(batch))
        taus = None if levels is None else read_levels(levels)
        if taus is not None and not self._has("quantiles"):
            taus = None
        if not isinstance(epsilon, int | float | np.number) or not 0 <= float(epsilon) <= 1:
            raise UserError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
        rng = self._rng if seed is None else np.random.default_rng(seed)
        draws = rng.random((len(batch), 2))  # In the order in which calls of `act` would draw.

        def predict_chunk(obs: np.ndarray, mask: Any, memory: Any, draws: np.ndarray) -> Prediction:
            return self.predict_packed(
                obs,
                mask=mask,
                levels=taus,
                memory=memory,
                epsilon=epsilon,
                draws=draws.T,
                values=self._has("q_values"),
            )

        return predict_in_chunks(self._spec, predict_chunk, batch, legal, before, draws)

    def predict_packed(
        self,
        obs: np.ndarray,
        *,
        mask: np.ndarray | None = None,
        levels: np.ndarray | None = None,
        memory: np.ndarray | None = None,
        epsilon: float = 0.0,
        draws: np.ndarray | None = None,
        values: bool = False,
    ) -> Prediction:
        """Works as `predict` does, but calls the network once, without checks, chunks or padding.

        It is meant for loops, and compiles once for each batch size.

        Args:
          obs: packed observations, [B, ...], as `bellmax.envs.make` and data sets give them.
          mask: legal actions, [B, A], as booleans.
          levels: the levels at which to compute quantiles, [L].
          memory: the last prediction's `memory`, [B, M]. None starts an episode in every row.
          epsilon: as in `predict`. It needs `draws`.
          draws: random numbers from [0, 1), [2, B], for exploration, sampling and ties. With
            None, the first of the best actions is chosen.
          values: whether to compute `q_values`.

        Raises:
          UserError: if `levels` or `values` ask for an output that the agent does not have.
        """
        if draws is None and epsilon:
            raise UserError("epsilon needs draws, such as rng.random((2, len(obs))).")
        if memory is None and self._first_memory is not None:
            memory = self._first_memory.repeat(len(obs), axis=0)
        if self._reads_rewards:
            require_rewards(memory)
        outputs = self._run(obs, memory, values, levels)
        indices = self._choose(obs, outputs, self._combine_masks(obs, mask), epsilon, draws)
        return Prediction(actions=self._spec.action_array(indices), indices=indices, **outputs)

    def forget(self, memory: np.ndarray | None, done: ArrayLike) -> np.ndarray | None:
        """Returns a prediction's memory, reset in the rows whose episode has ended.

        Args:
          memory: [B, M], or None, which stays None.
          done: booleans, [B].
        """
        if memory is None or self._first_memory is None:
            return None
        ended = np.asarray(done, bool)
        if ended.shape != (len(memory),):
            raise UserError(f"done must hold {len(memory)} flags, one for each row of the memory.")
        return np.where(ended[:, None], self._first_memory, memory)

    def _choose(
        self,
        obs: np.ndarray,
        outputs: dict[str, Any],
        legal: np.ndarray | None,
        epsilon: float,
        draws: np.ndarray | None,
    ) -> np.ndarray:
        """Chooses action indices from the `outputs` of `_run`, as `predict_packed` describes."""
        scores, choices = outputs["scores"], self._spec.choices
        if draws is None or not self.stochastic:
            draws = np.zeros((2, len(obs))) if draws is None else draws
            return choose_actions(scores, legal, epsilon, draws, choices)
        mask = np.ones(scores.shape, bool) if legal is None else legal
        sampled = self._sample(obs, outputs["memory"], mask, (draws[1] * 2**32).astype(np.uint32))
        return epsilon_greedy(sampled, draws[0] < epsilon, draws[1], choices, legal)

    def _combine_masks(self, obs: np.ndarray, mask: np.ndarray | None) -> np.ndarray | None:
        """Intersects `mask` with any mask in the packed observations, unless no action remains."""
        if not self._spec.mask_path:
            return mask
        given = True if mask is None else mask
        legal = self._spec.masks_in(obs) & given
        return np.where(self._spec.allows_any(legal)[:, None], legal, given)

    def _restricts(self, mask: Any) -> bool:
        """Checks whether a mask was given. Raises UserError if one is needed and was left out."""
        if mask is None and self._spec.masked and not self._spec.mask_path:
            raise UserError(
                "This policy was trained with action masks, so it has not learned to avoid illegal "
                'actions. Give mask=, or mask="all" if every action is legal.'
            )
        return not (mask is None or (isinstance(mask, str) and mask == "all"))
