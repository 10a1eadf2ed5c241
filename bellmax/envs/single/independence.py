"""Testing whether an environment is reproducible, and whether two copies can be open at once."""

import contextlib
import copy

from bellmax.envs.backend import Independence
from bellmax.envs.seeds import GlobalGenerators, OwnGenerators
from bellmax.envs.single.building import Builder, close_quietly, describe_crash
from bellmax.envs.single.player import Player
from bellmax.envs.single.probing import opening, trial_profile
from bellmax.errors import RunError, UserError

_SAME_OBJECT = "its factory returns the same object on each call, instead of building a new one"
_SHARED_STATE = "they share state: resetting one copy changes another"
_IGNORES_SEED = (
    "The environment is not reproducible: the same seed and actions gave a different episode, so "
    "runs will not repeat or resume exactly. Draw from self.np_random. If it keeps state between "
    "episodes, give it state_dict and load_state_dict methods."
)
_COPIES_DIFFER = (
    "Two copies of the environment play different episodes from the same seed, so evaluation may "
    "score another task than training saw. If its constructor makes a generator, seed it."
)
_REPEATS = 3
_DISTURBANCES = 6  # One is not enough, since another episode may begin just like this one.
_CONFIRMATIONS = 8  # Unseeded coin flips look like shared state with probability 4 ** -8 at most.


def examine(make: Builder, *, two_copies: bool) -> Independence:
    """Replays the start of an episode several times: alone, and if asked beside a second copy."""
    with contextlib.ExitStack() as stack:
        first, _ = stack.enter_context(make.trial())
        if make.adapter:  # Pure functions have no hidden state.
            return Independence()
        profile = trial_profile(first, images=False, use_masks=make.recipe.masks)
        try:
            player = Player(OwnGenerators(first), profile, 0, 0)
        except RunError:  # Training will report it.
            return Independence()
        if not two_copies:
            return _compare(player, None)
        try:
            with GlobalGenerators(0).installed():
                second = make()
            if second.unwrapped is first.unwrapped:
                return Independence(conflict=_SAME_OBJECT)
            stack.callback(close_quietly, second)
            # Copies often sample from one shared space. That does not count as shared state.
            for name in ("observation_space", "action_space"):
                with contextlib.suppress(AttributeError):  # It may be a property.
                    setattr(second.unwrapped, name, copy.deepcopy(getattr(second.unwrapped, name)))
            other = Player(OwnGenerators(second), profile, 0, 0)
        except (UserError, RunError) as error:
            cause = describe_crash(error.__cause__ or error)
            return Independence(conflict=f"a second copy fails beside the first ({cause})")
        return _compare(player, other)


def _compare(player: Player, other: Player | None) -> Independence:
    """Finds shared state: an episode that repeats alone, but not while `other` is being reset."""
    if (alone := _trace(player)) is None:
        return Independence()
    if any(_trace(player) != alone for _ in range(_REPEATS)):
        return Independence(warning=_IGNORES_SEED)
    if other is None:
        return Independence()
    for episode in range(1, 1 + _DISTURBANCES):
        if _trace(player, other, episode) == alone:
            continue
        for _ in range(_CONFIRMATIONS):
            if _trace(player) != alone or _trace(player, other, episode) == alone:
                return Independence(warning=_IGNORES_SEED)
        return Independence(conflict=_SHARED_STATE)
    return Independence(warning=None if _trace(other) == alone else _COPIES_DIFFER)


def _trace(player: Player, other: Player | None = None, episode: int = 0) -> list[object] | None:
    """Records the first steps of episode 0, or returns None if they fail.

    Before each step, `other` is reset to the start of `episode`.
    """
    try:
        player.load_carried(player.carried or player.save_carried())
        player.reset(0)
        return opening(player, lambda: other.reset(episode) if other else None)
    except RunError:
        return None
