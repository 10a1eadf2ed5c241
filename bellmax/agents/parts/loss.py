"""Custom losses, which replace the loss that a head comes with."""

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
    """A custom loss between the taken action's prediction and its target.

    A subclass defines `__call__`. A plain function of the same three arrays serves too; its further
    arguments need defaults, and become settings.

    With a distributional head, this loss also sets the replay priorities. With a scalar head they
    still come from the TD error.
    """

    @abc.abstractmethod
    def __call__(self, prediction: Array, target: Array, levels: Array) -> Array:
        """Computes the loss of each step in a batch.

        Args:
          prediction: quantiles, [B, N]. A scalar head has N = 1; a categorical head gives logits.
          target: equally likely outcomes, [B, N'], without a gradient. A categorical head gives
            probabilities.
          levels: the predictions' quantile levels, [B, N]. A categorical head gives its atoms.

        Returns:
          The loss, [B]. The agent applies importance weights and takes the mean.
        """

    @classmethod
    def adopt(cls, value: Any) -> "type[Loss] | None":
        """Makes a `Loss` class from a plain function, or returns None for any other `value`.

        Raises UserError if the function cannot take three arrays, or if a further argument has no
        default.
        """
        return _from_function(value) if inspect.isfunction(inspect.unwrap(value)) else None


@functools.cache
def _from_function(function: Callable[..., Array]) -> type[Loss]:
    module, _, name = Ref.to(function).name.partition(":")
    if getattr(losses, name, None) is function:  # Runs record the stable, public name.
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
