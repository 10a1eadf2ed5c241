"""Losses that take the place of a head's own."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from bellmax import losses
from bellmax.errors import UserError
from bellmax.settings import Part, Ref, setting


class Loss(Part):
    """How far the taken action's prediction is from its target.

    A plain function with the arguments of `__call__` serves too. Its keyword-only arguments
    become settings.
    """

    @abc.abstractmethod
    def __call__(self, prediction: Array, target: Array, levels: Array) -> Array:
        """Each step's loss, [B]. The target has no gradient.

        Args:
          prediction: quantiles, [B, N]. A scalar head has N = 1; a categorical head gives logits.
          target: equally likely outcomes, [B, N']. A categorical head gives probabilities.
          levels: the predictions' quantile levels, [B, N]. A categorical head gives its atoms.
        """

    @classmethod
    def adopt(cls, value: Any) -> "type[Loss] | None":
        return _from_function(value) if inspect.isfunction(inspect.unwrap(value)) else None


@functools.cache
def _from_function(function: Callable[..., Array]) -> type[Loss]:
    module, _, name = Ref.to(function).name.partition(":")
    if getattr(losses, name, None) is function:  # Runs record the name that will stay.
        module = losses.__name__
    signature = inspect.signature(function, eval_str=True)
    try:
        taken = signature.bind_partial("prediction", "target", "levels").arguments
    except TypeError:
        raise UserError(
            f"The loss {module}:{name} must take three arrays: (prediction, target, levels)."
        ) from None
    options = [p for p in signature.parameters.values() if p.name not in taken]
    if bare := [option.name for option in options if option.default is option.empty]:
        raise UserError(f"The loss {module}:{name} needs a default for its argument {bare[0]}.")

    def call(self: Loss, *arrays: Array) -> Array:
        return function(*arrays, **{p.name: getattr(self, p.name) for p in options})

    body = {p.name: setting(p.default, f"An argument of {name}.") for p in options}
    kinds = {p.name: _kind(p) for p in options}
    names = {"__module__": module, "__qualname__": name, "__doc__": function.__doc__}
    return type(name, (Loss,), body | names | {"__annotations__": kinds, "__call__": call})


def _kind(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if type(parameter.default) is int:  # `power=2` should take 1.5 too.
        return int | float
    return float | None if parameter.default is None else type(parameter.default)
