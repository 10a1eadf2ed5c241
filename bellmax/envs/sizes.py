"""Refusing spaces that are empty, or over the limits."""

import math
from collections.abc import Iterator, Sequence

from gymnasium import spaces

from bellmax.errors import UserError
from bellmax.spaces import limits
from bellmax.spaces.fields import Field
from bellmax.spaces.limits import require_within

_SHRINK_IMAGES = "Shrink its images, as --wrappers='ResizeObservation((84, 84))' does."
_FEWER_ACTIONS = "Use --wrappers to offer fewer, or to set an action's parts over several steps."


def check_spaces(observations: spaces.Space, actions: spaces.Space) -> None:
    """Checks all that the shapes alone show, so that nothing large has to be read."""
    sizes = list(_leaf_sizes(observations, "observation"))
    advice = "Join them into one array, as --wrappers=FlattenObservation does."
    require_within(len(sizes), limits.MOST_FIELDS, "An observation has {} fields", advice)
    what, advice = "An observation holds {} numbers", f"Leave some out. {_SHRINK_IMAGES}"
    require_within(sum(sizes), limits.MOST_OBSERVED_NUMBERS, what, advice)
    if sizes and not sum(sizes):
        raise UserError(
            "The observation space is empty. If there is nothing to observe, as in a bandit, give "
            "--env the space Discrete(1) and always observe 0."
        )
    sizes = list(_leaf_sizes(actions, "action"))
    if 0 in sizes:
        raise UserError("The action space has an empty array. Give --env a space such as Discrete.")
    if not isinstance(actions, spaces.Box):  # Continuous actions have an error of their own.
        what = "An action has {} dimensions"
        require_within(sum(sizes), limits.MOST_ACTION_DIMENSIONS, what, _FEWER_ACTIONS)


def check_actions(sizes: Sequence[int]) -> None:
    """Checks the number of values in each action dimension, and of their combinations."""
    what = "This environment has a choice among {} actions"
    advice = "Use --wrappers to offer fewer, or to offer them as MultiDiscrete."
    require_within(max(sizes), limits.MOST_LISTED_ACTIONS, what, advice)
    what = "This environment has {} different actions"
    require_within(math.prod(sizes), limits.MOST_ACTIONS, what, _FEWER_ACTIONS)


def check_fields(fields: Sequence[Field], frame_stack: int = 1) -> None:
    """Checks the number of inputs that a network gets from `frame_stack` observations."""
    features = sum(sum(field.sizes) or field.size for field in fields if field.kind != "image")
    advice = "Use --wrappers to keep fewer, or to split a large Discrete into a MultiDiscrete."
    if frame_stack > 1:
        advice = "Lower --frame_stack."
    what = "An observation has {} features, counting each category as one"
    require_within(features * frame_stack, limits.MOST_FEATURES, what, advice)
    numbers = frame_stack * sum(field.size for field in fields)
    what = "A stack of observations holds {} numbers"
    require_within(numbers, limits.MOST_OBSERVED_NUMBERS, what, advice)


def _leaf_sizes(space: spaces.Space, name: str, depth: int = 0) -> Iterator[int]:
    """Yields the number of elements in each leaf of a space."""
    if depth > limits.MOST_NESTING:
        raise UserError(
            f"The {name} space is nested over {limits.MOST_NESTING} levels deep, which is the "
            "limit. Give --env a flatter space."
        )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for item in space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces:
            yield from _leaf_sizes(item, name, depth + 1)
    else:
        yield math.prod(getattr(space, "shape", None) or ())
