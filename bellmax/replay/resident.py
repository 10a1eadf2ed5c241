"""A replay buffer on the host whose image frames stay on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.replay.frames import FrameStore, observations, with_observations
from bellmax.replay.prioritized import PrioritizedReplay
from bellmax.replay.ring import Replay
from bellmax.replay.sampling import Sampling, priorities_of
from bellmax.spaces.steps import Batch, Transition


class ResidentReplay(Replay):
    """A replay buffer that stores frame ids. The frames themselves are in a `FrameStore`.

    The training loop calls `add_ids` and `sample_ids`, which transfer no frames. The methods of
    `Replay` still take and return real frames, so checkpoints have the usual form.
    """

    def __init__(self, frames: FrameStore, capacity_steps: int, **options: Any) -> None:
        super().__init__(frames.id_spec, capacity_steps, **options)
        self._frames = frames

    def add_ids(self, step: Transition, **options: Any) -> None:
        super().add(step, **options)

    def sample_ids(self, *arguments: Any, **options: Any) -> tuple[np.ndarray, Batch]:
        slots, weight = self._draw(*arguments, **options)
        return slots, super().get(slots)._replace(weight=weight)

    def add(self, step: Transition, **options: Any) -> None:
        ids, next_ids = (self._add_newest(np.asarray(obs)) for obs in (step.obs, step.next_obs))
        super().add(step._replace(obs=ids, next_obs=next_ids), **options)

    def _end_interrupted_episodes(self, step: Transition, row: int) -> None:
        """Does nothing: equal frames may have different ids, and a loop adds its steps in order."""

    def _add_newest(self, obs: np.ndarray) -> np.ndarray:
        """Stores each observation's newest frame, and returns its id, [E, 1]."""
        return self._frames.add_to_host(obs[:, -1] if self._stack > 1 else obs)[:, None]

    def get(self, slots: np.ndarray) -> Batch:
        batch = super().get(slots)
        return with_observations(batch, [self._frames.read(ids) for ids in observations(batch)])

    def _observations(self, slots: np.ndarray) -> np.ndarray:
        return self._frames.read(super()._observations(slots))

    @property
    def row_bytes(self) -> int:
        frames = self._frames.template
        frame_bytes = frames.shape[1] * frames.dtype.itemsize
        return super().row_bytes + self.num_envs * frame_bytes - self._rows["frame"][0].nbytes

    def read_rows(self, rows: range) -> dict[str, np.ndarray]:
        piece = super().read_rows(rows)
        names = [name for name in ("frame", "final_frame") if len(piece[name])]
        return piece | {name: self._frames.read_frames(piece[name]) for name in names}

    def write_rows(self, rows: range, piece: Mapping[str, np.ndarray]) -> None:
        # The newest row holds the last step's `next_obs`. The actor will overwrite that row of the
        # device's ring, so these frames stay on the host.
        settled = range(rows.start, min(rows.stop, self._added_rows))
        frames, newest = np.split(piece["frame"], [len(settled) * self.num_envs])
        ids = np.append(self._frames.add_rows(frames, settled), self._frames.add_to_host(newest))
        final_ids = self._frames.add_to_host(piece["final_frame"])
        shape = -1, *self._flat["frame"].shape[1:]
        found = {"frame": ids.reshape(shape), "final_frame": final_ids.reshape(shape)}
        super().write_rows(rows, {**piece, **found})


class _PrioritizedResidentReplay(ResidentReplay, PrioritizedReplay):
    """Adds priorities, whose sum tree stays on the host."""


def resident_replay(sampling: Sampling, frames: FrameStore, **options: Any) -> ResidentReplay:
    """Builds the replay buffer of a built-in `sampling`, with its frames in `frames`."""
    if priorities := priorities_of(sampling):
        options |= priorities._asdict()
        return _PrioritizedResidentReplay(frames, sampling.capacity_steps, **options)
    return ResidentReplay(frames, sampling.capacity_steps, **options)
