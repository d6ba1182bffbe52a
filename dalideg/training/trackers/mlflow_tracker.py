"""Log to the MLflow server at MLFLOW_TRACKING_URI."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from dalideg.training.trackers.tracker import Rows, Series, Status, Tracker, iterate_curve_series

RUN_ID_TAG = "dalideg.run_id"
_MAX_BATCH_METRICS = 1000  # MLflow's limit
_INVALID_KEY_CHARACTER = re.compile(r"[^\w./ -]|\.(?=\.)")


class MlflowTracker(Tracker):
    _mlflow_run_id = ""
    _row_count = 0  # of the rows that this process has logged

    @cached_property
    def _client(self) -> Any:
        return MlflowClient()

    def _get_experiment_id(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "dalideg"
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def connect(self) -> None:
        """Find the run by its tag, so that a kill after its creation cannot lead to a second one."""
        if self._mlflow_run_id:
            return
        experiment_id = self._get_experiment_id()
        if runs := self._client.search_runs([experiment_id], f"tags.`{RUN_ID_TAG}` = '{self.run_id}'"):
            run = runs[0]
            self._client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = self._client.create_run(
                experiment_id, tags={RUN_ID_TAG: self.run_id}, run_name=self.run_name
            )
        self._mlflow_run_id = run.info.run_id

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        stored = self._client.get_run(self._mlflow_run_id).data.params  # which are immutable
        params = [Param(name, str(value)) for name, value in settings.items() if name not in stored]
        self._client.log_batch(self._mlflow_run_id, params=params)

    def _log_series(self, series: Iterable[Series]) -> None:
        """Log the points that the run does not have."""
        latest_values = self._client.get_run(self._mlflow_run_id).data.metrics
        timestamp = int(time.time() * 1000)
        metrics = []
        for name, points in series:
            key = _INVALID_KEY_CHARACTER.sub("_", name).replace("//", "/")
            history = (
                self._client.get_metric_history(self._mlflow_run_id, key) if key in latest_values else ()
            )
            stored = {(metric.step, metric.value) for metric in history}
            metrics += [
                Metric(key, value, timestamp, step) for step, value in points if (step, value) not in stored
            ]
        self._log_metrics(metrics)

    def _log_metrics(self, metrics: Sequence[Metric]) -> None:
        for batch in batched(metrics, _MAX_BATCH_METRICS):
            self._client.log_batch(self._mlflow_run_id, metrics=batch, synchronous=True)

    def log_epochs(self, rows: Rows) -> None:
        # After a failure the count is 0, so that the next call compares with the server's history.
        row_count, self._row_count = self._row_count, 0
        series: dict[str, list[tuple[int, float]]] = {}
        for row in rows[row_count:]:
            for key, value in row.items():
                series.setdefault(key, []).append((int(row["epoch"]), float(value)))
        if row_count:
            timestamp = int(time.time() * 1000)
            self._log_metrics(
                [Metric(key, value, timestamp, step) for key in series for step, value in series[key]]
            )
        else:
            self._log_series(series.items())
        self._row_count = len(rows)

    def log_curves(self, curves: pd.DataFrame) -> None:
        self._log_series(iterate_curve_series(curves))

    def log_files(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._client.log_artifact(self._mlflow_run_id, str(path))

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._mlflow_run_id, status.upper())
