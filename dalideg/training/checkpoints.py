"""Save and restore the training state, and write the files that are derived from it."""

import logging
import math
import shlex
import signal
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from dalideg.base.errors import InputError
from dalideg.base.files import encode_bad_files_csv, encode_csv
from dalideg.base.signals import Terminated, raise_on_termination
from dalideg.loading.batches import BatchLoader
from dalideg.models.metadata import ModelMetadata
from dalideg.runs import run_directory as runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.training.state import RunState, encode_state
from dalideg.training.trackers import TrackerGroup
from dalideg.training.trainer import Trainer

logger = logging.getLogger("dalideg")

# The end of an epoch saves the state only if saving then takes at most this fraction of the time.
MAX_SAVE_TIME_FRACTIONS = {"cuda": 0.02}


def check_resume_compatible(directory: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Raise InputError, naming each entry of `current` that differs from `stored`."""
    changes = [
        f"the {name} has changed"
        if name.endswith("data")
        else f"{name} was {stored.get(name)} and is now {value}"
        for name, value in current.items()
        if stored.get(name) != value
    ]
    if changes:
        raise InputError(f"cannot resume {directory}: {'; '.join(changes)}. A new run needs another --out")


class Checkpointer:
    """Writes state.pt, and then the files derived from it. Every rank must call each public method."""

    def __init__(
        self,
        directory: OutputDirectory,
        trainer: Trainer,
        loaders: Iterable[BatchLoader],
        metadata: ModelMetadata,
        identity: dict[str, Any],
        received_signals: list[int],
        trackers: TrackerGroup,
    ) -> None:
        """Take `identity`, the values beyond the settings that must be unchanged on resume."""
        self._directory = directory
        self._trainer = trainer
        self._settings = trainer.settings
        self._ranks = trainer.ranks
        self._loaders = list(loaders)
        self._metadata = metadata
        self._identity = identity
        self._received_signals = received_signals
        self._trackers = trackers
        self._last_save_time = time.monotonic()
        self._last_save_seconds = 0.0
        self._log: list[dict[str, float]] = []
        self._has_unsaved_rows = False
        self._is_best_unsaved = False
        self._bad_files: dict[str, str] = {}
        self._best: dict[str, Any] | None = None

    def restore(self, state: RunState) -> None:
        """Load `state` into the trainer, and rewrite the derived files."""
        try:
            self._trainer.load_state_dict(state.trainer)
        except (KeyError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{self._directory / runs.STATE_FILE} is damaged, or belongs to another model: {error!r}"
            ) from error
        self._log = state.log
        self._bad_files = state.bad_files
        self._best = state.best
        if self._ranks.is_main_process:
            self._quarantine_corrupt_weights()
        self._write_derived_files(best_changed=True)

    def _quarantine_corrupt_weights(self) -> None:
        for name, checkpoint in ((runs.WEIGHTS_FILE, "last"), (runs.BEST_WEIGHTS_FILE, "best")):
            if (self._directory / name).exists():
                try:
                    runs.read_weights(self._directory.path, checkpoint)
                except InputError:
                    new_path = self._directory.quarantine(name)
                    logger.warning(
                        "%s was damaged. It was moved to %s, and is rebuilt from state.pt.", name, new_path
                    )

    def save_if_due(self) -> None:
        """Save after `save_every` seconds. Save and raise Terminated if any rank received a signal."""
        is_due = time.monotonic() - self._last_save_time >= self._settings.run.save_every
        any_due, any_signal = self._ranks.all_reduce_sum(
            torch.tensor([is_due, bool(self._received_signals)], dtype=torch.int32)
        ).tolist()
        if any_due or any_signal:
            self.save()
        if any_signal:
            self._raise_terminated()

    def _raise_terminated(self) -> None:
        name = "harden" if self._settings.run.task == "harden" else "train"
        command = f"dalideg {name} --resume --out {shlex.quote(str(self._directory.path))}"
        signal_number = self._received_signals[0] if self._received_signals else signal.SIGTERM
        raise Terminated(signal_number, f"stopped and saved; to resume: {command}")

    def end_epoch(self, row: dict[str, float]) -> None:
        """Log `row`, update the best validation weights, and save unless epochs are too short for it."""
        self._log.append(row)
        metric_column = f"val_{self._trainer.objective.metric}"
        is_best = metric_column in row and (
            self._best is None or row[metric_column] > self._best[metric_column]
        )
        if is_best:
            self._best = {
                metric_column: row[metric_column],
                "weights": runs.copy_state_dict_to_cpu(self._trainer.eval_model),
            }
        self._trainer.end_epoch()
        self._has_unsaved_rows = True
        self._is_best_unsaved |= is_best
        max_fraction = MAX_SAVE_TIME_FRACTIONS.get(self._ranks.device.type, math.inf)
        is_too_soon = self._last_save_seconds / max_fraction > time.monotonic() - self._last_save_time
        if self._trainer.is_finished or not any(self._ranks.all_gather(is_too_soon)):
            self.save()

    def save(self) -> None:
        start_time = time.monotonic()
        trainer_state = self._trainer.state_dict()
        for loader in self._loaders:
            self._bad_files |= self._ranks.all_gather_dicts(dict(loader.bad_files))
        if self._ranks.is_main_process:
            state = RunState(
                identity=self._identity,
                model_metadata=self._metadata,
                thread_count=torch.get_num_threads(),
                trainer=trainer_state,
                log=self._log,
                bad_files=self._bad_files,
                best=self._best,
            )
            self._directory.write(runs.STATE_FILE, encode_state(state))
        self._ranks.run_on_main(lambda: None)  # a barrier, so that no rank exits before the write ends
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time
        if self._has_unsaved_rows:
            self._write_derived_files(self._is_best_unsaved)
            self._has_unsaved_rows = self._is_best_unsaved = False

    def _write_derived_files(self, best_changed: bool) -> None:
        if not self._ranks.is_main_process:
            return
        if self._log:
            columns = max(self._log, key=len).keys()  # an epoch without a test pass has fewer
            rows = ([row.get(column, "") for column in columns] for row in self._log)
            self._directory.write(runs.LOG_FILE, encode_csv([columns, *rows]))
        if self._bad_files:
            self._directory.write(runs.BAD_FILES_CSV, encode_bad_files_csv(self._bad_files))
        if self._best and best_changed:
            self._write_weights(runs.BEST_WEIGHTS_FILE, self._best["weights"])
        self._trackers.log_epochs(self._log)
        if self._trainer.is_finished and not (self._directory / runs.WEIGHTS_FILE).exists():
            best = self._best["weights"] if self._best else None
            with raise_on_termination():  # this may take long, and the state is saved
                if self._received_signals:
                    self._raise_terminated()
                weights = self._trainer.objective.select_final_weights(self._trainer.eval_model, best)
            self._write_weights(runs.WEIGHTS_FILE, weights)

    def _write_weights(self, name: str, weights: dict[str, torch.Tensor]) -> None:
        self._directory.write(name, runs.encode_safetensors(weights, self._metadata))
