"""The offline loop: updates on a data set, with nothing collected."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.agents.base import ReplayLearner
from bellmax.config import Config
from bellmax.datasets import Bridge, Dataset, Episodes
from bellmax.datasets.bridge import note_other_env
from bellmax.errors import UserError
from bellmax.hardware import device
from bellmax.losses.actions import hide_illegal
from bellmax.replay import Prioritized, SumTree, Uniform, prioritized
from bellmax.structs import Batch
from bellmax.training.host import sources
from bellmax.training.host.base import HostedLoop
from bellmax.training.loop import CALIBRATION_STEPS

_HELD_OUT_BATCHES = 16
_PRIORITY_BYTES = 40  # For each step: the tree, and a checkpoint's copies.


class OfflineLoop(HostedLoop):
    """A `Loop` over the training episodes of `config.data`. Each of its steps is one update.

    Attributes:
      dataset: the data.
    """

    learner: ReplayLearner

    def __init__(self, config: Config) -> None:
        device.current()
        if not config.data:
            raise UserError("The offline loop needs a data set. Give one with --data.")
        self.dataset, config = Dataset(config.data), config.in_steps()
        spec, task = self.dataset.spec, config.task() if config.env else None
        if task:  # Refuses an environment that does not fit before any training.
            Bridge(task.spec, spec, task.name)
            note_other_env(self.dataset.origin, task.name)
        super().__init__(config, task, config.agent.bind(spec))
        sampling = self.learner.sampling
        if sampling.replay_class not in (Uniform.replay_class, Prioritized.replay_class):
            raise UserError("--data takes --agent.replay=uniform or prioritized, and no other.")
        self._training, self._held_out = self.dataset.split(config.holdout, config.data_share)
        weighted, size = isinstance(sampling, Prioritized), self._training.steps
        shapes = sources.batch_shapes(
            spec, (self.schedule.cycle, config.batch_size), weighted=weighted
        )
        needs = {"--data_share, or use --agent.replay=uniform": weighted * size * _PRIORITY_BYTES}
        self._make_updater(shapes, "--batch_size", needs, wants_errors=weighted)
        self._tree = SumTree(size) if weighted else None
        if self._tree:
            self._tree.update(np.arange(size), np.ones(size))
        if self._needs_calibration:
            ranks = self._training.sample(CALIBRATION_STEPS)
            self._calibrate(self._windows(self._training, ranks).obs)
        self._measure = device.jit(self._held_out_metrics)

    @property
    def steps(self) -> int:
        return self._updater.updates

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        limit, cycle = self.config.step_limit, self.schedule.cycle
        while self.updates < min(until_steps, limit):
            self._learn(min(cycle - self.updates % cycle, limit - self.updates))
            if pause():
                break
        self.check()

    def _learn(self, count: int) -> None:
        shape, sampling = (count, self.config.batch_size), self.learner.sampling
        if self._tree is None:
            ranks = (self._rng.random(shape) * self._training.steps).astype(np.intp)
            self._updater.run(self._windows(self._training, ranks), count)
            return
        assert isinstance(sampling, Prioritized)
        beta = sampling.sample_options(self.steps)["beta"]
        ranks, weight = prioritized.draw(self._tree, shape, self._rng, beta)
        batches = self._windows(self._training, ranks)._replace(weight=weight)
        slots, errors, _ = self._updater.run(batches, count, ranks)
        if slots is not None and errors is not None:
            priorities = prioritized.priorities_of(errors, sampling.alpha, sampling.eps)
            self._tree.update(slots.ravel(), priorities)

    def _windows(self, episodes: Episodes, ranks: np.ndarray) -> Batch:
        return episodes.windows(ranks, **self.learner.window_options())

    def drain(self) -> dict[str, float]:
        """The counters, the metrics' means, and the loss and agreement on held-out episodes."""
        record = self.counts() | self.learner.sampling.sample_options(self.steps)
        record |= self._drain_updates()
        if self._held_out.steps:
            size, state = self.config.batch_size, self.state
            ranks = self._held_out.sample(_HELD_OUT_BATCHES * size).reshape(-1, size)
            found = [self._measure(state, self._windows(self._held_out, row)) for row in ranks]
            loss, agreement = np.mean(jax.device_get(found), axis=0).tolist()
            record |= {"holdout/loss": loss, "holdout/agreement": agreement}
        return record

    def _held_out_metrics(self, state: Any, batch: Batch) -> tuple[Array, Array]:
        loss = self.learner.update(state, batch, keys.key(jnp.uint32(0)), 0).metrics["loss"]
        scores = hide_illegal(self.learner.scores(state.weights, batch.obs), batch.mask)
        return loss, (scores.argmax(axis=-1) == batch.action).mean()

    def source(self) -> dict[str, Any]:
        origin = {k: v for k, v in self.dataset.origin.items() if k in ("env", "protocol")}
        return super().source() | {
            "fingerprint": self.dataset.fingerprint,
            "data_origin": origin,
            "data_steps": {"training": self._training.steps, "all": len(self.dataset)},
        }

    def describe_restored(self, restarted: int) -> str:
        return "and priorities" if self._tree else "and the place in the data"

    def snapshot(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "agent": self._updater.snapshot(),
            "priorities": self._tree and self._tree.get(np.arange(self._training.steps)),
        }

    @property
    def tables(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._rng.bit_generator.state = saved["rng"]
        self._updater.restore(saved["agent"])
        if self._tree:
            self._tree.update(np.arange(self._training.steps), saved["priorities"])
        return 0
