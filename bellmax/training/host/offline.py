"""The offline loop, which trains on a data set and collects nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents.base import ReplayLearner, Weights
from bellmax.config import Config
from bellmax.datasets import Bridge, Dataset
from bellmax.datasets.bridge import note_other_env
from bellmax.errors import UserError
from bellmax.hardware import device, keys
from bellmax.losses.actions import hide_illegal
from bellmax.policies.logged import predict_at
from bellmax.policies.policy import Policy
from bellmax.spaces.steps import Batch
from bellmax.training import extras
from bellmax.training.host import allocation
from bellmax.training.host.base import HostBatchLoop
from bellmax.training.host.sources.dataset import DatasetSource

_HELD_OUT_BATCHES = 16
_HELD_OUT_STEPS = 2_048


class OfflineLoop(HostBatchLoop):
    """Trains on a data set, and collects nothing. Each of its steps is one update.

    Iterating yields the agent's state and the metrics every `log_steps`, as with `HostLoop`. The
    metrics include the loss and the agreement with the logged actions on held-out episodes.

    Args:
      config: the run's settings, whose `data` names the data set.

    Attributes:
      dataset: the data.
    """

    learner: ReplayLearner

    def __init__(self, config: Config) -> None:
        device.current()
        if not config.data:
            raise UserError("The offline loop needs a data set. Give one with --data.")
        self.dataset, config = Dataset(config.data), config.in_steps()
        self._training, _, self._held_out = config.split(self.dataset)
        spec, task = self._training.spec_with_spans(), config.task() if config.env else None
        if task:  # Refuses an environment that does not fit before any training.
            Bridge(task.spec, spec, task.name)
            note_other_env(self.dataset.origin, task.name)
        super().__init__(config, task, config.agent.bind(spec))
        source = DatasetSource(self.learner, config, self._training)
        if self.learner.initial_extras(1) is not None:
            columns = extras.of_episodes(self.learner, self.dataset.episodes, config.seed)
            for episodes in (self._training, self._held_out):
                episodes.arrays = {**episodes.arrays, "extras": columns}
        updater = allocation.make_updater(self, source)
        allocation.allocate_state(self, source, updater)
        self._learn_from(source, updater)
        self._fit_normalization()
        self._policy: Policy | None = None
        self._measure = device.jit(self._held_out_metrics, numerics=config.numerics)

    @property
    def steps(self) -> int:
        return self._updater.updates

    @property
    def largest_reward(self) -> float:
        rewards = self.dataset.episodes.arrays["reward"]
        return float(max(rewards.max(), -rewards.min()))

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        limit, cycle = self.config.step_limit, self.schedule.cycle
        while self.updates < min(until_steps, limit):
            count = min(cycle - self.updates % cycle, limit - self.updates)
            batches, slots = self._batches.draw(self._rng, self.steps, count)
            self._batches.learned(self._updater.run(batches, slots, count))
            if pause():
                break
        self.check()

    def drain(self) -> dict[str, float]:
        """Returns the counters, the mean metrics, and the held-out loss and agreement."""
        record = self.counts() | self.learner.sampling.sample_options(self.steps)
        record |= self._drain_updates()
        if self._held_out.steps:
            size, state = self.config.batch_size, self.state
            ranks = self._held_out.sample(_HELD_OUT_BATCHES * size).reshape(-1, size)
            options = self.learner.window_options()
            found = [self._measure(state, self._held_out.windows(row, **options)) for row in ranks]
            loss, agreement = np.mean(jax.device_get(found), axis=0).tolist()
            if self.learner.initial_memory(1) is not None:
                agreement = self._recurrent_agreement(state.weights)
            record |= {"holdout/loss": loss, "holdout/agreement": agreement}
        return record

    def _held_out_metrics(self, state: Any, batch: Batch) -> tuple[Array, Array]:
        loss = self.learner.update(state, batch, keys.key(jnp.uint32(0)), 0).metrics["loss"]
        scores = hide_illegal(self.learner.scores(state.weights, batch.obs), batch.mask)
        return loss, (scores.argmax(axis=-1) == batch.action).mean()

    def _recurrent_agreement(self, weights: Weights) -> float:
        """Measures the agreement of a recurrent policy, which has to see whole episodes."""
        self._policy = self._policy or Policy(self.learner, weights)
        self._policy.weights = weights
        episodes, spec = self._held_out.at_most(_HELD_OUT_STEPS), self.learner.spec
        rows = episodes.locate(np.arange(min(episodes.steps, _HELD_OUT_STEPS))).row
        found = predict_at(
            self._policy, episodes, rows, Bridge(spec, spec, "the data"), ["indices"]
        )
        return float((found["indices"] == episodes.arrays["action"][rows]).mean())

    def task_record(self) -> dict[str, Any]:
        origin = {k: v for k, v in self.dataset.origin.items() if k in ("env", "protocol", "mask")}
        return super().task_record() | {
            "fingerprint": self.dataset.fingerprint,
            "data_origin": origin,
            "data_steps": {"training": self._training.steps, "all": len(self.dataset)},
        }

    def describe_restored(self, restarted: int) -> str:
        return "and priorities" if self._source.wants_errors else "and the position in the data"
