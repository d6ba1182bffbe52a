"""`dalideg export`: a model for other runtimes, or the images that a sweep sees."""

import hashlib
import shutil
from pathlib import Path

from dalideg.base.errors import InputError
from dalideg.base.files import PARTIAL_PREFIX
from dalideg.commands.export.data import export_data
from dalideg.commands.export.flags import ExportSettings
from dalideg.commands.export.model import export_model
from dalideg.commands.stored_run import list_training_directories
from dalideg.data.readers import list_data_directories
from dalideg.runs.output_directory import LOCK_FILE, OutputDirectory


def run(settings: ExportSettings) -> None:
    """Export through a staging directory, so that an interrupted command can be repeated."""
    input_directories = list_data_directories(
        settings.data, settings.samples.data_root
    ) + list_training_directories(settings.run)
    output_directory = OutputDirectory(settings.out, input_directories)
    existed = output_directory.path.exists()
    staging_directory = output_directory / f"{PARTIAL_PREFIX}export"
    completed_directory = (
        output_directory
        / f"{PARTIAL_PREFIX}export-{hashlib.sha256(ascii(settings).encode()).hexdigest()[:12]}"
    )
    if (
        existed
        and not completed_directory.exists()
        and set(output_directory.path.iterdir()) - {staging_directory, output_directory / LOCK_FILE}
    ):
        raise InputError(f"{output_directory.path} is not empty; choose another --out")
    summary = "the export"
    with output_directory.lock():
        try:
            if not completed_directory.exists():
                summary = _write_export(settings, staging_directory)
                staging_directory.rename(completed_directory)
            for path in list(completed_directory.iterdir()):
                path.rename(output_directory / path.name)
            completed_directory.rmdir()
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            (output_directory / LOCK_FILE).unlink(missing_ok=True)
            if not existed and not any(output_directory.path.iterdir()):
                output_directory.path.rmdir()
    print(f"Saved {summary} in {output_directory.path}")


def _write_export(settings: ExportSettings, directory: Path) -> str:
    shutil.rmtree(directory, ignore_errors=True)  # left by an interrupted export
    directory.mkdir()
    return (export_model if settings.what == "model" else export_data)(settings, directory)
