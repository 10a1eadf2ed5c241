"""A user's own function as the policy that `collect` records."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bellmax.envs import Envs
from bellmax.envs.serial import SerialEnvs
from bellmax.errors import UserError, describe_in_place
from bellmax.settings import Ref
from bellmax.spaces.spec import Spec


class Script:
    """A function from a raw observation to the environment's own action.

    If it has a further parameter named `info`, `mask` or `env`, it gets that too.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.name = function, Ref.to(function).name
        self._wanted: list[str] = []
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            self._wanted = list(inspect.signature(function).parameters)[1:]

    def identity(self) -> str:
        """Describes the function's code and bound values, the same way in every process."""
        function = self._function
        parts = [self.name, getattr(function, "args", None), getattr(function, "keywords", None)]
        function = getattr(function, "func", function)  # Unwraps a `functools.partial`.
        parts += [getattr(getattr(function, "__self__", function), "__dict__", None)]
        if code := getattr(function, "__code__", None):
            parts += [code.co_code, code.co_names, function.__defaults__, function.__kwdefaults__]
            parts += [value for value in code.co_consts if not inspect.iscode(value)]
            parts += [cell.cell_contents for cell in function.__closure__ or ()]
        return re.sub(r" at 0x\w+", "", repr(parts))

    def choose(self, envs: Envs) -> int:
        """Returns the index of the action that the function takes in the first environment."""
        mask = None if envs.mask is None else envs.mask[0]
        obs = envs.obs[0]
        offered: dict[str, Any] = {"mask": mask, "info": {}, "env": None}
        if isinstance(envs, SerialEnvs):
            player = envs.players[0]
            obs, offered = player.raw, offered | {"info": player.info, "env": player.env}
        try:
            action = self._function(obs, **{n: offered[n] for n in self._wanted if n in offered})
        except Exception as error:
            raise UserError(f"{self.name} failed: {describe_in_place(error)}") from error
        index = _index_of(envs.spec, action)
        if index is None:
            raise UserError(
                f"{self.name} returned {action!r:.60}, which is not an action of this environment. "
                f"Return one such as {envs.spec.action(0)!r}."
            )
        if mask is not None and not mask[index]:
            raise UserError(
                f"{self.name} returned {action!r:.60}, which the mask forbids. Give it a parameter "
                "named mask, and choose among the true flags."
            )
        return index


def _index_of(spec: Spec, action: Any) -> int | None:
    try:
        values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(action)]).astype(float)
        if len(values) != len(spec.action_sizes) or (values % 1).any():
            return None
        digits = (values - spec.action_starts).astype(int)
        return int(np.ravel_multi_index(tuple(digits), spec.action_sizes))
    except (ValueError, TypeError):
        return None
