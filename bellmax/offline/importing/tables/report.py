"""What an import did with its rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

LEFT_OUT = "left out by --share"


def reasons(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())


@dataclasses.dataclass
class Report:
    """Becomes a data set's `origin`.

    Attributes:
      warnings: are repeated by `inspect` and `ope`, and `notes` are not.
      facts: further entries of the origin.
    """

    source: str
    rows_read: int = 0
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    def drop(self, reason: str, count: Any) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + int(count)

    def note(self, count: Any, sentence: str) -> None:
        if count:
            self.notes.append(sentence.format(f"{int(count):,}"))

    def origin(self) -> dict[str, Any]:
        dropped = sum(self.dropped.values())
        return {
            "source": self.source,
            "rows_read": self.rows_read,
            "rows_used": self.rows_read - dropped,
            "rows_dropped": dropped,
            "dropped": self.dropped,
            "notes": self.notes,
            "warnings": self.warnings,
            **self.facts,
        }
