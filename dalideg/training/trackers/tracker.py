"""The interface that each experiment tracker implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from dalideg.runs.output_directory import OutputDirectory

Status = Literal["finished", "killed", "failed"]
Rows = Sequence[Mapping[str, float]]
Series = tuple[str, list[tuple[int, float]]]  # a key, and its (step, value) points

_FRACTIONAL_LEVEL_SCALE = 1000


class Tracker(ABC):
    """Mirrors a run directory. Every method is idempotent, so it can be repeated after a failure."""

    is_remote = True  # whether its methods may block or fail, and so run on a background thread

    def __init__(self, directory: OutputDirectory, run_id: str) -> None:
        """Take `run_id`, which is the same in every process that resumes or evaluates the run."""
        self.directory = directory
        self.run_id = run_id
        self.run_name = directory.path.resolve().name

    def connect(self) -> None:  # noqa: B027
        """Start or continue the remote run, unless that is done. The other methods are called after it."""

    @abstractmethod
    def log_settings(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def log_epochs(self, rows: Rows) -> None:
        """Log those of `rows`, which are all rows of log.csv, that the tracker does not have."""

    @abstractmethod
    def log_curves(self, curves: pd.DataFrame) -> None:
        """Log the rows of curve.csv."""

    @abstractmethod
    def log_files(self, paths: Sequence[Path]) -> None: ...

    @abstractmethod
    def close(self, status: Status) -> None: ...


def iterate_curve_series(curves: pd.DataFrame) -> Iterator[Series]:
    """Yield `clean/METRIC`, and `DEGRADATION/METRIC` with the level as the step.

    Steps are integers, so fractional levels are multiplied by 1,000, and their key ends in `_x1000`.
    """
    metrics = curves.columns[list(curves).index("n") + 1 :]
    for metric, value in curves.iloc[0][metrics].dropna().items():
        yield f"clean/{metric}", [(0, float(value))]
    for degradation, rows in curves.dropna(subset="level").groupby("degradation", sort=False):
        scale = _FRACTIONAL_LEVEL_SCALE if (rows["level"] % 1).any() else 1
        for metric in metrics:
            points = [
                (round(level * scale), value)
                for level, value in zip(rows["level"], rows[metric], strict=True)
                if np.isfinite(value)
            ]
            yield f"{degradation}/{metric}" + f"_x{scale}" * (scale > 1), sorted(points)
