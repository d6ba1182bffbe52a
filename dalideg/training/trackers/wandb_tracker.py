"""Log to Weights & Biases, which its WANDB_* environment variables configure."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from dalideg.base.files import write_atomically
from dalideg.runs.sweeps import get_main_metric
from dalideg.training.trackers.tracker import Rows, Status, Tracker

_TIMEOUT_SECONDS = 25.0  # to start or finish a run; wandb's exit handler waits for either


class WandbTracker(Tracker):
    _run: Any = None

    def connect(self) -> None:
        if self._run is not None:
            return
        run = wandb.init(
            id=self.run_id,
            name=self.run_name,
            project=os.environ.get("WANDB_PROJECT") or "dalideg",
            dir=self.directory.path,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(
                console="off", quiet=True, init_timeout=_TIMEOUT_SECONDS, finish_timeout=_TIMEOUT_SECONDS
            ),
        )
        run.define_metric("*", step_metric="epoch")
        self._run = run

    @property
    def _offline_epoch_path(self) -> Path:
        """The file with the last epoch logged offline, where there is no server to ask."""
        return self.directory / "wandb" / "last_offline_epoch"

    @cached_property
    def _last_epoch(self) -> int:
        if not self._run.offline:
            return int(self._run.summary.get("epoch", 0))
        return int(self._offline_epoch_path.read_text()) if self._offline_epoch_path.exists() else 0

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log_epochs(self, rows: Rows) -> None:
        for row in rows:
            if row["epoch"] > self._last_epoch:
                self._run.log(dict(row))
                self._last_epoch = int(row["epoch"])

    def log_curves(self, curves: pd.DataFrame) -> None:
        metric = get_main_metric(curves)
        charts = {
            f"{degradation}/{metric}": wandb.plot.line(
                wandb.Table(dataframe=rows.sort_values("level")), "level", metric, title=str(degradation)
            )
            for degradation, rows in curves.dropna(subset="level").groupby("degradation")
        }
        self._run.log(charts)
        self._run.summary[f"clean/{metric}"] = float(curves[metric].iloc[0])

    def log_files(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if path.suffix == ".html":
                self._run.log({path.stem: wandb.Html(str(path), inject=False)})
            else:
                self._run.save(str(path), base_path=str(path.parent), policy="now", glob=False)

    def close(self, status: Status) -> None:
        is_offline, last_epoch = self._run.offline, self._last_epoch
        self._run.finish(exit_code=int(status != "finished"))
        if is_offline:  # only now, because a kill loses the records that wandb has buffered
            write_atomically(self._offline_epoch_path, str(last_epoch).encode())
