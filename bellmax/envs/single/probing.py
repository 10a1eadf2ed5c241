"""Trying one copy of an environment, to find how it must be read."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from typing import Literal

import gymnasium
import numpy as np

from bellmax.envs.pictures import Pictures
from bellmax.envs.single import masks
from bellmax.envs.single.building import Maker, close_quietly, layers
from bellmax.envs.single.generators import GlobalGenerators
from bellmax.envs.single.player import InterfaceError, Player, Reading
from bellmax.envs.spaces import spec_of
from bellmax.errors import RunError, UserError
from bellmax.spec import Spec

# How long to wait for a mask, or for a draw from the global generators.
PROBE_STEPS = 100
_RUNNING_STATISTICS = ("obs_rms", "return_rms", "ret_rms")


@contextlib.contextmanager
def trial_copy(make: Maker) -> Iterator[tuple[gymnasium.Env, GlobalGenerators]]:
    """A copy that leaves the working folder and the global generators as they were."""
    generators = GlobalGenerators(0)
    with contextlib.chdir(os.getcwd()), generators.installed():
        env = make()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield env, generators
        finally:
            close_quietly(env)


def muted(spec: Spec) -> Spec:
    """A copy of `spec` that only collects its warnings."""
    spec = dataclasses.replace(spec)
    spec.notices.is_muted = True
    return spec


def random_action(player: Player, rng: np.random.Generator) -> int:
    """The index of a legal action."""
    if player.spec.masked:
        return int(rng.choice(np.flatnonzero(player.mask)))
    return int(rng.integers(player.spec.num_actions))


def probe(
    make: Maker, *, depth: int, pictures: Pictures, use_masks: Literal["auto"] | bool
) -> tuple[Reading, list[str]]:
    """Plays a few legal steps. Gives how to read the environment, and warnings for its user.

    Raises:
      UserError: if it cannot be built, or does not keep to Gymnasium's interface or its spaces.
    """
    with trial_copy(make) as (env, generators):
        frame = spec_of(env.observation_space, env.action_space, pictures=pictures)
        if use_masks:
            frame = dataclasses.replace(frame, masked=True, mask_path=masks.find_path(frame))
        trial = Reading(frame=muted(frame), ignores_masks=not use_masks)
        # A JAX environment has masks in every state or in none.
        has_mask = _play(env, trial, 1 if make.shared else PROBE_STEPS)
        notes = [*trial.frame.notices.given, *_hidden_rules(env)]
    if depth > 1 and any(field.kind == "image" and len(field.shape) > 3 for field in frame.fields):
        raise UserError(f"{make.name} already stacks its frames. Remove --frame_stack.")
    if use_masks == "auto":
        frame = dataclasses.replace(frame, masked=has_mask or bool(frame.mask_path))
    options = {"ignores_masks": not use_masks, "draws_globally": generators.have_moved}
    return Reading(frame=frame, depth=depth, **options), notes


def _play(env: gymnasium.Env, reading: Reading, steps: int) -> bool:
    """Whether the environment shows a mask within so many steps."""
    player, rng = None, np.random.default_rng(0)
    try:
        player = Player(env, reading, 0, 0)
        for _ in range(steps):
            if any(player.step(random_action(player, rng))[1:]):
                player.reset(player.episode + 1)
    except InterfaceError as error:
        raise UserError(str(error).replace("Environment 0", "The environment")) from error
    except RunError:  # The real copies will report it, with the step.
        if player is None:
            return reading.frame.masked
    assert player
    if reading.frame.masked and not player.has_shown_mask:
        masks.note_lookalikes(env, reading.frame, player.info)
    return player.has_shown_mask


def _hidden_rules(env: gymnasium.Env) -> Iterator[str]:
    """Warnings of what an environment does, or lacks, without its spaces showing it."""
    for layer in layers(env):
        if any(name in vars(layer) for name in _RUNNING_STATISTICS):
            yield (
                f"{type(layer).__name__} keeps running statistics, which are neither shared "
                "between copies nor saved, so evaluation, a resume and the trained policy get "
                "other values than training. Remove it, and use --agent.normalize."
            )
    if any(cls.__module__.startswith("ale_py") for cls in type(env.unwrapped).__mro__):
        yield (
            "This Atari game is played as it was built, without Bellmax's protocol and Atari "
            "presets, so its scores are not comparable with published ones. For those, give its "
            "id, as in --env=ALE/Pong-v5, and use the --protocol flags."
        )
