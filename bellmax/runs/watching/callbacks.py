"""Calls a user's function with each logged record."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.policies.policy import Policy


class Callback:
    """Calls `function(record)`, and adds `policy` and `seed` if it has such parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._wanted = function, set[str]()
        try:
            signature = inspect.signature(function)
            self._wanted = set(list(signature.parameters)[1:]) & {"policy", "seed"}
            signature.bind({}, **dict.fromkeys(self._wanted))
        except TypeError:
            raise UserError(
                "callback= takes one function of a logged record, whose other parameters can only "
                "be policy and seed."
            ) from None
        except ValueError:
            pass  # Some built-in functions, such as `print`, have no signature.

    def __call__(self, record: Mapping[str, Any], policy: Callable[[], Policy], seed: int) -> bool:
        """Returns whether the function asks to stop. The policy is copied only if it is wanted."""
        arguments = {name: policy() if name == "policy" else seed for name in self._wanted}
        answer = self._function(dict(record), **arguments)
        return isinstance(answer, bool | np.bool_) and bool(answer)
