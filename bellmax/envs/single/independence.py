"""Whether copies of an environment follow their seeds, and can be open beside each other."""

import contextlib
import copy
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from bellmax.envs.single import masks
from bellmax.envs.single.building import Maker, close_quietly, describe_crash
from bellmax.envs.single.generators import GlobalGenerators, OwnGenerators
from bellmax.envs.single.player import Player, Reading
from bellmax.envs.single.probing import muted, random_action, trial_copy
from bellmax.envs.spaces import spec_of
from bellmax.errors import RunError, UserError

_SAME_OBJECT = "its factory returns the same object on each call, where it should build a new one"
_SHARED_STATE = "resetting one changes another, so they share state that each should have to itself"
_STEPS = 8
_REPEATS = 3
_DISTURBANCES = 6  # Another episode may begin just like this one.
_CONFIRMATIONS = 8  # Unseeded coin flips pass for shared state with a chance of 4 ** -8 at most.


class Independence(NamedTuple):
    """What `examine` found.

    Attributes:
      follows_seed: false if the same seed and actions gave another episode.
      are_alike: false if they did so in another copy.
      conflict: why two copies cannot be open in one process, if they cannot.
    """

    follows_seed: bool = True
    are_alike: bool = True
    conflict: str | None = None


def examine(make: Maker, *, mask_names: tuple[str, ...], wants_two: bool) -> Independence:
    """Plays the start of an episode again and again, and with `wants_two` beside a second copy."""
    with contextlib.ExitStack() as stack:
        first, _ = stack.enter_context(trial_copy(make))
        if make.shared:  # Pure functions.
            return Independence()
        frame = spec_of(first.observation_space, first.action_space, pictures=False)
        reading = Reading(frame=muted(masks.with_masks(frame, mask_names)), mask_names=mask_names)
        try:
            player = _start(first, reading)
        except RunError:  # The real copies will report it.
            return Independence()
        if not wants_two:
            return _compare(player, None)
        try:
            second = make()
            if second.unwrapped is first.unwrapped:
                return Independence(conflict=_SAME_OBJECT)
            stack.callback(close_quietly, second)
            _give_own_spaces(second.unwrapped)
            other = _start(second, reading)
        except (UserError, RunError) as error:
            cause = describe_crash(error.__cause__ or error)
            return Independence(conflict=f"a second copy fails beside the first ({cause})")
        return _compare(player, other)


def _give_own_spaces(env: gymnasium.Env) -> None:
    """Copies often share a space and sample from it. That is shared chance, not a shared world."""
    for name in ("observation_space", "action_space"):
        with contextlib.suppress(AttributeError):  # It may be a property.
            setattr(env, name, copy.deepcopy(getattr(env, name)))


def _start(env: gymnasium.Env, reading: Reading) -> Player:
    return Player(OwnGenerators(env, GlobalGenerators(0)), reading, 0, 0)


def _compare(player: Player, other: Player | None) -> Independence:
    """An episode that repeats alone, but not while `other` is reset, shares its state."""
    if (alone := _trace(player)) is None:
        return Independence()
    if any(_trace(player) != alone for _ in range(_REPEATS)):
        return Independence(follows_seed=False)
    if other is None:
        return Independence()
    for episode in range(1, 1 + _DISTURBANCES):
        if _trace(player, other, episode) == alone:
            continue
        for _ in range(_CONFIRMATIONS):
            if _trace(player) != alone or _trace(player, other, episode) == alone:
                return Independence(follows_seed=False)
        return Independence(conflict=_SHARED_STATE)
    return Independence(are_alike=_trace(other) == alone)


def _trace(player: Player, other: Player | None = None, episode: int = 0) -> list[Any] | None:
    """All that the first steps of episode 0 give, or None if they fail.

    Before each of them, `other` begins its `episode`.
    """
    rng = np.random.default_rng(0)
    try:
        player.reset(0)
        seen: list[Any] = [player.obs.tobytes()]
        for _ in range(_STEPS):
            if other:
                other.reset(episode)
            reward, terminated, truncated = player.step(random_action(player, rng))
            seen.append((player.obs.tobytes(), reward, terminated, truncated))
            if terminated or truncated:
                break
    except RunError:
        return None
    return seen
