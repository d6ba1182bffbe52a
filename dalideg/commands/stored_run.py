"""Setup common to the commands that read a stored run."""

from pathlib import Path

from dalideg.base.data_options import split_options
from dalideg.base.plugins import load_plugins
from dalideg.base.trust import check_trusted
from dalideg.data.intensity_window import parse_intensity_window
from dalideg.data.readers import list_data_directories
from dalideg.runs.run_directory import CONFIG_FILE, read_settings
from dalideg.runs.settings import TrainSettings


def open_run(run_directory: str | None, plugins: list[str] | None, trust_code: bool) -> TrainSettings | None:
    """Load `plugins`, or else the run's plugins. Return the run's settings, or None without a run."""
    train_settings = read_settings(Path(run_directory).expanduser()) if run_directory else None
    if train_settings and not plugins:
        plugins = train_settings.degradation.plugin
        if not trust_code:
            check_trusted(run_directory, plugins or ())
    load_plugins(plugins)
    return train_settings


def list_training_directories(run_directory: str | None) -> list[Path]:
    """Return the directories of the run's training data, in which no command may write."""
    if not run_directory or not (Path(run_directory).expanduser() / CONFIG_FILE).is_file():
        return []
    data = read_settings(Path(run_directory).expanduser()).data
    return list_data_directories(data.name, data.data_root)


def read_intensity_window(run_directory: str) -> tuple[float, float] | None:
    """Return the `--intensity_window` that the run was trained with, if any."""
    if not (Path(run_directory).expanduser() / CONFIG_FILE).is_file():
        return None
    window = split_options(read_settings(Path(run_directory).expanduser()).data.name)[1].get(
        "intensity_window"
    )
    return parse_intensity_window(window) if window else None
