"""Spreads a run's environments over several hosts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bellmax.envs import Envs, Task
from bellmax.envs.groups import join_steps, share_of
from bellmax.errors import RunError, UserError
from bellmax.hardware import hosts
from bellmax.spaces.steps import Transition


class SharedEnvs(Envs):
    """Steps this host's share of the environments, and receives the other hosts' transitions.

    Every host therefore holds the same replay buffer, and samples the same batches as a single
    host would. `options` are passed to `Task.open`.
    """

    def __init__(self, task: Task, *, num_envs: int, **options: Any) -> None:
        if num_envs < hosts.size():
            raise UserError(f"Each host needs an environment. Raise --num_envs to {hosts.size()}.")
        self.spec, self.num_envs = task.spec, num_envs
        own = share_of(num_envs, jax.process_index(), hosts.size())
        self._part = slice(own.start, own.stop)
        self._steps, self._rest = hosts.Channel(), hosts.Channel()
        self._own = task.open(num_envs=len(own), first=own.start, **options)
        self._on_all_hosts(self._rest, lambda: None)

    def _on_all_hosts(self, channel: hosts.Channel, call: Callable[[], Any]) -> list[Any]:
        """Runs `call`, and returns every host's result. If one host fails, all of them raise."""
        try:
            message = {"result": call(), "obs": self._own.obs, "mask": self._own.mask}
        except RunError as error:
            message = {"error": str(error)}
        replies = channel.gather(message)
        for failed in (one for one in replies if "error" in one):
            raise RunError(failed["error"])
        self.obs = np.concatenate([one["obs"] for one in replies])
        if self.spec.masked:
            self.mask = np.concatenate([one["mask"] for one in replies])
        return [one["result"] for one in replies]

    def step(self, actions: np.ndarray) -> Transition:
        def own_step() -> list[Any]:
            step = self._own.step(actions[self._part])
            return list(step._replace(obs=None, metrics=list(step.metrics)))

        obs = self.obs
        return join_steps(self._on_all_hosts(self._steps, own_step), obs)

    def snapshot(self) -> list[Mapping[str, Any]]:
        return [one for part in self._on_all_hosts(self._rest, self._own.snapshot) for one in part]

    def first_snapshot(self) -> Mapping[str, Any]:
        return self._own.first_snapshot()  # Only the first host evaluates.

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        own = snapshots[self._part]
        return np.concatenate(self._on_all_hosts(self._rest, lambda: self._own.restore(own)))

    def close(self) -> None:
        self._own.close()
