"""`dalideg study`."""

import hashlib
from contextlib import closing
from pathlib import Path

from dalideg.base.errors import InputError, check_integer
from dalideg.base.outputs import get_runs_directory
from dalideg.base.plugins import load_plugins
from dalideg.base.recipes import find_config_file, read_yaml
from dalideg.commands.study.cell import LOG_DIRECTORY, run_cell
from dalideg.commands.study.completion import FingerprintCache, is_finished
from dalideg.commands.study.flags import StudyRequest
from dalideg.commands.study.grid import StudyCell, read_study
from dalideg.commands.study.ray_executor import run_cells_on_ray
from dalideg.commands.study.workers import run_cells_locally
from dalideg.data.readers import list_data_directories
from dalideg.report.page import write_report
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import STUDY_FILE
from dalideg.runs.settings import MUTABLE_ON_RESUME
from dalideg.tasks import find_task
from dalideg.tasks.classify.corruptions import find_benchmark
from dalideg.tasks.sweep import check_sweep_settings
from dalideg.training.trackers import check_trackers, list_tracker_names, log_results


def _get_default_directory(path: Path, overrides: list[tuple[str, str]]) -> Path:
    """Return runs/NAME, with a hash suffix if `overrides` change the results."""
    mergeable_flags = (
        "eval.batch_size",
        "eval.degradation",
        "eval.levels",
        "eval.features",
        "eval.grid",
        "eval.device",
    )
    ignored_flags = {*MUTABLE_ON_RESUME, *mergeable_flags, *(read_yaml(path).get("grid") or ())} - {
        "data",
        "precision",
    }
    changes = sorted(pair for pair in overrides if pair[0] not in ignored_flags)
    suffix = f"-{hashlib.sha256(ascii(changes).encode()).hexdigest()[:6]}" if changes else ""
    return get_runs_directory() / (path.stem + suffix)


def _check_sweeps(cell: StudyCell) -> None:
    """Validate the cell's sweep settings before any training starts."""
    task = find_task(cell.training.run.task)
    for sweep in cell.sweeps:
        load_plugins(sweep.plugin)
        if sweep.data and find_benchmark(sweep.data):
            raise InputError(
                f"a study makes curves, and {sweep.data} is a benchmark; use dalideg eval on its runs"
            )
        check_sweep_settings(task, sweep.sweep)
        if sweep.sweep.degradation.name:
            task.build_sweep_plan(sweep.sweep)


def _print_cells(cells: list[StudyCell], pending: list[StudyCell], output_path: Path) -> None:
    for index, cell in enumerate(cells):
        state = (
            "finished" if cell not in pending else "begun" if (output_path / cell.name).exists() else "to do"
        )
        degradations = ", ".join(
            dict.fromkeys(
                name for sweep in cell.sweeps for name in sweep.sweep.degradation.name or ["as trained"]
            )
        )
        training = cell.training
        print(
            f"{state:8}  {cell.name}: {training.model.name} on {training.data.name}, "
            f"{training.optimizer.epochs} epochs; sweeps {degradations} (cell {index})"
        )


def _list_pending_cells(cells: list[StudyCell], output_path: Path) -> list[StudyCell]:
    fingerprints: FingerprintCache = {}
    return [cell for cell in cells if not is_finished(cell, output_path / cell.name, fingerprints)]


def _list_study_trackers(cells: list[StudyCell]) -> list[str]:
    """Return the trackers that store the study's report, which TensorBoard cannot."""
    return sorted({name for cell in cells for name in list_tracker_names(cell.training)} - {"tensorboard"})


def _write_study_report(cells: list[StudyCell], output_path: Path, title: str, failed: list[str]) -> None:
    if succeeded := [cell for cell in cells if cell.name not in failed]:
        directories = [str(output_path / cell.name) for cell in succeeded]
        write_report(directories, output_path, title, failed, [cell.label or "" for cell in succeeded])
        log_results(output_path, _list_study_trackers(cells), {"study": title})


def _run_one_cell(cells: list[StudyCell], index: int, output_directory: OutputDirectory, title: str) -> None:
    """Run the cell `index`. The last cell to finish writes the report."""
    output_path = output_directory.path
    print(f"{title}: cell {index} of {len(cells)}, {cells[index].name}, in {output_path}", flush=True)
    run_cell(cells[index], output_path)
    has_all_records = all((output_path / cell.name / STUDY_FILE).exists() for cell in cells)
    if has_all_records and not _list_pending_cells(cells, output_path):
        with output_directory.lock(blocking=True):
            _write_study_report(cells, output_path, title, [])


def run(request: StudyRequest) -> None:
    settings, overrides = request.settings, request.overrides
    path = find_config_file(settings.file, "study")
    title, cells = read_study(path, overrides)
    for cell in cells:
        _check_sweeps(cell)
    output_path = Path(settings.out).expanduser() if settings.out else _get_default_directory(path, overrides)
    data_names = {cell.training.data.name for cell in cells} | {
        sweep.data for cell in cells for sweep in cell.sweeps
    }
    output_directory = OutputDirectory(
        output_path,
        [
            directory
            for data in data_names
            for directory in list_data_directories(data, cells[0].training.data.data_root)
        ],
    )
    if settings.cell is not None:
        check_integer("cell", settings.cell, 0, len(cells) - 1)
    if not settings.dry_run:
        check_trackers(_list_study_trackers(cells))
        if settings.cell is not None:
            _run_one_cell(cells, settings.cell, output_directory, title)
            return
    pending = _list_pending_cells(cells, output_path)
    print(
        f"{title}: {len(cells)} runs in {output_path}, of which {len(cells) - len(pending)} are finished",
        flush=True,
    )
    if settings.dry_run:
        _print_cells(cells, pending, output_path)
        return

    errors: dict[str, str] = {}
    run_cells = run_cells_on_ray if settings.executor == "ray" and pending else run_cells_locally
    with output_directory.lock():
        (output_path / LOG_DIRECTORY).mkdir(exist_ok=True)
        with closing(run_cells(pending, output_path, settings)) as results:
            for number, (cell, error, seconds) in enumerate(results, 1):
                if error:
                    errors[cell.name] = error
                outcome = f"failed: {error}" if error else f"finished in {seconds:,.0f} s"
                print(f"{number} of {len(pending)}: {cell.name} {outcome}", flush=True)
        _write_study_report(cells, output_path, title, list(errors))
    if errors:
        raise InputError(
            f"{len(errors)} of {len(cells)} runs failed: {', '.join(errors)}. "
            f"Their logs are in {output_path / LOG_DIRECTORY}"
        )
