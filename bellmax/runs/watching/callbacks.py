"""A user's function that hears each record, and may stop the run."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError

_OFFERED = ("policy", "seed")


class Callback:
    """Calls `function(record)`, with those of `policy` and `seed` that it has parameters for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._wanted = function, list[str]()
        try:
            signature = inspect.signature(function)
            self._wanted = [name for name in list(signature.parameters)[1:] if name in _OFFERED]
            signature.bind({}, **dict.fromkeys(self._wanted))
        except TypeError:
            raise UserError(
                "callback= takes one function of a logged record, whose other parameters can only "
                "be policy and seed."
            ) from None
        except ValueError:
            pass  # Some built-in functions, such as `print`, have no signature.

    def stops(self, record: Mapping[str, Any], **offers: Callable[[], Any]) -> bool:
        """Whether it asks to stop. Each of `offers` makes its argument, if that is wanted."""
        answer = self._function(dict(record), **{name: offers[name]() for name in self._wanted})
        return isinstance(answer, bool | np.bool_) and bool(answer)
