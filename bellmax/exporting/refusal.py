"""Explains why a policy cannot be exported."""

import contextlib
from collections.abc import Iterator

from bellmax.errors import UserError, describe

_SHOWN_CHARACTERS = 300


@contextlib.contextmanager
def refusing(problem: str, advice: str) -> Iterator[None]:
    """Turns any exception into a UserError, since a user's own network may raise anything."""
    try:
        yield
    except Exception as error:
        cause = describe(error)[:_SHOWN_CHARACTERS]
        raise UserError(f"The policy was not exported: {problem} ({cause}). {advice}") from error
