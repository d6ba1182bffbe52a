"""Write TensorBoard logs, one file per epoch, so that resuming neither repeats nor deletes events."""

import hashlib
import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from dalideg.training.trackers.tracker import Rows, Status, Tracker, iterate_curve_series


def _build_scalar_event(step: int, values: Mapping[str, float]) -> Event:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in sorted(values.items()):
        event.summary.value.add(tag=tag, simple_value=value)
    return event


class TensorBoardTracker(Tracker):
    is_remote = False
    _row_count = 0  # of the rows that this process has logged

    def _write_events(self, suffix: str, events: Sequence[Event]) -> None:
        """Write one event file, unless it exists. TensorBoard reads the files in order of `suffix`."""
        file_name = f"tensorboard/events.out.tfevents.dalideg.{suffix}"
        if self.directory.is_owned(file_name):
            return
        buffer = io.BytesIO()
        writer = RecordWriter(buffer)
        for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
            writer.write(event.SerializeToString())
        self.directory.write(file_name, buffer.getvalue())

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        text = "\n".join(
            f"    {name}: {value!r}" for name, value in settings.items()
        )  # a Markdown code block
        self._write_events("000000", [Event(wall_time=time.time(), summary=text_pb("settings", text))])

    def log_epochs(self, rows: Rows) -> None:
        for row in rows[self._row_count :]:
            values = dict(row)
            epoch = int(values.pop("epoch"))
            self._write_events(f"{epoch:06}", [_build_scalar_event(epoch, values)])
        self._row_count = len(rows)

    def log_curves(self, curves: pd.DataFrame) -> None:
        events = [
            _build_scalar_event(step, {key: value})
            for key, points in iterate_curve_series(curves)
            for step, value in points
        ]
        self._write_events(f"curves-{hashlib.sha256(curves.to_csv().encode()).hexdigest()[:16]}", events)

    def log_files(self, paths: Sequence[Path]) -> None:
        """Do nothing: TensorBoard has no artifacts."""

    def close(self, status: Status) -> None:
        """Do nothing: each file is complete when written."""
