"""Keeps Bellmax's programs in 32 bits, in a process that has `jax_enable_x64` on."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def in_32_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the arrays that `function` creates 32 bits wide, as they are by default."""

    @functools.wraps(function)
    def narrow(*arguments: Any) -> Any:
        with jax.enable_x64(False):
            return function(*arguments)

    return narrow if jax.enable_x64.value else function
