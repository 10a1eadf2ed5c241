"""Warnings that are given once. Exported policies carry a copy of this file."""

import logging


class Notices:
    """Warnings that are given once each.

    Attributes:
      given: the texts so far.
      is_muted: whether they are only collected.
    """

    def __init__(self) -> None:
        self.given: list[str] = []
        self.is_muted = False

    def warn(self, text: str) -> None:
        """Logs a warning, unless it has been given before."""
        if text not in self.given:
            self.given.append(text)
            if not self.is_muted:
                logging.getLogger("bellmax").warning(text)
