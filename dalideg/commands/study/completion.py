"""Record a study cell's settings and data fingerprints, and use them to detect completed cells."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from dalideg.base.errors import InputError
from dalideg.base.files import encode_json, read_json
from dalideg.base.settings import flatten_settings, replace_settings
from dalideg.commands.study.grid import StudyCell
from dalideg.data.readers import resolve_data_name
from dalideg.runs import run_directory as runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import CURVE_FILE, SWEEP_FILE
from dalideg.tasks import find_task
from dalideg.tasks.hold_out import select_hold_out
from dalideg.training.state import read_state

FingerprintCache = dict[str, dict[str, str]]  # most cells of a study share their data


def _serialize_cell(cell: StudyCell) -> Any:
    """Return the settings that determine the cell's results, as JSON values."""
    sweeps = [
        flatten_settings(replace_settings(sweep, device="auto", data_root=None, decoder=None, batch_size=1))
        | {"cuda_graph": None}
        for sweep in cell.sweeps
    ]
    for sweep in sweeps:
        if sweep["precision"] in ("auto", "mixed"):  # these reproduce the 32-bit predictions
            sweep["precision"] = "32"
    return json.loads(
        json.dumps({"training": cell.training.get_experiment_settings(), "sweeps": sweeps}, default=vars)
    )


def _compute_fingerprints(cell: StudyCell, directory: Path, cache: FingerprintCache) -> dict[str, str]:
    hold_out_copies = runs.read_settings(directory).data.hold_out_copies
    settings = replace_settings(
        cell.training, data=resolve_data_name(cell.training.data.name), hold_out_copies=hold_out_copies
    )
    eval_data_names = sorted({sweep.data for sweep in cell.sweeps if sweep.data})
    key = repr((settings.data, settings.run.task, eval_data_names))
    if key not in cache:
        task = find_task(settings.run.task)(settings)
        cache[key] = task.compute_fingerprints(task.build_datasets(partial(select_hold_out, task, directory)))
        for data in eval_data_names:
            for name, split in task.open_dataset(data).splits.items():
                cache[key][f"{name} of {data}"] = split.fingerprint(quick=True)
    return cache[key]


def mark_finished(cell: StudyCell, directory: Path) -> None:
    OutputDirectory(directory).write(
        runs.STUDY_FILE,
        encode_json(
            _serialize_cell(cell) | {"label": cell.label, "data": _compute_fingerprints(cell, directory, {})}
        ),
    )


def _select_compared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop settings that alter no score, and disabled ones, such as one that a later release adds."""
    return {
        name: value
        for name, value in settings.items()
        if value is not None and value is not False and name not in ("pictures", "report", "logger")
    }


def is_finished(cell: StudyCell, directory: Path, cache: FingerprintCache) -> bool:
    """Return whether `directory` has complete results for the cell's current settings and data."""
    if not all((directory / name).is_file() for name in (runs.STUDY_FILE, CURVE_FILE, SWEEP_FILE)):
        return False
    stored = read_json(directory / runs.STUDY_FILE, "training", "sweeps")
    stored_settings, current_settings = (
        [_select_compared_settings(record["training"]), *map(_select_compared_settings, record["sweeps"])]
        for record in (stored, _serialize_cell(cell))
    )
    if stored_settings != current_settings:
        return False
    data = stored.get("data") or getattr(read_state(directory), "identity", {})
    try:
        fingerprints = _compute_fingerprints(cell, directory, cache)
    except InputError:  # running the cell reports the error
        return False
    return bool(data) and all(data.get(name, value) == value for name, value in fingerprints.items())
