"""Warnings that are logged only once. Exported policies include a copy of this file."""

import logging


class Notices:
    """Logs each distinct warning once.

    Attributes:
      given: the warnings so far.
      is_muted: if true, warnings are collected but not logged.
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
