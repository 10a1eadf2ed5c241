"""Keeps frames on the accelerator, where one call stores them, updates and chooses actions.

On the host, observations and batches then hold frame ids in place of pixels.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from bellmax.envs.base import Envs
from bellmax.hardware import device
from bellmax.hardware.packing import Packed, Packing
from bellmax.replay.frames import FrameStore, observations, with_observations, write
from bellmax.spaces.steps import Transition
from bellmax.training.host.device_actor import Answer, DeviceActor, DevicePolicy, Request
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.programs import Updated
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Feedback
from bellmax.training.loop import Loop
from bellmax.training.metrics import zero_sums

# Maps (frames, kept state, donated state, request, other inputs) to an answer and another result.
_Stage: TypeAlias = Callable[[Array, Any, Any, Request, Any], tuple[Answer, Any]]


class FramePolicy(DevicePolicy):
    """The compiled calls that read and write the frames.

    With `--overlap` the actions do not depend on the update, so the call only gathers its batches.
    """

    def __init__(self, loop: Loop, updater: Updater, size: int, frames: FrameStore) -> None:
        super().__init__(loop, updater, size)
        self.frames = frames
        self._calls: dict[tuple[_Stage, int, int], tuple[Any, Packing]] = {}

    def compile_update(self, batches: Any) -> int:
        if isinstance(self._updater, OverlappingUpdater):
            return super().compile_update(batches)
        count = jax.tree.leaves(batches)[0].shape[0]
        request = self._example_request(self.frames.id_spec)
        work = self.frames.id_shapes(batches), np.zeros((count, 2), np.uint32)
        joined, alone = self._updater.packing.template
        call, _ = self._compiled(self._update_and_act, joined, (alone, zero_sums()), request, work)
        return device.prepare_scratch(call)

    def compile_acting(self) -> int:
        request = self._example_request(self.frames.id_spec)
        acting = self._updater.acting_template
        call, _ = self._compiled(self._gather_and_act, acting, None, request, [])
        return device.prepare_scratch(call)

    def act(self, request: Request) -> Answer:
        request, _ = self._locate(request, [])
        answer, _ = self._launch(self._gather_and_act, self._updater.acting, None, request, [])
        return answer

    def update_and_act(
        self, batches: Any, slots: np.ndarray | None, count: int, request: Request
    ) -> tuple[Feedback, Answer]:
        """Returns what `Updater.run` and then `act` would."""
        updater = self._updater
        request, indices = self._locate(request, observations(batches))
        if isinstance(updater, OverlappingUpdater):
            updater.catch_up()
            answer, obs = self._launch(self._gather_and_act, updater.acting, None, request, indices)
            return updater.run(with_observations(batches, obs), slots, count), answer
        (joined, alone), sums, clock = updater.begin_call(count)
        work = with_observations(batches, indices), clock
        answer, updated = self._launch(self._update_and_act, joined, (alone, sums), request, work)
        return updater.end_call(updated, slots), answer

    def _locate(self, request: Request, ids: list[np.ndarray]) -> tuple[Request, list[np.ndarray]]:
        """Converts frame ids to indices into the device's array."""
        obs, *indices = self.frames.locate([request.obs, *ids])
        return request._replace(obs=obs), indices

    def _launch(
        self, stage: _Stage, kept: Any, donated: Any, request: Request, work: Any
    ) -> tuple[Answer, Any]:
        """Stores the newest frames and runs `stage`."""
        frames, (call, packing) = self.frames, self._compiled(stage, kept, donated, request, work)
        indices, new = frames.take_unsent(len(request.obs))
        inputs = packing.pack_host((indices, request._replace(state=None), work))
        frames.array, answer, result = call(frames.array, donated, kept, new, request.state, inputs)
        actions, _ = answer
        actions.copy_to_host_async()
        return answer, result

    def _compiled(
        self, stage: _Stage, kept: Any, donated: Any, request: Request, work: Any
    ) -> tuple[Any, Packing]:
        """Returns the compiled call, and the packing of its small inputs."""
        size, frames = len(request.obs), self.frames.template
        if known := self._calls.get(kind := (stage, size, len(work))):
            return known
        packing = Packing((np.zeros(size, np.int32), request._replace(state=None), work))

        def launch(
            array: Array, donated: Any, kept: Any, new: Array, state: Any, inputs: Packed
        ) -> tuple[Any, ...]:
            indices, request, work = packing.unpack(inputs)
            array = write(array, indices, new)
            return array, *stage(array, kept, donated, request._replace(state=state), work)

        new = jax.ShapeDtypeStruct((size, frames.shape[1]), frames.dtype)
        run = device.jit(launch, numerics=self._numerics, donate_argnums=(0, 1))
        lowered = run.lower(frames, donated, kept, new, request.state, packing.template)
        self._calls[kind] = lowered.compile(), packing
        return self._calls[kind]

    # The stages, which run under `jit`.

    def _gather_and_act(
        self, array: Array, acting: Packed, _: None, request: Request, indices: list[Array]
    ) -> tuple[Answer, list[Array]]:
        obs, *gathered = self.frames.gather(array, [request.obs, *indices])
        return self._answer(self._updater.weights_of(acting), request._replace(obs=obs)), gathered

    def _update_and_act(
        self, array: Array, joined: Array, donated: Any, request: Request, work: Any
    ) -> tuple[Answer, Updated]:
        (alone, sums), (batches, clock), updater = donated, work, self._updater
        obs, *gathered = self.frames.gather(array, [request.obs, *observations(batches)])
        batches = with_observations(batches, gathered)
        updated = updater.programs.update(joined, alone, sums, batches, clock)
        updated = jax.lax.optimization_barrier(updated)  # Or XLA may repeat its last operations.
        return self._answer(updater.weights_of(updated.packed), request._replace(obs=obs)), updated


class FrameActor(DeviceActor):
    """Sends each new frame to the device once, and returns transitions of frame ids."""

    _policy: FramePolicy

    def __init__(
        self, loop: Loop, updater: Updater, envs: Envs, part: slice, policy: FramePolicy
    ) -> None:
        super().__init__(loop, updater, envs, part, policy)
        self._frames, self._schedule = policy.frames, loop.schedule
        self.start_at(0)

    def start_at(self, steps: int) -> None:
        super().start_at(steps)
        self._ids = self._frames.begin(self.envs.obs, self.part, steps // self._num_envs)

    def choose_actions(self) -> None:
        if self.actions is None and self._pending is None:
            super().choose_actions()
            if self._pending is None:  # Random actions need no call, which would send the frames.
                self._frames.send()

    def step_envs(self) -> Transition:
        step, row = super().step_envs(), self.steps // self._num_envs
        step, self._ids = self._frames.follow(self._ids, step, self.envs.obs, self.part, row)
        return step

    def update(self, batches: Any, slots: np.ndarray | None, count: int) -> Feedback:
        """Replaces `Updater.run`. The last call before a step also chooses this group's actions."""
        if self._schedule.next_cycle(self._updater.updates + count) <= self.steps:
            obs = self._frames.gather_now(observations(batches))
            return self._updater.run(with_observations(batches, obs), slots, count)
        self._exploring = self._exploration.at(self.steps, self._statistics.episodes)
        feedback, answer = self._policy.update_and_act(batches, slots, count, self._request())
        self._pending, self.next_states = answer
        return feedback

    def _request(self) -> Request:
        seed = np.array(self._first_seed + self.steps, np.uint32)
        return Request(self._ids, self.envs.mask, seed, self.state, self.outcome)
