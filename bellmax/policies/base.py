"""A policy's methods for one observation. Exported policies include a copy of this file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.errors import UserError
from bellmax.policies.arguments import read_levels, read_rewards
from bellmax.policies.batch_policy import BatchPolicy
from bellmax.policies.memory import require_rewards, with_rewards
from bellmax.spaces.fields import MALFORMED


class BasePolicy(BatchPolicy):
    """Plays one episode at a time, and keeps its memory. Loaded and exported policies extend it."""

    _memory: np.ndarray | None = None  # [1, M] after the first `reset`, if the policy has a memory.

    def reset(self) -> None:
        """Starts an episode. A policy with a memory needs this before each one, the first too."""
        self._memory = self._first_memory

    def act(self, obs: Any, mask: ArrayLike | None = None) -> Any:
        """Chooses a legal action for one observation: the best or, if `stochastic`, a sampled one.

        Ties are broken at random.
        If the policy has a memory, this adds the observation to it. So call `q_values` and similar
        methods before `act`, or they will see the observation twice.

        Args:
          obs: a raw observation. For a policy that was trained on a table, a mapping from column
            names to values, or the values in the order of the columns.
          mask: legal actions, [A], in the order of `actions`, or one mask per action dimension, in
            a tuple or concatenated. A mask inside the observation is applied automatically.
            A policy that was trained with other masks needs one, or `"all"` to allow every action.

        Returns:
          The action in the environment's own form, or its label.

        Raises:
          UserError: if the policy has a memory, and `reset` has never been called.
        """
        if self._memory is None and self._first_memory is not None:
            raise UserError(
                "This policy has a memory (an RNN state), so it must know when an episode starts. "
                "Call policy.reset() before each episode, including the first."
            )
        packed = self._pack(obs)
        legal = self._legal(packed, mask)
        if self._reads_rewards:
            require_rewards(self._memory)
        outputs = self._run(packed, self._memory, False, None)
        self._memory = outputs["memory"]
        indices = self._choose(packed, outputs, legal, 0, self._rng.random((2, 1)))
        return self._spec.action(int(indices[0]))

    def scores(self, obs: Any) -> np.ndarray:
        """Returns what `act` maximises for one raw observation, [A]. The memory is unchanged."""
        return self._outputs_at(obs)["scores"][0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Returns each action's expected return for one raw observation. The memory is unchanged.

        Returns:
          [A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no action values.
        """
        return self._outputs_at(obs, values=True)["q_values"][0]

    def disagreement(self, obs: Any) -> np.ndarray:
        """Measures how much an ensemble's members differ on one raw observation.

        Returns:
          The standard deviation of their `q_values`, [A]. It is large where training had little
          data, but it is not a confidence interval. The memory is unchanged.

        Raises:
          UserError: if the agent has no ensemble.
        """
        outputs = self._outputs_at(obs, values=self._has("q_values"))
        if "disagreement" not in outputs:
            raise UserError("This policy has no ensemble. Train one, such as --agent=bootdqn.")
        return outputs["disagreement"][0]

    def quantiles(self, obs: Any, levels: Sequence[float]) -> np.ndarray:
        """Returns each action's return quantiles for one raw observation. The memory is unchanged.

        Args:
          obs: as in `act`.
          levels: L numbers from 0 to 1.

        Returns:
          [L, A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no return distribution.
        """
        return self._outputs_at(obs, levels=read_levels(levels))["quantiles"][0]

    def remember(self, reward: ArrayLike, memory: np.ndarray | None = None) -> np.ndarray | None:
        """Gives the policy the reward of its last action. Call it after each step, before `forget`.

        A policy that was trained with `static_cvar` needs this. Any other ignores it.

        Args:
          reward: the raw reward of the last `act` or, with `memory`, of each row, [B].
          memory: a prediction's memory, [B, M]. With None, the memory of `act` is updated.

        Returns:
          The memory for the next prediction, or None if none was given.
        """
        if not self._reads_rewards:
            return memory
        if memory is not None:
            return with_rewards(np.asarray(memory), read_rewards(reward, len(memory)))
        rewards = read_rewards(reward, 1)
        if self._memory is not None:
            self._memory = with_rewards(self._memory, rewards)
        return None

    @property
    def _current_memory(self) -> np.ndarray | None:
        """The memory of `act` or, before the first `reset`, that of an episode's start."""
        return self._first_memory if self._memory is None else self._memory

    def _outputs_at(
        self, obs: Any, *, values: bool = False, levels: np.ndarray | None = None
    ) -> dict[str, Any]:
        return self._run(self._pack(obs), self._current_memory, values, levels)

    def _pack(self, obs: Any) -> np.ndarray:
        """Checks a raw observation, and packs it as a batch of one."""
        try:
            packed = self._spec.pack(obs)
            self._spec.require_finite(packed)
        except MALFORMED as error:
            raise UserError(f"Give one valid observation, in its raw form ({error}).") from error
        return packed[None]

    def _legal(self, packed: np.ndarray, mask: ArrayLike | None) -> np.ndarray | None:
        """Returns the legal actions for one observation, [1, A], or None if all are legal."""
        given = self._spec.mask_checked(mask)[None] if self._restricts(mask) else None
        return self._combine_masks(packed, given)
