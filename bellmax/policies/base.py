"""What loaded and exported policies share. Exported policies carry a copy of this file."""

import abc
import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bellmax.errors import UserError
from bellmax.policies.batches import read_masks, read_observations
from bellmax.policies.memory import add_rewards, read_done, read_memory, require_rewards
from bellmax.policies.prediction import Prediction
from bellmax.policies.reminders import MemoryReminders
from bellmax.spaces.acting import choose_actions
from bellmax.spaces.notices import Notices
from bellmax.spaces.spec import Spec

# `predict` pads each chunk to one of these sizes, so that it compiles four times at most.
_CHUNK_SIZES = (1, 8, 64, 512)
_CHUNK_NUMBERS = 1 << 22  # Bounds a chunk's inputs and outputs, and with them its temporaries.
_OUTPUTS_PER_ACTION = 32  # As many as a typical return distribution has.


class BasePolicy(abc.ABC):
    """Everything about a policy but its network.

    Args:
      spec: the task's observations and actions.
      first_memory: the memory at an episode's start, [1, M], or None.
      seed: the seed of ties and of random actions.
      reads_rewards: whether the memory must be told each reward.
    """

    def __init__(
        self, spec: Spec, first_memory: np.ndarray | None, seed: int, *, reads_rewards: bool = False
    ) -> None:
        self._spec, self._first_memory, self._reads_rewards = spec, first_memory, reads_rewards
        self._rng, self._notices = np.random.default_rng(seed), Notices()
        self._reminders: MemoryReminders | None = None
        self.reset()
        if first_memory is not None:  # Only now, since that reset was not the caller's.
            self._reminders = MemoryReminders(self._notices)

    @abc.abstractmethod
    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        """The `scores` and `memory` for packed observations, and `q_values` and `quantiles` if
        `values` and `levels` ask for them. Raises UserError if the agent has no such thing."""

    @abc.abstractmethod
    def _has(self, output: Literal["q_values", "quantiles"]) -> bool:
        """Whether `_run` can give this."""

    @property
    def actions(self) -> list[Any]:
        """What `act` returns for each action's number."""
        self._spec.require_listed("`actions` lists")
        return [self._spec.action(index) for index in range(self._spec.num_actions)]

    def reset(self) -> None:
        """Forgets all observations that `act` has seen. Call it when an episode starts."""
        self._memory = self._first_memory
        if self._reminders:
            self._reminders.reset()

    def act(self, obs: Any, mask: ArrayLike | None = None) -> Any:
        """The best legal action for one observation. Ties break at random.

        The observation enters any memory, so ask for its values before this call.

        Args:
          obs: a raw observation. For a policy that was trained on a table, a mapping from column
            names to values, or the values in the columns' order.
          mask: legal actions, [A], in the order of `actions`, or one mask for each part of an
            action, in a tuple or end to end. A mask inside the observation applies by itself.

        Returns:
          The action in the environment's own form, or its label.
        """
        packed = self._pack(obs)
        legal = self._legal(packed, mask)
        if self._reads_rewards:
            require_rewards(self._memory)
        outputs = self._run(packed, self._memory, False, None)
        self._memory = outputs["memory"]
        if self._reminders:
            self._reminders.acted(packed)
        draws = self._rng.random((2, 1))
        indices = choose_actions(outputs["scores"], legal, 0, draws, self._spec.choices)
        return self._spec.action(int(indices[0]))

    def scores(self, obs: Any) -> np.ndarray:
        """What `act` maximises for one raw observation, [A]. The memory stays as it is."""
        return self._ask(obs)["scores"][0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return for one raw observation. The memory stays as it is.

        Returns:
          [A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no action values.
        """
        return self._ask(obs, values=True)["q_values"][0]

    def disagreement(self, obs: Any) -> np.ndarray:
        """How far an ensemble's members differ on one raw observation. The memory stays as it is.

        Returns:
          The standard deviation of their `q_values`, [A]. It is large where training had little
          data, but it is no confidence interval.

        Raises:
          UserError: if the agent has no ensemble.
        """
        outputs = self._ask(obs, values=self._has("q_values"))
        if "disagreement" not in outputs:
            raise UserError("This policy has no ensemble. Train one, as with --agent=bootdqn.")
        return outputs["disagreement"][0]

    def quantiles(self, obs: Any, levels: Sequence[float]) -> np.ndarray:
        """Each action's return quantiles for one raw observation. The memory stays as it is.

        Args:
          obs: as in `act`.
          levels: L numbers from 0 to 1.

        Returns:
          [L, A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no return distribution.
        """
        return self._ask(obs, levels=_read_levels(levels))["quantiles"][0]

    def predict(
        self,
        obs: Any,
        *,
        mask: ArrayLike | None = None,
        levels: Sequence[float] | None = None,
        memory: ArrayLike | None = None,
        epsilon: float = 0.0,
        seed: int | np.random.Generator | None = None,
    ) -> Prediction:
        """Actions, values and quantiles for B observations at once.

        Each row gets what `act`, `q_values` and `quantiles` would give it. The rows are
        independent, not the steps of one episode, and the memory that `act` keeps is not used.

        Args:
          obs: a list of raw observations, an array [B, ...], a dict or tuple of such arrays as a
            vector environment gives, or a pandas, Arrow or polars data frame. A policy that was
            trained on a table finds its columns by name, also in a dict, and ignores any others.
          mask: legal actions, [B, A], in the order of `actions`. Each row may have any form that
            `act` takes, and a tuple may hold an array [B, ...] for each part of an action.
          levels: L numbers from 0 to 1, at which to give quantiles.
          memory: for a recurrent policy, the `memory` of the last prediction, [B, M]. None starts
            every row's episode, and `forget` starts some.
          epsilon: each row's chance of a uniformly random legal action.
          seed: the seed of ties and of random actions. None continues the policy's own stream.

        Returns:
          A `Prediction`, with a row for each observation.

        Raises:
          UserError: for one observation in place of many, a shape that could be read in two
            ways, or a bad row. Rows are counted from 0.
        """
        batch = read_observations(self._spec, obs)
        legal = self._read_masks(mask, batch.size)
        before = None if memory is None else read_memory(memory, self._first_memory, batch.size)
        taus = None if levels is None else _read_levels(levels)
        if taus is not None and not self._has("quantiles"):
            taus = None
        if not isinstance(epsilon, int | float | np.number) or not 0 <= float(epsilon) <= 1:
            raise UserError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
        rng = self._rng if seed is None else np.random.default_rng(seed)
        if self._reminders:
            self._reminders.predicted(batch.size, got_memory=before is not None)

        found: dict[str, np.ndarray] = {}
        for start in range(0, max(batch.size, 1), self._chunk_sizes[-1]):
            rows = slice(start, min(start + self._chunk_sizes[-1], batch.size))
            count = rows.stop - start
            size = next(size for size in self._chunk_sizes if size >= count)
            blank = np.zeros((0, *self._spec.obs_shape), self._spec.obs_dtype)
            chunk = self.predict_packed(
                _pad(batch.pack(rows) if count else blank, size),
                mask=None if legal is None else _pad(legal[rows], size),
                levels=taus,
                memory=None if before is None else _pad(before[rows], size),
                epsilon=epsilon,
                draws=_pad(rng.random((count, 2)), size).T,  # In the order that `act` draws them.
                values=self._has("q_values"),
            )
            for name, array in vars(chunk).items():
                if array is not None:
                    if name not in found:
                        found[name] = np.empty((batch.size, *array.shape[1:]), array.dtype)
                    found[name][rows] = array[:count]
        return Prediction(**found)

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
        """`predict` for loops: one call of the network, with no checks, chunks or padding.

        It compiles once for each batch size.

        Args:
          obs: packed observations, [B, ...], as `bellmax.envs.make` and data sets give them.
          mask: legal actions, [B, A], as flags.
          levels: where to give quantiles, [L].
          memory: as in `predict`.
          epsilon: as in `predict`. It needs `draws`.
          draws: numbers from [0, 1), [2, B], for exploration and ties. None takes the first of
            the best actions.
          values: whether to give `q_values`.

        Raises:
          UserError: if `levels` or `values` ask for what the agent does not have.
        """
        if draws is None:
            if epsilon:
                raise UserError("epsilon needs draws, such as rng.random((2, len(obs))).")
            draws = np.zeros((2, len(obs)))
        if memory is None and self._first_memory is not None:
            memory = self._first_memory.repeat(len(obs), axis=0)
        if self._reads_rewards:
            require_rewards(memory)
        outputs = self._run(obs, memory, values, levels)
        legal = self._narrow(obs, mask)
        indices = choose_actions(outputs["scores"], legal, epsilon, draws, self._spec.choices)
        return Prediction(actions=self._spec.action_array(indices), indices=indices, **outputs)

    def remember(self, reward: ArrayLike, memory: np.ndarray | None = None) -> np.ndarray | None:
        """Tells the policy what its last action earned. Call it after each step, before `forget`.

        A policy that was trained with `static_cvar` needs this. Any other ignores it.

        Args:
          reward: the raw reward of the last `act` or, with `memory`, of each row, [B].
          memory: a prediction's, [B, M]. None stands for the memory that `act` keeps.

        Returns:
          The memory for the next prediction, or None if none was given.
        """
        if not self._reads_rewards:
            return memory
        if memory is not None:
            return add_rewards(np.asarray(memory), reward)
        assert self._memory is not None
        self._memory = add_rewards(self._memory, reward)
        return None

    def forget(self, memory: np.ndarray | None, done: ArrayLike) -> np.ndarray | None:
        """A prediction's memory, started afresh where an episode has ended.

        Args:
          memory: [B, M], or None, which stays None.
          done: flags, [B].
        """
        if memory is None or self._first_memory is None:
            return None
        return np.where(read_done(done, len(memory))[:, None], self._first_memory, memory)

    @cached_property
    def _chunk_sizes(self) -> list[int]:
        spec = self._spec
        row = sum(field.size for field in spec.fields) + _OUTPUTS_PER_ACTION * sum(spec.choices)
        return [size for size in _CHUNK_SIZES if size == 1 or size * row <= _CHUNK_NUMBERS]

    def _pack(self, obs: Any) -> np.ndarray:
        return self._spec.pack_checked(obs)[None]

    def _ask(
        self, obs: Any, *, values: bool = False, levels: np.ndarray | None = None
    ) -> dict[str, Any]:
        """The outputs for one raw observation, which does not enter the memory."""
        packed = self._pack(obs)
        if self._reminders:
            self._reminders.asked(packed)
        return self._run(packed, self._memory, values, levels)

    def _legal(self, obs: np.ndarray, mask: ArrayLike | None) -> np.ndarray | None:
        if mask is None:
            self._note_missing_mask()
        return self._narrow(obs, None if mask is None else self._spec.mask_checked(mask)[None])

    def _read_masks(self, mask: ArrayLike | None, size: int) -> np.ndarray | None:
        if mask is None:
            self._note_missing_mask()
        return None if mask is None else read_masks(self._spec, mask, size)

    def _narrow(self, obs: np.ndarray, mask: np.ndarray | None) -> np.ndarray | None:
        """`mask`, within any that the packed observations hold. An empty result leaves `mask`."""
        if not self._spec.mask_path:
            return mask
        given = True if mask is None else mask
        legal = self._spec.masks_in(obs) & given
        return np.where(self._spec.allows_any(legal)[:, None], legal, given)

    def _note_missing_mask(self) -> None:
        if self._spec.masked and not self._spec.mask_path:
            self._notices.warn(
                "This policy was trained with action masks, and without one it may choose a "
                "forbidden action. Give mask=."
            )


def _read_levels(levels: Any) -> np.ndarray:
    with contextlib.suppress(ValueError, TypeError):
        taus = np.atleast_1d(np.asarray(levels, np.float32))
        if taus.ndim == 1 and len(taus) and ((taus >= 0) & (taus <= 1)).all():
            return taus
    raise UserError("Quantile levels must be a list of numbers from 0 to 1.")


def _pad(array: np.ndarray, size: int) -> np.ndarray:
    """`array`, followed by rows of zeros up to `size`."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])
