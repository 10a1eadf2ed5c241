"""Playing a few random steps before training, to find masks and mistakes."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from bellmax.envs.backend import Masks
from bellmax.envs.images import ImageChoice
from bellmax.envs.seeds import GlobalGenerators, OwnGenerators
from bellmax.envs.single import carried, masks
from bellmax.envs.single.building import Builder, layers, time_limit
from bellmax.envs.single.player import InterfaceError, Player, Profile
from bellmax.envs.sizes import check_fields
from bellmax.envs.spaces import spec_of
from bellmax.errors import RunError, UserError
from bellmax.spaces.acting import uniform_actions
from bellmax.spaces.fields import Field

_STEPS = 100  # How long to wait for a mask, or for a draw from the global generators.
_OPENING_STEPS = 8
_COMPARED_STEPS = 16  # Over all the openings that are compared with and without a seed.
# The attributes in which the usual wrappers keep running statistics, and the flags to use instead.
_RUNNING_STATISTICS = {"obs_rms": "--agent.normalize", "return_rms": "--agent.normalize_returns"}


class Findings(NamedTuple):
    """The result of `probe`.

    Attributes:
      profile: how to run the environment.
      warnings: what its user should know.
      flaws: the reasons why a new run would learn or report something wrong.
    """

    profile: Profile
    warnings: list[str]
    flaws: list[str]


def trial_profile(env: gymnasium.Env, *, images: ImageChoice, use_masks: Masks) -> Profile:
    """Returns a `Profile` that looks for masks, and that collects warnings without logging them."""
    names = masks.names_for(use_masks)
    frame = spec_of(env.observation_space, env.action_space, pictures=images)
    frame = masks.with_masks(frame, names)
    frame.notices.is_muted = True
    return Profile(frame=frame, mask_names=names)


def random_action(player: Player, rng: np.random.Generator) -> int:
    """Draws the index of a legal action."""
    mask = player.mask[None] if player.spec.masked else None
    return int(uniform_actions(rng.random(1), player.spec.choices, mask)[0])


def probe(make: Builder, *, is_known: bool = False) -> Findings:
    """Plays random steps, to learn how to run the environment and what is wrong with it.

    Args:
      make: builds the environment.
      is_known: whether its episodes are known to depend on nothing but `np_random`.

    Raises:
      UserError: if it cannot be built, or breaks Gymnasium's API or its own spaces.
    """
    recipe = make.recipe
    with make.trial() as (env, generators):
        trial = trial_profile(env, images=recipe.images, use_masks=recipe.masks)
        check_fields(trial.frame.fields, recipe.frame_stack)
        # A JAX environment has masks in every state or in none, so one step is enough.
        has_mask, checksum, flaws = _play(env, trial, 1 if make.adapter else _STEPS)
        warnings = [*trial.frame.notices.given, *_warn_of_plain_atari(env)]
        flaws += _running_statistics(env)
        seeding = {} if is_known else _choose_seeding(env, trial, bool(recipe.wrappers))
    frame = trial.frame
    if recipe.frame_stack > 1 and any(f.kind == "image" and len(f.shape) > 3 for f in frame.fields):
        raise UserError(f"{recipe.name} already stacks its frames. Remove --frame_stack.")
    if recipe.masks != "auto" and isinstance(recipe.masks, str) and not has_mask:
        raise UserError(
            f"{recipe.name} has no {recipe.masks!r} in its info, its observation or its methods. "
            "Correct --masks."
        )
    profile = Profile(
        frame=dataclasses.replace(frame, masked=has_mask or recipe.masks is True),
        depth=recipe.frame_stack,
        mask_names=trial.mask_names,
        draws_globally=generators.state() != GlobalGenerators(0).state(),
        time_limit=time_limit(env),
        steps_checksum=checksum,
        **seeding,
    )
    return Findings(profile, warnings, flaws)


def _play(env: gymnasium.Env, profile: Profile, steps: int) -> tuple[bool, int | None, list[str]]:
    """Plays random steps. Returns whether they showed a mask, their checksum, and any flaws."""
    player, rng = None, np.random.default_rng(0)
    reals = {field: list[np.ndarray]() for field in profile.frame.fields if field.kind == "real"}
    checksum: int | None = 0
    try:
        player = Player(env, profile, 0, 0)
        for _ in range(steps):
            for field, seen in reals.items():
                seen.append(np.array(field.find(player.raw)).ravel())
            outcome = player.step(random_action(player, rng))
            content = player.obs.tobytes() + np.array(outcome, np.float32).tobytes()
            checksum = zlib.crc32(content, checksum or 0)
            if any(outcome[1:]):
                player.reset(player.episode + 1)
    except InterfaceError as error:
        raise UserError(str(error).replace("Environment 0", "The environment")) from error
    except RunError:  # Training will report it, with the step at which it happens.
        checksum = None
    flaws = [flaw for field, seen in reals.items() if (flaw := _lost_digits(field, np.array(seen)))]
    if player and profile.mask_names == masks.NAMES and not player.has_shown_mask:
        _refuse_unused_mask(player)
    return player.has_shown_mask if player else profile.frame.masked, checksum, flaws


def opening(player: Player, before_step: Callable[[], None] = lambda: None) -> list[object]:
    """Plays the first steps of an episode, always by the same random draws, and records them."""
    rng = np.random.default_rng(0)
    seen: list[object] = [player.obs.tobytes()]
    for _ in range(_OPENING_STEPS):
        before_step()
        reward, terminated, truncated = player.step(random_action(player, rng))
        seen.append((player.obs.tobytes(), reward, terminated, truncated))
        if terminated or truncated:
            break
    return seen


def _choose_seeding(env: gymnasium.Env, trial: Profile, has_wrappers: bool) -> dict[str, Any]:
    """Finds how to seed and restore an environment. Returns those fields of its `Profile`."""
    offers_state = bool(carried.holders(env))
    chosen = {"seeds_once": True, "keeps_history": not offers_state, "plays_in_order": offers_state}
    if env.metadata.get("seed_every_episode"):
        return chosen | {"seeds_once": False, "keeps_history": has_wrappers and not offers_state}
    try:
        player = Player(OwnGenerators(env), dataclasses.replace(trial, seeds_once=True), 0, 0)
        state = player.save_carried()
        seeded, unseeded = _openings(player, state)
        if seeded == unseeded:
            return chosen
        seeded_again, unseeded_again = _openings(player, state)
    except InterfaceError as error:
        raise UserError(str(error).replace("Environment 0", "The environment")) from error
    except RunError:  # Training will report it.
        return chosen
    if seeded == seeded_again and unseeded != unseeded_again:
        # It takes new entropy whenever it gets no seed, as `default_rng(seed)` in `reset` does.
        return chosen | {"seeds_once": False}
    return chosen | {"plays_in_order": True}


def _openings(player: Player, state: list[Any]) -> tuple[list[object], list[object]]:
    """Opens some episodes twice each: with a seed, and then with only the generators reseeded."""
    seeded: list[object] = []
    unseeded: list[object] = []
    player.load_carried(state)
    episode = steps = 0
    while steps < _COMPARED_STEPS:
        player.reset(episode)
        seeded += opening(player)
        player.reset(episode, continues=True)
        unseeded += opening(player)
        episode, steps = episode + 1, steps + len(player.actions)
    return seeded, unseeded


def _refuse_unused_mask(player: Player) -> None:
    """Raises UserError if there seems to be a mask that a wrapper hides, or under another name."""
    inner = getattr(getattr(player.env.unwrapped, "observation_space", None), "spaces", ())
    if isinstance(inner, Mapping) and inner.keys() & set(masks.NAMES):
        raise UserError(
            "A wrapper hides the action mask in the observation, so illegal actions would be "
            "taken. Remove the wrapper, or put the mask in `info`. --masks=false ignores the mask."
        )
    keys = {*player.info, *(key for field in player.spec.fields for key in field.path)}
    for name in masks.OTHER_NAMES:
        if name in keys or masks.find_method(player.env, (name,)):
            raise UserError(
                f"The environment has {name!r}, which may say which actions are legal. If it holds "
                f"a flag for each action, add --masks={name}. To ignore it, add --masks=false."
            )


def _lost_digits(field: Field, seen: np.ndarray) -> str | None:
    """Describes a feature among those `seen` [T, size] that varies too little for float32."""
    if not seen.size or seen.dtype.itemsize < 8 or seen.dtype.kind not in "iuf":
        return None
    span, size = np.ptp(seen, axis=0), np.abs(seen).max(axis=0)
    is_lost = (1e-13 * size < span) & (span < 1e-6 * size)  # Less is float64's own rounding.
    if not is_lost[index := is_lost.argmax()]:
        return None
    name = ".".join(map(str, field.path)) or "the observation"
    return (
        f"Element {index} of {name} varies by {span[index]:g} around {size[index]:g}, which is "
        "lost in float32. Subtract its usual value in the environment. If the feature does not "
        "matter, return it as float32."
    )


def _running_statistics(env: gymnasium.Env) -> Iterator[str]:
    """Describes each wrapper that normalizes with statistics of its own."""
    for layer in layers(env):
        if not getattr(layer, "update_running_mean", True):  # Its statistics are frozen.
            continue
        for name in _RUNNING_STATISTICS.keys() & vars(layer).keys():
            yield (
                f"{type(layer).__name__} keeps running statistics, which are neither shared "
                "between copies nor saved, so evaluation, a resume and the trained policy would "
                f"get other values than training. Remove it, and use {_RUNNING_STATISTICS[name]}."
            )


def _warn_of_plain_atari(env: gymnasium.Env) -> Iterator[str]:
    if any(cls.__module__.startswith("ale_py") for cls in type(env.unwrapped).__mro__):
        yield (
            "This Atari game is played as it was built, without Bellmax's protocol and Atari "
            "presets, so its scores are not comparable with published ones. For those, give its "
            "id, as in --env=ALE/Pong-v5, with no wrappers, and use the --protocol flags."
        )
