"""A run's logged records, and their copies in JSON lines and TensorBoard events."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from bellmax.storage import files

Record: TypeAlias = dict[str, Any]

_EVENTS = "events.out.tfevents.bellmax"


class History:
    """The records so far. Checkpoints hold them too, so a resume rebuilds the files exactly."""

    row_bytes = 1000

    def __init__(self, folder: Path) -> None:
        self.records: list[Record] = []
        self.path = folder / "metrics.jsonl"
        self._events = folder / _EVENTS

    def append(self, record: Record) -> None:
        """Adds a record to the list and to both files."""
        self.records.append(record)
        for path, data in ((self.path, _lines([record])), (self._events, _events([record]))):
            with files.writing(path), path.open("ab") as file:
                file.write(data)

    def rewrite(self) -> None:
        """Makes the files hold exactly `records`."""
        files.replace(self.path, _lines(self.records))
        # A running TensorBoard reads each file once, so an outdated one is followed by a new file.
        written = sorted(self.path.parent.glob(f"{_EVENTS}*"))
        data = _events(self.records, is_start=True)
        if written and written[-1].read_bytes() == data:
            self._events = written[-1]
            return
        if written:
            suffix = written[-1].suffix[1:]
            number = int(suffix) + 1 if suffix.isdigit() else 1
            self._events = self.path.with_name(f"{_EVENTS}.{number:06d}")
        files.replace(self._events, data)

    def live_rows(self) -> range:
        return range(len(self.records))

    def read_rows(self, rows: range) -> list[Record]:
        return self.records[rows.start : rows.stop]

    def write_rows(self, rows: range, piece: list[Record]) -> None:
        self.records[rows.start :] = piece


def _lines(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _events(records: Iterable[Record], *, is_start: bool = False) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if is_start:  # This makes TensorBoard discard what it read from earlier files.
        start = SessionLog(status=SessionLog.START)
        events = [Event(file_version="brain.Event:2"), Event(step=0, session_log=start)]
    for record in records:
        events.append(Event(wall_time=record["time"], step=record["steps"]))
        for name, value in record.items():
            if name not in ("time", "steps"):
                events[-1].summary.value.add(tag=name, simple_value=value)
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
