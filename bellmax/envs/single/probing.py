"""Trying one copy of an environment, to find how it must be read."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np

from bellmax.envs.images import ImageChoice
from bellmax.envs.single import masks
from bellmax.envs.single.building import Maker, close_quietly, layers
from bellmax.envs.single.generators import GlobalGenerators
from bellmax.envs.single.player import InterfaceError, Player, Reading
from bellmax.envs.spaces import spec_of
from bellmax.errors import RunError, UserError
from bellmax.spaces.acting import uniform_actions
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

# How long to wait for a mask, or for a draw from the global generators.
_STEPS = 100
# The attributes in which the usual wrappers keep running statistics, and what to use instead.
_RUNNING_STATISTICS = {
    "obs_rms": "--agent.normalize",
    "return_rms": "--agent.normalize_returns",
}


@contextlib.contextmanager
def trial_copy(make: Maker) -> Iterator[tuple[gymnasium.Env, GlobalGenerators]]:
    """A copy that leaves the working folder and the global generators as they were."""
    generators = GlobalGenerators(0)
    with contextlib.chdir(Path.cwd()), generators.installed():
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
    mask = player.mask[None] if player.spec.masked else None
    return int(uniform_actions(rng.random(1), player.spec.choices, mask)[0])


def probe(
    make: Maker, *, depth: int, pictures: ImageChoice, use_masks: masks.Masks
) -> tuple[Reading, list[str]]:
    """Plays a few legal steps. Gives how to read the environment, and warnings for its user.

    Raises:
      UserError: if it cannot be built, or does not keep to Gymnasium's interface or its spaces.
    """
    names = masks.names_for(use_masks)
    with trial_copy(make) as (env, generators):
        frame = spec_of(env.observation_space, env.action_space, pictures=pictures)
        frame = masks.with_masks(frame, names)
        trial = Reading(frame=muted(frame), mask_names=names)
        # A JAX environment has masks in every state or in none.
        has_mask = _play(env, trial, 1 if make.shared else _STEPS)
        notes = [*trial.frame.notices.given, *_hidden_rules(env)]
    if depth > 1 and any(field.kind == "image" and len(field.shape) > 3 for field in frame.fields):
        raise UserError(f"{make.name} already stacks its frames. Remove --frame_stack.")
    if use_masks == "auto":
        frame = dataclasses.replace(frame, masked=has_mask)
    elif isinstance(use_masks, str) and not has_mask:
        raise UserError(
            f"{make.name} has no {use_masks!r} in its info, its observation or its methods. "
            "Correct --masks."
        )
    draws_globally = generators.state() != GlobalGenerators(0).state()
    return Reading(frame=frame, depth=depth, mask_names=names, draws_globally=draws_globally), notes


def _play(env: gymnasium.Env, reading: Reading, steps: int) -> bool:
    """Whether the environment shows a mask within so many steps."""
    player, rng = None, np.random.default_rng(0)
    reals = {field: list[np.ndarray]() for field in reading.frame.fields if field.kind == "real"}
    try:
        player = Player(env, reading, 0, 0)
        for _ in range(steps):
            for field, seen in reals.items():
                seen.append(np.array(field.find(player.raw)).ravel())
            if any(player.step(random_action(player, rng))[1:]):
                player.reset(player.episode + 1)
    except InterfaceError as error:
        raise UserError(str(error).replace("Environment 0", "The environment")) from error
    except RunError:  # The real copies will report it, with the step.
        if player is None:
            return reading.frame.masked
    assert player
    for field, seen in reals.items():
        _note_lost_digits(reading.frame, field, np.array(seen))
    if reading.frame.masked and not player.has_shown_mask:
        masks.note_lookalikes(env, reading.frame, player.info)
    return player.has_shown_mask


def _note_lost_digits(spec: Spec, field: Field, seen: np.ndarray) -> None:
    """Warns of a feature, among those `seen` [T, size], that varies too little for float32."""
    if not seen.size or seen.dtype.itemsize < 8 or seen.dtype.kind not in "iuf":
        return
    span, size = np.ptp(seen, axis=0), np.abs(seen).max(axis=0)
    # Less than the lower bound is the rounding of float64 itself.
    for index in np.flatnonzero((1e-13 * size < span) & (span < 1e-5 * size))[:1]:
        name = ".".join(map(str, field.path)) or "the observation"
        spec.notices.warn(
            f"Element {index} of {name} varies by {span[index]:g} around {size[index]:g}, which is "
            "lost in float32. If it matters, subtract its usual value in the environment."
        )


def _hidden_rules(env: gymnasium.Env) -> Iterator[str]:
    """Warnings of what an environment does, or lacks, without its spaces showing it."""
    for layer in layers(env):
        for name in _RUNNING_STATISTICS.keys() & vars(layer).keys():
            yield (
                f"{type(layer).__name__} keeps running statistics, which are neither shared "
                "between copies nor saved, so evaluation, a resume and the trained policy get "
                f"other values than training. Remove it, and use {_RUNNING_STATISTICS[name]}."
            )
    if any(cls.__module__.startswith("ale_py") for cls in type(env.unwrapped).__mro__):
        yield (
            "This Atari game is played as it was built, without Bellmax's protocol and Atari "
            "presets, so its scores are not comparable with published ones. For those, give its "
            "id, as in --env=ALE/Pong-v5, with no wrappers, and use the --protocol flags."
        )
