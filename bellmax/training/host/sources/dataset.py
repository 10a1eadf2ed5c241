"""Samples batches from a data set."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.agents import ReplayLearner
from bellmax.config import Config
from bellmax.datasets import Episodes
from bellmax.hardware import memory
from bellmax.replay.priorities import FIRST_PRIORITY, PrioritySampler
from bellmax.replay.sampling import priorities_of
from bellmax.spaces.steps import Batch
from bellmax.training.demonstrations import own_batch_size
from bellmax.training.host.sources.base import HostSource, draw_shapes
from bellmax.training.learning import Feedback, require_built_in_replay
from bellmax.training.loop import CALIBRATION_STEPS

_PRIORITY_BYTES = 40  # For each step: the sum tree, and a checkpoint's copies.


class DatasetSource(HostSource):
    """Samples the steps of `episodes`. A slot is a step's index among them."""

    def __init__(self, learner: ReplayLearner, config: Config, episodes: Episodes) -> None:
        require_built_in_replay(learner, "--data", "Use --agent.replay=uniform or prioritized.")
        episodes = episodes.learnable()
        self._learner, self._batch_size, self._episodes = learner, own_batch_size(config), episodes
        self._sampler: PrioritySampler | None = None
        self.needs = {}
        if priorities := priorities_of(learner.sampling):
            size = episodes.steps * _PRIORITY_BYTES
            self.needs = {"--data_share, or use --agent.replay=uniform": size}
            memory.require(self.needs)
            self._sampler, self.wants_errors = PrioritySampler(episodes.steps, priorities), True
            self._sampler.set_priorities(self._all_slots(), np.array(FIRST_PRIORITY))

    def shapes(self, count: int) -> Batch:
        return draw_shapes(self._learner, (count, self._batch_size), weighted=self.wants_errors)

    def observations(self) -> np.ndarray:
        slots = self._episodes.sample(CALIBRATION_STEPS)
        return self._episodes.obs(self._episodes.locate(slots).row)

    def draw(self, random: Any, steps: int, count: int | None) -> tuple[Batch, np.ndarray]:
        assert count
        shape, weight = (count, self._batch_size), None
        if self._sampler:
            beta = self._learner.sampling.sample_options(steps)["beta"]
            slots, weight = self._sampler.draw(shape, random, beta, self._episodes.steps)
        else:
            slots = (random.random(shape) * self._episodes.steps).astype(np.intp)
        batch = self._episodes.windows(slots, **self._learner.window_options())
        return batch._replace(weight=weight), slots

    def learned(self, feedback: Feedback) -> None:
        if self._sampler and feedback.errors is not None:
            self._sampler.set_errors(feedback.slots, feedback.errors)

    def snapshot(self) -> dict[str, Any]:
        return {"priorities": self._sampler and self._sampler.tree.get(self._all_slots())}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        if self._sampler:
            self._sampler.set_priorities(self._all_slots(), saved["priorities"])

    def _all_slots(self) -> np.ndarray:
        return np.arange(self._episodes.steps)
