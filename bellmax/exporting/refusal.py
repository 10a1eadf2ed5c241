"""Saying why a policy cannot be exported."""

import contextlib
from collections.abc import Iterator

from bellmax.errors import describe

_SHOWN_CHARACTERS = 300


class Refusal(Exception):
    """A cause and a cure, to follow the name of what was not exported."""


@contextlib.contextmanager
def refusing(problem: str, cure: str) -> Iterator[None]:
    """Turns any failure into a `Refusal`, since a network of the user's own may raise anything."""
    try:
        yield
    except Exception as error:
        raise Refusal(f"{problem} ({describe(error)[:_SHOWN_CHARACTERS]}). {cure}") from error
